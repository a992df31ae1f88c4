"""Chains give tensors with channels last. These passes keep that from showing."""

import operator
from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

from faltung.torch._compiler.steps import LEAST_CHANNELS_LAST

aten = torch.ops.aten

_VIEWS_BY_SHAPE = (aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default)
# They are in the names of the operators whose results depend on their inputs' strides.
_STRIDE_WORDS = ("stride", "storage", "view_as_complex", "resize", "contiguous")


def _in_order(graph: Graph, node: Node, order: Sequence[int]) -> Node:
    """Inductor drops the copy where the tensor has that order already."""
    permuted = graph.call_function(aten.permute.default, (node, list(order)))
    contiguous = {"memory_format": torch.contiguous_format}
    packed = graph.call_function(aten.clone.default, (permuted,), contiguous)
    inverse = sorted(range(len(order)), key=order.__getitem__)
    result = graph.call_function(aten.permute.default, (packed, inverse))
    result.meta["val"] = node.meta["val"]
    return result


def with_channels_last(graph: Graph, node: Node) -> Node:
    """For a chain's input that Inductor computes, since that can write any order."""
    shape = node.meta["val"].shape
    if _base_of(node).op != "call_function" or shape[1] < LEAST_CHANNELS_LAST:
        return node
    return _in_order(graph, node, [0, *range(2, len(shape)), 1])


def _base_of(node: Node) -> Node:
    while True:
        source = node.args[0] if node.target is operator.getitem else node
        if not (getattr(source.target, "is_view", False) or source.target in _VIEWS_BY_SHAPE):
            return node
        node = source.args[0]


def _sees_strides(node: Node) -> bool:
    if node.target is operator.getitem:
        return False
    if getattr(node.target, "namespace", "") not in ("aten", "prims"):
        return True
    name = str(node.target)
    return node.target is aten.view.dtype or any(word in name for word in _STRIDE_WORDS)


def find_exposed(graph: Graph, results: set[Node]) -> list[Node]:
    """The tensors that follow from `results`, and whose strides the caller or an operator sees."""
    following = set(results)
    exposed: dict[Node, None] = {}
    for node in graph.nodes:
        inputs = following.intersection(node.all_input_nodes)
        if inputs:
            following.add(node)
        if _sees_strides(node):
            tensors = (one for one in node.all_input_nodes if one in inputs)
            tensors = (one for one in tensors if isinstance(one.meta.get("val"), torch.Tensor))
            exposed.update(dict.fromkeys(map(_base_of, tensors)))
    return [node for node in exposed if node in following]


def restore_strides(graph: Graph, exposed: Sequence[Node], members: set[Node]) -> None:
    """Gives them their former strides, except for their users among the `members` of blocks."""
    for node in exposed:
        users = [user for user in node.users if user not in members]
        with graph.inserting_before(node.next):
            restored = _in_order(graph, node, node.meta["val"].dim_order())
        for user in users:
            user.replace_input_with(node, restored)
    for node in graph.nodes:
        if node.target in _VIEWS_BY_SHAPE:
            node.target, node.args = aten.reshape.default, node.args[:2]
