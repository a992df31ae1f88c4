"""Finds the copies with which a causal model keeps the last frames of a block's result."""

from torch.fx import Graph, Node

from faltung.torch._compiler.block import Block, Claims
from faltung.torch._compiler.nodes import (
    are_equal,
    arguments_of,
    aten,
    is_empty,
    is_plain_copy,
    is_taken,
    module_name,
    only_user,
    shape_of,
    type_of,
)
from faltung.torch._compiler.prologues import may_join_for_a_convolution
from faltung.torch._compiler.steps import Step


def _holds_all_of_its_input(node: Node) -> bool:
    is_part = node.target in (aten.slice.Tensor, aten.alias.default) or is_plain_copy(node)
    return is_part and are_equal(shape_of(node), shape_of(node.args[0]))


def _is_joined_frame(node: Node) -> bool:
    frame = only_user(node) if node.target is aten.select.int else None
    user = only_user(frame) if frame and frame.target is aten.unsqueeze.default else None
    return user is not None and user.target is aten.cat.default


def remove_whole_copies(graph: Graph) -> None:
    """Those that are only joined to other frames. The copy of a part lets the rest be freed."""
    unneeded: set[Node] = set()
    for node in reversed(graph.nodes):
        users = (one for one in node.users if one.target is not aten.cat.default)
        if _holds_all_of_its_input(node) and all(
            one in unneeded or _is_joined_frame(one) for one in users
        ):
            unneeded.add(node)
    for node in sorted(unneeded):
        if not getattr(node.args[0].target, "is_view", False):
            node.replace_all_uses_with(node.args[0])
    graph.eliminate_dead_code()


def _frames_of(node: Node, claims: Claims) -> tuple[Node, range, list[Node]] | None:
    """The tensor that it is some frames of, those, and the nodes since."""
    source, nodes, frames = node, [], slice(None)
    if node.target is aten.slice.Tensor and claims.is_free(node):
        image, axis, start, stop, step = arguments_of(node)
        if axis == 2 and step == 1 and not any(isinstance(one, Node) for one in (start, stop)):
            source, nodes, frames = image, [node], slice(start, stop)
    elif node.target is aten.unsqueeze.default and node.args[1] == 2 and claims.is_free(node):
        picked = node.args[0]
        if picked.target is aten.select.int and picked.args[1] == 2 and claims.is_free(picked):
            image, _, at = picked.args
            if isinstance(at, int):
                source, nodes, frames = image, [picked, node], slice(at, at + 1 or None)
    count = shape_of(source)[2] if is_taken(source) and 3 <= len(shape_of(source)) <= 5 else None
    if not isinstance(count, int) or is_empty(node):
        return None
    return source, range(count)[frames], nodes


def frames_block(node: Node, claims: Claims) -> Block | None:
    """Inductor would put such a copy off, and so keep all of the result alive."""
    if node.target is aten.cat.default:
        parts, axis = arguments_of(node)
        if axis != 2 or len(parts) != 2 or parts[0] is parts[1] or may_join_for_a_convolution(node):
            return None
    elif is_plain_copy(node):
        parts = node.args[:1]
    else:
        return None
    found = [one for part in parts if (one := _frames_of(part, claims))]
    if len(found) < len(parts) or not any(nodes for _, _, nodes in found):
        return None
    if not all(one in claims.results and type_of(one) == type_of(node) for one, _, _ in found):
        return None
    frames = tuple((one.start, len(one)) for _, one, _ in found)
    nodes = [one for _, _, own in found for one in own]
    step = Step("frames", module_name(node), frames=frames)
    return Block(step, [one for one, _, _ in found], [*nodes, node])
