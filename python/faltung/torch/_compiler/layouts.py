"""Chains give tensors with channels last. These passes keep that from showing."""

import operator
from collections.abc import Collection, Iterable, Sequence

import torch
from torch.fx import Graph, Node

from faltung.torch._compiler.nodes import VIEWS, arguments_of, aten, shape_of
from faltung.torch._compiler.steps import LEAST_CHANNELS_LAST

VIEWS_BY_SHAPE = (*VIEWS, aten._reshape_alias.default)
# They are in the names of the operators whose results depend on their inputs' strides.
_STRIDE_WORDS = ("stride", "storage", "view_as_complex", "resize", "contiguous")


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def in_order(graph: Graph, node: Node, order: Sequence[int]) -> Node:
    """Inductor drops the copy where the tensor has that order already."""
    permuted = graph.call_function(aten.permute.default, (node, list(order)))
    contiguous = {"memory_format": torch.contiguous_format}
    packed = graph.call_function(aten.clone.default, (permuted,), contiguous)
    result = graph.call_function(aten.permute.default, (packed, _inverse(order)))
    result.meta["val"] = node.meta["val"]
    return result


def find_joins(inputs: Iterable[Node], members: set[Node]) -> set[Node]:
    """The `cat`s that make these wide images, and those that make their parts, in no block."""
    joins, waiting = set(), list(inputs)
    while waiting:
        node = waiting.pop()
        if node in members:
            continue
        if node.target is aten.clone.default:
            waiting.append(node.args[0])
        elif node.target is aten.cat.default and node not in joins:
            shape, parts = shape_of(node), node.args[0]
            has_one_rank = all(len(shape_of(part)) == len(shape) for part in parts)
            if has_one_rank and shape[1] >= LEAST_CHANNELS_LAST:
                joins.add(node)
                waiting += parts
    return joins


def join_with_channels_last(graph: Graph, node: Node) -> None:
    """Inductor then computes the parts straight into a result of that order."""
    (parts, axis), rank = arguments_of(node), len(shape_of(node))
    order = [0, *range(2, rank), 1]
    with graph.inserting_before(node):
        permuted = [graph.call_function(aten.permute.default, (part, order)) for part in parts]
        joined = graph.call_function(aten.cat.default, (permuted, order.index(axis % rank)))
    node.target, node.args, node.kwargs = aten.permute.default, (joined, _inverse(order)), {}


def gets_channels_last(node: Node) -> bool:
    """As a chain's input. Where Inductor computes it, it can as well write that order."""
    return base_of(node).op == "call_function" and bool(shape_of(node)[1] >= LEAST_CHANNELS_LAST)


def with_channels_last(graph: Graph, node: Node, is_required: bool) -> Node:
    if not is_required and not gets_channels_last(node):
        return node
    return in_order(graph, node, [0, *range(2, len(shape_of(node))), 1])


def base_of(node: Node, results: Collection[Node] = ()) -> Node:
    while node not in results:
        source = node.args[0] if node.target is operator.getitem else node
        if not (getattr(source.target, "is_view", False) or source.target in VIEWS_BY_SHAPE):
            return node
        node = source.args[0]
    return node


def sees_strides(node: Node) -> bool:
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
        if sees_strides(node):
            tensors = (one for one in node.all_input_nodes if one in inputs)
            tensors = (one for one in tensors if isinstance(one.meta.get("val"), torch.Tensor))
            exposed.update(dict.fromkeys(base_of(one, results) for one in tensors))
    return [node for node in exposed if node in following]


def restore_strides(graph: Graph, exposed: Sequence[Node], members: set[Node]) -> None:
    """Gives them their former strides, except for their users among the `members` of blocks."""
    for node in exposed:
        users = [user for user in node.users if user not in members]
        with graph.inserting_before(node.next):
            restored = in_order(graph, node, node.meta["val"].dim_order())
        for user in users:
            user.replace_input_with(node, restored)
    for node in graph.nodes:
        if node.target in VIEWS_BY_SHAPE:
            node.target, node.args = aten.reshape.default, node.args[:2]
