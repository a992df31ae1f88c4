"""Finds what the engine streams between convolutions: norms, means, gates and copies."""

from typing import Any

from torch.fx import Node

from faltung.torch._compiler.block import Block, Claims
from faltung.torch._compiler.frames import frames_block
from faltung.torch._compiler.nodes import (
    VIEWS,
    are_equal,
    arguments_of,
    aten,
    is_cast,
    is_empty,
    is_taken,
    is_weight_for,
    module_name,
    only_user,
    shape_of,
    type_of,
)
from faltung.torch._compiler.padding import PADDINGS
from faltung.torch._compiler.pixel_norms import pixel_norm_block
from faltung.torch._compiler.steps import LEAST_CHANNELS_LAST, Step
from faltung.torch._describe import refusal_of_device
from faltung.torch._engine import engine

_BATCH_NORMS = (
    aten._native_batch_norm_legit.no_stats,
    aten.native_batch_norm.default,
    aten.cudnn_batch_norm.default,
)
MEANS = (aten.mean.dim, aten._adaptive_avg_pool2d.default)
_CONVOLUTIONS = (aten.convolution.default, aten.cat.default, *PADDINGS)


def _is_wide_image(node: Node) -> bool:
    shape = shape_of(node)
    if not is_taken(node) or not 3 <= len(shape) <= 5 or is_empty(node):
        return False
    return bool(shape[1] >= LEAST_CHANNELS_LAST)


def _has_one_pixel_of(node: Node, image: Node) -> bool:
    shape = shape_of(image)
    is_alike = is_taken(node) and type_of(node) == type_of(image)
    return is_alike and are_equal(shape_of(node), [*shape[:2], *[1] * len(shape[2:])])


def _mean(node: Node, claims: Claims) -> Block | None:
    image = node.args[0]
    if image in claims.results and _is_wide_image(image) and _has_one_pixel_of(node, image):
        return Block(Step("mean", module_name(node)), [image], [node])
    return None


def _gate(node: Node, image: Any, gate: Any, claims: Claims) -> Block | None:
    if image not in claims.results or gate not in claims.results:
        return None
    if _is_wide_image(image) and _has_one_pixel_of(gate, image):
        return Block(Step("gate", module_name(node)), [image, gate], [node])
    return None


def _first_result(node: Node) -> Node | None:
    item = only_user(node)
    return item if item is not None and item.args[1] == 0 else None


def _group_norm(node: Node) -> Block | None:
    x, scale, shift, _, _, _, groups, eps = arguments_of(node)
    if (item := _first_result(node)) is None:
        return None
    step = Step("norm", module_name(node), fused=("group norm",), groups=groups, epsilon=eps)
    return Block(step, [x], [node, item], scale, shift)


def _instance_norm(node: Node, claims: Claims) -> Block | None:
    """PyTorch spells it as a batch norm of one sample, which has the channels of all."""
    flat, scale, shift, *running, is_training, _, eps = arguments_of(node)
    if not is_training or any(running):
        return None
    item = _first_result(node)
    back = only_user(item) if item else None
    if item is None or back is None or back.target not in VIEWS or flat.target not in VIEWS:
        return None
    x = flat.args[0]
    shape = shape_of(x)
    if len(shape) < 3 or not claims.is_free(flat) or not are_equal(shape_of(back), shape):
        return None
    if not are_equal(shape_of(flat), [1, shape[0] * shape[1], *shape[2:]]):
        return None
    repeated = [one for one in (scale, shift) if one is not None]
    if any(one.target is not aten.repeat.default for one in repeated):
        return None
    scale, shift = (one and one.args[0] for one in (scale, shift))
    if not all(one is None or are_equal(shape_of(one), shape[1:2]) for one in (scale, shift)):
        return None
    step = Step("norm", module_name(node), fused=("instance norm",), groups=shape[1], epsilon=eps)
    return Block(step, [x], [flat, node, item, back], scale, shift)


def _completed(block: Block | None, claims: Claims) -> Block | None:
    """With its activation and its casts, if it is next to a convolution."""
    if block is None or not _is_wide_image(x := block.inputs[0]):
        return None
    if not isinstance(block.step.groups, int) or not isinstance(block.step.epsilon, float):
        return None
    if type_of(block.nodes[-1]) != type_of(x):
        return None
    if block.step.epsilon < 0 or not all(is_weight_for(one, x) for one in block.weights()):
        return None
    claims.take_activation(block)
    # Autocast puts a norm between two casts.
    user = only_user(block.nodes[-1])
    if user and is_cast(user) and type_of(claims.copies_before(x, user)[0]) == type_of(user):
        block.nodes.append(user)
    block.inputs[0], copies = claims.copies_before(x, block.nodes[-1])
    block.nodes[:0] = copies
    return block if _is_beside_a_convolution(block, claims) else None


def _is_beside_a_convolution(block: Block, claims: Claims) -> bool:
    x = block.inputs[0]
    if not _is_wide_image(x) or refusal_of_device(*type_of(x), engine()):
        return False
    return x in claims.results or any(one.target in _CONVOLUTIONS for one in block.nodes[-1].users)


def streaming_block(node: Node, claims: Claims) -> Block | None:
    if norm := pixel_norm_block(node, claims):
        return norm if _is_beside_a_convolution(norm, claims) else None
    if copy := frames_block(node, claims):
        return copy
    if node.target in MEANS:
        return _mean(node, claims)
    if node.target is aten.mul.Tensor:
        first, second = node.args
        return _gate(node, first, second, claims) or _gate(node, second, first, claims)
    if node.target is aten.native_group_norm.default:
        return _completed(_group_norm(node), claims)
    if node.target in _BATCH_NORMS:
        return _completed(_instance_norm(node, claims), claims)
    return None
