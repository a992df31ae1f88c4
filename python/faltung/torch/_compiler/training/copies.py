"""Looks through the nodes that keep a tensor's values in their order: views, copies and casts."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from faltung.torch._compiler.nodes import VIEWS, are_equal, aten, is_taken, shape_of, type_of

CAST = torch.ops.prims.convert_element_type.default
_COPIES = (
    *VIEWS,
    aten.unsqueeze.default,
    aten.alias.default,
    aten.detach.default,
    aten.clone.default,
    CAST,
)


def copied_by(node: Node) -> Node | None:
    """The tensor that the node copies, if both have types of blocks."""
    if node.target is aten.copy.default:
        source = node.args[1]
        if not is_taken(source) or not are_equal(shape_of(source), shape_of(node)):
            return None
    elif node.target in _COPIES:
        source = node.args[0]
    else:
        return None
    is_copy = is_taken(source) and is_taken(node) and type_of(source)[0] == type_of(node)[0]
    return source if is_copy else None


def lineage(node: Node) -> list[Node]:
    """The node, what it copies, and so on."""
    nodes = [node]
    while (source := copied_by(nodes[-1])) is not None:
        nodes.append(source)
    return nodes


def origin(node: Node) -> Node:
    return lineage(node)[-1]


def exact_lineage(node: Node) -> list[Node]:
    """As far as no cast has rounded."""
    nodes = lineage(node)
    for at, (later, earlier) in enumerate(itertools.pairwise(nodes)):
        if type_of(later)[1] not in (torch.float32, type_of(earlier)[1]):
            return nodes[: at + 1]
    return nodes


def is_like(node: Any, other: Node) -> bool:
    is_alike = is_taken(node) and type_of(node) == type_of(other)
    return is_alike and are_equal(shape_of(node), shape_of(other))


def earliest_like(node: Node, other: Node) -> Node | None:
    """The first tensor with exactly the node's values, and with the type and shape of the other."""
    return next((one for one in reversed(exact_lineage(node)) if is_like(one, other)), None)


def earliest(node: Node) -> Node:
    return earliest_like(node, node) or node


def readings(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each node that does more with its values than copy them, with the copy that it reads."""
    for user in node.users:
        if copied_by(user) is node:
            yield from readings(user)
        elif user.target is not aten.sym_size.int and not _takes_only_the_shape(user):
            yield user, node


def _takes_only_the_shape(node: Node) -> bool:
    return node.target is aten.new_empty_strided.default or copied_by(node) is not None


def readers(node: Node) -> set[Node]:
    return {reader for reader, _ in readings(node)}


def first_copies_like(node: Node, other: Node) -> list[Node]:
    """The node itself, or else the nearest of its copies that have that type and shape."""
    if is_like(node, other):
        return [node]
    copies = (user for user in node.users if copied_by(user) is node)
    return [one for copy in copies for one in first_copies_like(copy, other)]
