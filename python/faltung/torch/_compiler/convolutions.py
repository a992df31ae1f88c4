"""Finds the block around a convolution."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from faltung.torch._compiler.block import Block, Claims
from faltung.torch._compiler.devices import TRAITS, types_on
from faltung.torch._compiler.nodes import (
    BATCH_NORMS,
    are_equal,
    arguments_of,
    aten,
    is_cast,
    is_empty,
    is_per_channel,
    is_plain_copy,
    is_taken,
    is_weight_for,
    module_name,
    only_user,
    shape_of,
    type_of,
)
from faltung.torch._compiler.prologues import take_prologue
from faltung.torch._compiler.steps import MOST_TERMS, Step
from faltung.torch._describe import refusal_of_device
from faltung.torch._engine import engine
from faltung.torch._geometry import Geometry

_ARITHMETIC = {
    getattr(getattr(aten, kind), overload): kind
    for kind in ("add", "sub", "mul", "div")
    for overload in ("Tensor", "Scalar")
}
_MOST_RESIDUALS = 2


def refusal_of(node: Node) -> str | None:
    x, w, bias, *rest = arguments_of(node)
    return refusal_of_layer([one for one in (node, x, w, bias) if one is not None], rest)


def refusal_of_layer(tensors: list[Node], geometry: list[Any]) -> str | None:
    device, dtype = type_of(tensors[0])
    if not all(map(is_taken, tensors)):
        types = " or ".join(map(str, types_on(device))) or "of no type"
        return f"it is {dtype} on {device}, where these blocks are {types}"
    if len(set(map(type_of, tensors))) > 1:
        return "the tensors differ in type or device"
    if any(map(is_empty, tensors)):
        return "a tensor is empty"
    numbers = [one for value in geometry for one in (value if isinstance(value, list) else [value])]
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
    take_prologue(block, claims)
    if (before := claims.results.get(block.inputs[-1])) and before.step.kind.endswith("norm"):
        block.fuse(f"{' and '.join(before.step.fused)} before it")
    if bias is not None:
        block.fuse("bias")
    while (user := only_user(block.nodes[-1])) is not None and user not in claims.nodes:
        if not (_take_batch_norm(block, user) or _take_arithmetic(block, user, claims)):
            break
    claims.take_activation(block)
    is_folded = block.terms or block.step.upsample or geometry.transposed
    # The kernel that needs no packed filter is for f32.
    is_single = all(type_of(one)[1] == torch.float32 for one in (node, *block.weights()))
    if has_few_rows(node, [shape_of(node)[0], *shape_of(node)[2:]]) and not is_folded and is_single:
        block.step = block.step._replace(
            reads_filter=are_equal(shape_of(w)[2:], [1] * len(geometry.stride))
        )
    return block


def has_few_rows(node: Node, sizes: Sequence[Any]) -> bool:
    """Whether a product of that many is best left to read its filter where it lies."""
    most = TRAITS[type_of(node)[0].type].most_rows_in_place
    return all(isinstance(size, int) for size in sizes) and math.prod(sizes) <= most


def _has_room(block: Block, terms: int) -> bool:
    return (block.bias is not None) + len(block.terms) + terms <= MOST_TERMS


def _take_batch_norm(block: Block, user: Node) -> bool:
    if user.target not in BATCH_NORMS or block.step.betas:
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
    return is_per_channel(term, result) or is_per_channel(term, result, axis=None)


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
    is_factor, betas = kind in ("mul", "div"), block.step.betas
    is_alike = is_taken(term) and type_of(term) == type_of(result)
    has_room = not is_factor and len(betas) < _MOST_RESIDUALS
    if is_alike and are_equal(shape_of(term), shape_of(result)) and has_room:
        block.inputs.append(term)
        word = "second residual" if betas else "residual"
        block.fuse(word, betas=(*betas, 1.0 if kind == "add" else -1.0))
    elif isinstance(term, Node) or term != int(is_factor):
        if term in claims.results or not _is_per_channel(term, result) or not _has_room(block, 1):
            return False
        if betas and is_factor:
            if isinstance(term, Node):
                return False
            betas = tuple(one * term if kind == "mul" else one / term for one in betas)
        block.terms.append(
            (kind, term, 0.0) if isinstance(term, Node) else (kind, None, float(term))
        )
        block.fuse("scale" if is_factor else "shift", betas=betas)
    block.nodes.append(user)
    return True
