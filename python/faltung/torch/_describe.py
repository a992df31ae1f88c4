"""Describes one pass on real tensors to the engine."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from faltung import _native
from faltung.torch._engine import PYTORCH, engine_for

FORWARD, BACKWARD_DATA, BACKWARD_FILTER = range(3)


class Geometry(NamedTuple):
    stride: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    channels_last: bool
    """The memory format of the result, and of its gradients."""


def packed_strides(shape: Sequence[int], channels_last: bool) -> list[int]:
    rank = len(shape)
    strides, step = [0] * rank, 1
    for axis in [1, *range(rank - 1, 1, -1), 0] if channels_last else range(rank - 1, -1, -1):
        strides[axis] = step
        step = step * torch.sym_max(shape[axis], 1)
    return strides


# The pass, its result's shape and the geometry. The inputs are x and w, dy and w, or x and dy.
Pass = tuple[int, tuple[int, ...], Geometry]
# A pass that gives a gradient, after the places of its two inputs among first, second and grad.
Route = tuple[int, int, Pass]
# The routes to the two inputs' gradients, and the axes that the bias's gradient sums.
Origin = tuple[Route, Route, tuple[int, ...]]
Description = tuple[_native.EagerCall, Origin]

_FIRST, _SECOND, _GRAD = range(3)
_ROUTES = {
    FORWARD: ((_GRAD, _SECOND, BACKWARD_DATA), (_FIRST, _GRAD, BACKWARD_FILTER)),
    BACKWARD_DATA: ((_GRAD, _SECOND, FORWARD), (_GRAD, _FIRST, BACKWARD_FILTER)),
    BACKWARD_FILTER: ((_SECOND, _GRAD, BACKWARD_DATA), (_FIRST, _GRAD, FORWARD)),
}


def origin_of(which: int, first: Tensor, second: Tensor, geometry: Geometry) -> Origin:
    to_first, to_second = (
        (left, right, (gradient, tensor.shape, geometry))
        for (left, right, gradient), tensor in zip(_ROUTES[which], (first, second), strict=True)
    )
    return to_first, to_second, (0, *range(2, first.dim()))


def describe_pass(
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    arguments: Pass,
    allow_tf32: bool,
    deterministic: bool,
) -> Description:
    kinds = [(one.dtype, one.device) for one in (first, second, bias) if one is not None]
    if len(set(kinds)) > 1:
        raise ValueError(f"the tensors are {kinds}, expected one type and one device")
    which, shape, geometry = arguments
    stride, before, after, dilation, groups, channels_last = geometry
    options = _native.make_options(
        stride,
        "valid",
        before,
        after,
        dilation,
        groups,
        False,
        1,
        0,
        "none",
        allow_tf32,
        False,
        deterministic,
        True,
    )
    result = (shape, packed_strides(shape, channels_last))
    prepared = _native.EagerCall(
        PYTORCH,
        which,
        str(first.dtype),
        str(first.device),
        ((first.shape, first.stride()), (second.shape, second.stride()), result),
        None if bias is None else (bias.shape, bias.stride()),
        options,
        engine_for,
    )
    return prepared, origin_of(which, first, second, geometry)


def problems_of_step(
    x: Tensor, w: Tensor, layer: Pass, description: Description, *math: bool
) -> list[str]:
    """A pass, and the gradients that are likely to be asked of it."""
    prepared, origin = description
    _, shape, geometry = layer
    grad = x.new_empty_strided(shape, packed_strides(shape, geometry.channels_last))
    tensors = (x, w, grad)
    gradients = [
        describe_pass(tensors[left], tensors[right], None, gradient, *math)[0]
        for (left, right, gradient), source in zip(origin[:2], (x, w), strict=True)
        if source.requires_grad
    ]
    return [one.problem() for one in (prepared, *gradients)]
