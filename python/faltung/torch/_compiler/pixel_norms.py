"""Finds layer, RMS and L2 norms over the channels of a pixel, as operators or spelled out."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from faltung.torch._compiler.block import Block, Claims
from faltung.torch._compiler.nodes import (
    activation_after,
    are_equal,
    arguments_of,
    aten,
    is_cast,
    is_exact_copy,
    is_per_channel,
    is_taken,
    is_weight_for,
    module_name,
    moves_axis,
    only_user,
    shape_of,
    type_of,
)
from faltung.torch._compiler.steps import PixelNorm, Step

_MOST_CHANNELS = 8192
_SUMS = (aten.add.Tensor, aten.add.Scalar)
_PRODUCTS = (aten.mul.Tensor, aten.mul.Scalar)


class _Core(NamedTuple):
    kind: str
    epsilon: Any
    x: Node
    axis: int
    nodes: list[Node]
    """The last gives its result."""
    scale: Node | None = None
    shift: Node | None = None


def _is(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.target in targets


def _reduced_axis(node: Node, axes: Any, keeps_axis: bool) -> int | None:
    rank = len(shape_of(node))
    return axes[0] % rank if keeps_axis and rank > 0 and axes and len(axes) == 1 else None


def _whole_norm(node: Node) -> _Core | None:
    item = only_user(node)
    x, shape, scale, *shift, epsilon = arguments_of(node)
    if item is None or item.args[1] != 0 or len(shape) != 1:
        return None
    if epsilon is None:
        epsilon = torch.finfo(torch.promote_types(type_of(x)[1], torch.float32)).eps
    axis = len(shape_of(x)) - 1
    return _Core("layer" if shift else "rms", epsilon, x, axis, [node, item], scale, *shift)


def _before_casts(node: Node, nodes: list[Node]) -> Node:
    while is_cast(node) and is_exact_copy(node):
        nodes.append(node)
        node = node.args[0]
    return node


def _centered(node: Node, axis: int, nodes: list[Node]) -> Node | None:
    """The tensor from which it has taken the mean."""
    if not _is(node, aten.sub.Tensor) or arguments_of(node)[2] != 1:
        return None
    x, mean = node.args[:2]
    if not _is(mean, aten.mean.dim) or mean.args[0] is not x:
        return None
    if _reduced_axis(mean, *arguments_of(mean)[1:3]) != axis:
        return None
    nodes += [node, mean]
    return x


def _by_length(node: Node, x: Node, limited: Node) -> _Core | None:
    nodes: list[Node] = []
    if not _is(limited, aten.clamp_min.default) or not are_equal(shape_of(node), shape_of(x)):
        return None
    length, epsilon = limited.args
    if not _is(length, aten.linalg_vector_norm.default):
        return None
    source, power, axes, keeps_axis, _ = arguments_of(length)
    axis, x = _reduced_axis(length, axes, keeps_axis), _before_casts(x, nodes)
    if power != 2 or axis is None or _before_casts(source, nodes) is not x:
        return None
    return _Core("l2", epsilon, x, axis, [*nodes, length, limited, node])


def _by_root(node: Node, x: Node, root: Node) -> _Core | None:
    total = root.args[0]
    if not _is(total, *_SUMS) or arguments_of(total)[2] != 1:
        return None
    mean, epsilon = total.args[:2]
    if not _is(mean, aten.mean.dim):
        return None
    square, axis = mean.args[0], _reduced_axis(mean, *arguments_of(mean)[1:3])
    is_square = (_is(square, aten.pow.Tensor_Scalar) and square.args[1] == 2) or (
        _is(square, aten.mul.Tensor) and square.args[0] is square.args[1]
    )
    if axis is None or not is_square:
        return None
    nodes = [square, mean, total, root]
    x, squared = (_before_casts(one, nodes) for one in (x, square.args[0]))
    centering: list[Node] = []
    source = _centered(x, axis, centering)
    if source is not None and source is _centered(squared, axis, centering):
        return _Core("layer", epsilon, source, axis, [*centering, *nodes, node])
    return _Core("rms", epsilon, x, axis, [*nodes, node]) if x is squared else None


def _core_of(node: Node) -> _Core | None:
    if _is(node, aten.native_layer_norm.default, aten._fused_rms_norm.default):
        return _whole_norm(node)
    if not _is(node, aten.div.Tensor, aten.mul.Tensor) or not all(map(is_taken, node.args)):
        return None
    first, second = node.args
    if node.target is aten.div.Tensor:
        return (_by_root if _is(second, aten.sqrt.default) else _by_length)(node, first, second)
    if _is(first, aten.rsqrt.default):
        first, second = second, first
    return _by_root(node, first, second) if _is(second, aten.rsqrt.default) else None


def _with_term(block: Block, user: Node, axis: int, claims: Claims) -> Block | None:
    """With a factor, a scale or a shift that follows it."""
    result, norm = block.nodes[-1], block.step.norm
    is_sum = _is(user, *_SUMS) and arguments_of(user)[2] == 1
    if not (is_sum or _is(user, *_PRODUCTS)) or block.step.activation.name != "none":
        return None
    term = user.args[1] if user.args[0] is result else user.args[0]
    longer = replace(block, nodes=[*block.nodes, user])
    if not isinstance(term, Node):
        if is_sum or block.norm_shift or not 1e-30 < abs(term) < 1e30:
            return longer if term == int(not is_sum) else None
        longer.step = block.step._replace(norm=norm._replace(factor=norm.factor * term))
        return longer
    if term is result or term in claims.nodes or not is_per_channel(term, result, axis):
        return None
    if block.norm_shift or (block.norm_scale and not is_sum):
        return None
    return replace(longer, norm_shift=term) if is_sum else replace(longer, norm_scale=term)


def _longer_forms(block: Block, axis: int, claims: Claims) -> list[Block]:
    """Those whose results have their channels on axis 1, the longest first."""
    forms = []
    while claims.nodes.isdisjoint(block.nodes) and is_taken(block.nodes[-1]):
        forms += [block] if axis == 1 else []
        result = block.nodes[-1]
        user, activation = only_user(result), activation_after(result)
        if activation and block.step.activation.name == "none":
            block = replace(block, nodes=[*block.nodes, *activation[1]])
            block.fuse(activation[0].name, activation=activation[0])
        elif user and (is_cast(user) or user.target is aten.clone.default):
            block = replace(block, nodes=[*block.nodes, user])
        elif user and axis != 1 and moves_axis(user, -1, 1):
            block, axis = replace(block, nodes=[*block.nodes, user]), 1
        elif user and (longer := _with_term(block, user, axis, claims)):
            block = longer
        else:
            break
    return forms[::-1]


def _sources(core: _Core, claims: Claims) -> list[tuple[Node, list[Node]]]:
    """The images that hold its input's values, the earliest first, and the nodes since each."""
    node, axis, sources = core.x, core.axis, []
    between: list[Node] = []
    while True:
        sources += [(node, between)] if axis == 1 else []
        is_own = node not in claims.nodes and {*core.nodes, *between}.issuperset(node.users)
        if is_own and axis != 1 and moves_axis(node, 1, -1):
            axis = 1
        elif not (is_own and is_exact_copy(node)):
            return sources[::-1]
        node, between = node.args[0], [node, *between]


def pixel_norm_block(node: Node, claims: Claims) -> Block | None:
    core = _core_of(node)
    if core is None or not isinstance(core.epsilon, float) or not 0 <= core.epsilon < 1e30:
        return None
    shape, nodes = shape_of(core.x), sorted(set(core.nodes))
    if not is_taken(core.x) or len(shape) < 3 or core.axis not in (1, len(shape) - 1):
        return None
    if not all(set(nodes).issuperset(one.users) for one in nodes[:-1]):
        return None
    weights = [one for one in (core.scale, core.shift) if one is not None]
    if shape[core.axis] > _MOST_CHANNELS or not all(is_weight_for(one, core.x) for one in weights):
        return None
    norm, words = PixelNorm(core.kind, core.epsilon), (f"{core.kind} norm",)
    step = Step("pixel norm", module_name(node), words, norm=norm)
    first = Block(step, [], nodes, norm_scale=core.scale, norm_shift=core.shift)
    for block in _longer_forms(first, core.axis, claims):
        for source, between in _sources(core, claims):
            if type_of(source) == type_of(block.nodes[-1]):
                return replace(block, inputs=[source], nodes=[*between, *block.nodes])
    return None


def end_with_norm(convolution: Block, norm: Block) -> bool:
    """Makes the norm part of the convolution before it, where a tile may hold all channels."""
    step, result = convolution.step, convolution.nodes[-1]
    types = {type_of(one)[1] for one in norm.weights()}
    if step.kind != "convolution" or step.geometry.groups > 1 or step.norm.kind != "none":
        return False
    if step.activation.name != "none" or not set(norm.nodes).issuperset(result.users):
        return False
    if not types <= {torch.float32, type_of(result)[1]}:
        return False
    for word in norm.step.fused:
        convolution.fuse(word, norm=norm.step.norm, activation=norm.step.activation)
    convolution.nodes += norm.nodes
    convolution.norm_scale, convolution.norm_shift = norm.norm_scale, norm.norm_shift
    return True
