"""Finds the block around a convolution."""

import math
import operator
from typing import Any

import torch
from torch.fx import Node

from faltung.torch._compiler.block import Block, Claims
from faltung.torch._compiler.devices import TRAITS
from faltung.torch._compiler.nodes import (
    are_equal,
    arguments_of,
    aten,
    function_of,
    is_cast,
    is_empty,
    is_plain_copy,
    is_taken,
    is_weight_for,
    module_name,
    only_user,
    shape_of,
    type_of,
)
from faltung.torch._compiler.steps import MOST_TERMS, Step
from faltung.torch._compiler.upsampling import upsampling_of
from faltung.torch._describe import refusal_of_device
from faltung.torch._engine import engine
from faltung.torch._geometry import Geometry

_ARITHMETIC = {
    getattr(getattr(aten, kind), overload): kind
    for kind in ("add", "sub", "mul", "div")
    for overload in ("Tensor", "Scalar")
}
_BATCH_NORMS = (
    aten._native_batch_norm_legit_no_training.default,
    aten._batch_norm_no_update.default,
    aten.native_batch_norm.default,
    aten.cudnn_batch_norm.default,
)
# A strided kernel is less efficient, so the fold has to save multiplies.
_MOST_FOLDED_WORK = 0.7


def refusal_of(node: Node) -> str | None:
    x, w, bias, *rest = arguments_of(node)
    tensors = [one for one in (x, w, bias, node) if one is not None]
    device, dtype = type_of(node)
    if not all(map(is_taken, tensors)):
        return (
            f"it is {dtype} on {device}, and blocks are float32, "
            "or on an NVIDIA GPU also float16 or bfloat16"
        )
    if len(set(map(type_of, tensors))) > 1:
        return "the tensors differ in type or device"
    if any(map(is_empty, tensors)):
        return "a tensor is empty"
    numbers = [one for value in rest for one in (value if isinstance(value, list) else [value])]
    if not all(isinstance(one, int) for one in numbers):
        return "its stride, padding or groups depend on a size"
    return refusal_of_device(device, dtype, engine())


def convolution_block(node: Node, claims: Claims) -> Block:
    x, w, bias, *rest = arguments_of(node)
    geometry = Geometry.of(len(shape_of(x)) - 2, rest)
    step = Step("convolution", module_name(node), geometry=geometry, padding_after=geometry.padding)
    # The fold does autocast's work too.
    w, bias = (one.args[0] if is_cast(one) else one for one in (w, bias))
    block = Block(step, [x], [node], w, bias)
    _take_padding(block, claims)
    _take_upsampling(block, claims)
    _take_prologue(block, claims)
    if (before := claims.results.get(block.inputs[0])) and before.step.kind == "norm":
        block.fuse(f"{' and '.join(before.step.fused)} before it")
    if bias is not None:
        block.fuse("bias")
    while (user := only_user(block.nodes[-1])) is not None and user not in claims.nodes:
        if not (_take_batch_norm(block, user) or _take_arithmetic(block, user, claims)):
            break
    claims.take_activation(block)
    return block


def _take_padding(block: Block, claims: Claims) -> None:
    node, step = block.inputs[0], block.step
    if node.target is not aten.constant_pad_nd.default or not claims.is_free(node):
        return
    image, amounts, value = arguments_of(node)
    axes = len(step.padding_after)
    amounts = [*amounts, *[0] * (2 * axes - len(amounts))]
    is_plain = all(isinstance(one, int) and one >= 0 for one in amounts)
    if value != 0 or len(amounts) > 2 * axes or not is_plain or step.geometry.transposed:
        return
    before, after = (
        tuple(map(operator.add, step.padding_after, amounts[side::2][::-1])) for side in (0, 1)
    )
    if is_empty(image) or node in block.weights():
        return
    block.step = step._replace(geometry=step.geometry._replace(padding=before), padding_after=after)
    block.inputs[0] = image
    block.nodes.insert(0, node)


def _take_upsampling(block: Block, claims: Claims) -> None:
    """The convolution becomes a transposed one, on the image before the upsampling."""
    image, geometry, taps = block.inputs[0], block.step.geometry, shape_of(block.weights()[0])[2:]
    if not TRAITS[type_of(image)[0].type].folds_upsampling or geometry.transposed:
        return
    is_plain = {*geometry.stride, *geometry.dilation, geometry.groups} == {1}
    if not is_plain or not all(isinstance(one, int) for one in taps):
        return
    # A cast back to the type that the pixels had before is exact too.
    node = image
    casts: list[Node] = []
    while is_cast(node) or node.target is aten.clone.default:
        node, casts = node.args[0], [node, *casts]
    if any(type_of(one)[1] not in (torch.float32, type_of(image)[1]) for one in casts):
        return
    if not all(claims.is_free(one) and one not in block.weights() for one in (node, *casts)):
        return
    if (factors := upsampling_of(node)) is None:
        return
    source, copies = claims.copies_before(node.args[0], image)
    before, after = (
        tuple(count - 1 - amount for count, amount in zip(taps, side, strict=True))
        for side in (geometry.padding, block.step.padding_after)
    )
    work = math.prod((k + u - 1) / (k * u) for k, u in zip(taps, factors, strict=True))
    if type_of(source) != type_of(image) or min(*before, *after) < 0 or work > _MOST_FOLDED_WORK:
        return
    geometry = geometry._replace(
        stride=factors, padding=before, transposed=True, output_padding=(0,) * len(taps)
    )
    block.fuse("upsampling", geometry=geometry, padding_after=after, upsample=factors)
    block.inputs[0] = source
    block.nodes[:0] = [*copies, node, *casts]


def _take_prologue(block: Block, claims: Claims) -> None:
    node = block.inputs[0]
    function = function_of(node) if claims.is_free(node) else None
    # After any other operator, Inductor applies it on the way.
    if function and node.args[0] in claims.results and node not in block.weights():
        block.fuse(f"{function.name} before it", prologue=function)
        block.inputs[0] = node.args[0]
        block.nodes.insert(0, node)


def _has_room(block: Block, terms: int) -> bool:
    return (block.bias is not None) + len(block.terms) + terms <= MOST_TERMS


def _take_batch_norm(block: Block, user: Node) -> bool:
    if user.target not in _BATCH_NORMS or len(block.inputs) > 1:
        return False
    x, weight, bias, mean, variance, *training, _, eps = arguments_of(user)
    item = only_user(user)
    if item is None or item.args[1] != 0 or x is not block.nodes[-1] or not isinstance(eps, float):
        return False
    terms = [("sub", mean, 0.0), ("root", variance, eps), ("mul", weight, 0.0), ("add", bias, 0.0)]
    terms = [term for term in terms if term[1] is not None]
    if any(training) or mean is None or not _has_room(block, len(terms)):
        return False
    if not all(is_weight_for(values, x) for _, values, _ in terms):
        return False
    block.fuse("batch norm")
    block.terms += terms
    block.nodes += [user, item]
    return True


def _is_per_channel(term: Any, result: Node) -> bool:
    if not isinstance(term, Node):
        return isinstance(term, int | float) and 1e-30 < abs(term) < 1e30
    shape = shape_of(result)
    if not is_weight_for(term, result) or len(shape_of(term)) > len(shape):
        return False
    sizes = [*[1] * (len(shape) - len(shape_of(term))), *shape_of(term)]
    ones = [1] * len(shape)
    return are_equal(sizes, ones) or are_equal(sizes, [1, shape[1], *ones[2:]])


def _take_arithmetic(block: Block, user: Node, claims: Claims) -> bool:
    result = block.nodes[-1]
    if is_plain_copy(user):
        block.nodes.append(user)
        return True
    kind = _ARITHMETIC.get(user.target)
    if kind is None or type_of(user) != type_of(result) or arguments_of(user)[2:] not in ([], [1]):
        return False
    first, term = user.args[:2]
    if first is not result and kind in ("add", "mul"):
        first, term = term, first
    if first is not result or term is result:
        return False
    is_factor, has_residual = kind in ("mul", "div"), len(block.inputs) > 1
    is_alike = is_taken(term) and type_of(term) == type_of(result)
    if is_alike and are_equal(shape_of(term), shape_of(result)) and not (is_factor or has_residual):
        block.inputs.append(term)
        block.fuse("residual", beta=1.0 if kind == "add" else -1.0)
    elif isinstance(term, Node) or term != int(is_factor):
        if term in claims.results or not _is_per_channel(term, result) or not _has_room(block, 1):
            return False
        beta = block.step.beta
        if has_residual and is_factor:
            if isinstance(term, Node):
                return False
            beta *= term if kind == "mul" else 1 / term
        block.terms.append(
            (kind, term, 0.0) if isinstance(term, Node) else (kind, None, float(term))
        )
        block.fuse("scale" if is_factor else "shift", beta=beta)
    block.nodes.append(user)
    return True
