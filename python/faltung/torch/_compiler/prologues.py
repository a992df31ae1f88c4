"""Finds what lies before a convolution: padding, upsampling, an activation, a join or a gate."""

import math
import operator

import torch
from torch.fx import Node

from faltung.torch._compiler.block import Block, Claims
from faltung.torch._compiler.devices import TRAITS
from faltung.torch._compiler.nodes import (
    BATCH_NORMS,
    are_equal,
    arguments_of,
    aten,
    function_of,
    is_cast,
    is_empty,
    only_user,
    shape_of,
    type_of,
)
from faltung.torch._compiler.padding import PADDINGS, padding_of
from faltung.torch._compiler.steps import Function
from faltung.torch._compiler.upsampling import upsampling_of

# A strided kernel is less efficient, so the fold has to save multiplies.
_MOST_FOLDED_WORK = 0.7


def take_prologue(block: Block, claims: Claims) -> None:
    _take_padding(block, claims)
    _take_upsampling(block, claims)
    _take_activation(block, claims)
    _take_join(block, claims)


def may_join_for_a_convolution(node: Node) -> bool:
    user = only_user(node)
    if user and user.target in PADDINGS:
        user = only_user(user)
    return user is not None and user.target is aten.convolution.default


def begin_with_gate(block: Block, gate: Block) -> bool:
    """Whether a 1x1 convolution has taken in the block before it."""
    step, gated = block.step, gate.nodes[-1]
    if step.kind != "convolution" or gate.step.kind != "gate" or only_user(gated) is None:
        return False
    is_plain = step.prologue == Function() and not (step.join or step.repeats or step.upsample)
    is_pointwise = are_equal(shape_of(block.weights()[0])[2:], [1] * len(step.geometry.stride))
    if not (is_plain and is_pointwise and TRAITS[type_of(gated)[0].type].fuses_gates):
        return False
    if gated in (*block.inputs[1:], *block.weights()) or step.geometry.transposed:
        return False
    block.step = step._replace(fused=("gate before it", *step.fused), is_gated=True)
    block.inputs[:1] = gate.inputs
    block.nodes[:0] = gate.nodes
    return True


def _take_padding(block: Block, claims: Claims) -> None:
    node, step = block.inputs[0], block.step
    padding = padding_of(node) if claims.is_free(node) and not step.geometry.transposed else None
    if padding is None:
        return
    mode, image, amounts, nodes = padding
    axes = len(step.padding_after)
    amounts = [*amounts, *[0] * (2 * axes - len(amounts))]
    is_plain = all(isinstance(one, int) and one >= 0 for one in amounts)
    if len(amounts) > 2 * axes or not is_plain or (mode != "zeros" and any(step.padding_after)):
        return
    if is_empty(image) or not claims.nodes.isdisjoint(nodes) or set(nodes) & set(block.weights()):
        return
    before, after = (
        tuple(map(operator.add, step.padding_after, amounts[side::2][::-1])) for side in (0, 1)
    )
    block.step = step._replace(geometry=step.geometry._replace(padding=before), padding_after=after)
    if mode != "zeros":
        block.fuse(f"{mode} padding", padding_mode=mode)
    block.inputs[0] = image
    block.nodes[:0] = nodes


def _take_upsampling(block: Block, claims: Claims) -> None:
    image = block.inputs[0]
    # A cast back to the type that the pixels had before is exact too.
    node = image
    casts: list[Node] = []
    while is_cast(node) or node.target is aten.clone.default:
        node, casts = node.args[0], [node, *casts]
    if any(type_of(one)[1] not in (torch.float32, type_of(image)[1]) for one in casts):
        return
    if not all(claims.is_free(one) and one not in block.weights() for one in (node, *casts)):
        return
    if block.step.geometry.transposed or (factors := upsampling_of(node)) is None:
        return
    source, copies = claims.copies_before(node.args[0], image)
    if type_of(source) != type_of(image):
        return
    if not _fold_upsampling(block, factors):
        # After any other operator, Inductor does it on the way.
        if source not in claims.results:
            return
        block.fuse("upsampling", repeats=factors)
    block.inputs[0] = source
    block.nodes[:0] = [*copies, node, *casts]


def _fold_upsampling(block: Block, factors: tuple[int, ...]) -> bool:
    """The convolution becomes a transposed one, on the image before the upsampling."""
    geometry, taps = block.step.geometry, shape_of(block.weights()[0])[2:]
    is_plain = {*geometry.stride, *geometry.dilation, geometry.groups} == {1}
    if not TRAITS[type_of(block.inputs[0])[0].type].folds_upsampling or not is_plain:
        return False
    if block.step.padding_mode != "zeros" or not all(isinstance(one, int) for one in taps):
        return False
    if _fold_adds_a_rounding(block):
        return False
    before, after = (
        tuple(count - 1 - amount for count, amount in zip(taps, side, strict=True))
        for side in (geometry.padding, block.step.padding_after)
    )
    work = math.prod((k + u - 1) / (k * u) for k, u in zip(taps, factors, strict=True))
    if min(*before, *after) < 0 or work > _MOST_FOLDED_WORK:
        return False
    geometry = geometry._replace(
        stride=factors, padding=before, transposed=True, output_padding=(0,) * len(taps)
    )
    block.fuse("upsampling", geometry=geometry, padding_after=after, upsample=factors)
    return True


def _fold_adds_a_rounding(block: Block) -> bool:
    """Sums of taps are rounded to a half type, so the block has to save another rounding.

    That is the filter's in its cast, or the result's before its bias or its batch norm.
    """
    user = only_user(block.nodes[-1])
    has_norm = user is not None and user.target in BATCH_NORMS
    return type_of(block.weights()[0])[1] != torch.float32 and block.bias is None and not has_norm


def _take_activation(block: Block, claims: Claims) -> None:
    node = block.inputs[0]
    function = function_of(node) if claims.is_free(node) else None
    # After any other operator, Inductor applies it on the way.
    if function and node.args[0] in claims.results and node not in block.weights():
        block.fuse(f"{function.name} before it", prologue=function)
        block.inputs[0] = node.args[0]
        block.nodes.insert(0, node)


def _take_join(block: Block, claims: Claims) -> None:
    node = block.inputs[0]
    if node.target is not aten.cat.default or not claims.is_free(node) or node in block.weights():
        return
    parts, axis = arguments_of(node)
    join = {1: "channels", 2: "time"}.get(axis % len(shape_of(node)))
    if join is None or len(parts) != 2 or block.step.geometry.transposed:
        return
    # Inductor writes the parts that it computes straight into their places.
    if any(one in claims.results for one in parts) and all(
        type_of(one) == type_of(node) and not is_empty(one) for one in parts
    ):
        block.fuse(f"join of {join}", join=join)
        block.inputs[:] = parts
        block.nodes.insert(0, node)
