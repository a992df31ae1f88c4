"""Describes one pass on real tensors to the engine."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from faltung import _native
from faltung.torch._engine import engine_for

FORWARD, BACKWARD_DATA, BACKWARD_FILTER = range(3)
PYTORCH = _native.PyTorch()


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
# What the gradients need: the pass, its two inputs' shapes and the geometry.
Origin = tuple[int, tuple[int, ...], tuple[int, ...], Geometry]
Description = tuple[_native.Prepared, Origin]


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
    prepared = _native.Prepared(
        PYTORCH,
        which,
        str(first.dtype),
        str(first.device),
        ((first.shape, first.stride()), (second.shape, second.stride()), result),
        None if bias is None else (bias.shape, bias.stride()),
        options,
        engine_for,
    )
    return prepared, (which, first.shape, second.shape, geometry)
