"""Runs one pass on real tensors. Host time counts here, so each layer is described only once."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung import _native
from faltung.torch._engine import engine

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


@functools.lru_cache(maxsize=4096)
def _prepare(
    which: int,
    kinds: tuple[tuple[torch.dtype, torch.device], ...],
    layouts: tuple[Any, ...],
    shape: tuple[int, ...],
    geometry: Geometry,
    allow_tf32: bool,
    deterministic: bool,
) -> tuple[_native.Prepared, list[int]]:
    if len(set(kinds)) > 1:
        raise ValueError(f"the tensors are {kinds}, expected one type and one device")
    dtype, device = kinds[0]
    first, second, bias = layouts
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
    strides = packed_strides(shape, channels_last)
    tensors = (first, second, (shape, strides))
    return _native.Prepared(which, str(dtype), str(device), tensors, bias, options), strides


class _Rehearsal(NamedTuple):
    engine: _native.Engine
    problems: set[tuple[str, str]]


# Not thread-local: autograd runs a GPU's backward pass on a thread of its own.
_rehearsal: _Rehearsal | None = None


@contextlib.contextmanager
def rehearse() -> Iterator[set[tuple[str, str]]]:
    """Within it nothing is tuned, and each pass adds its device and problem to the set."""
    global _rehearsal
    _rehearsal = _Rehearsal(engine().with_selection(select="heuristic")._native, set())
    try:
        yield _rehearsal.problems
    finally:
        _rehearsal = None


def run(
    which: int,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    shape: tuple[int, ...],
    geometry: Geometry,
) -> Tensor:
    """The inputs are x and w, dy and w, or x and dy. `shape` is the result's."""
    dtype, device = first.dtype, first.device
    kinds: tuple[Any, ...] = ((dtype, device), (second.dtype, second.device))
    bias_layout, bias_address = None, 0
    if bias is not None:
        kinds += ((bias.dtype, bias.device),)
        bias_layout, bias_address = (bias.shape, bias.stride()), bias.data_ptr()
    layouts = ((first.shape, first.stride()), (second.shape, second.stride()), bias_layout)
    stream, allow_tf32, deterministic = 0, False, torch.are_deterministic_algorithms_enabled()
    if first.is_cuda:
        # The public way builds a Stream object, which takes several microseconds.
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        allow_tf32 = dtype is torch.float32 and torch.backends.cudnn.conv.fp32_precision == "tf32"
        deterministic = deterministic or torch.backends.cudnn.deterministic
    prepared, strides = _prepare(which, kinds, layouts, shape, geometry, allow_tf32, deterministic)

    runner = engine()._native
    if (rehearsal := _rehearsal) is not None:
        runner = rehearsal.engine
        rehearsal.problems.add((str(device), prepared.text()))
    out = first.new_empty_strided(shape, strides)
    prepared.run(runner, first.data_ptr(), second.data_ptr(), bias_address, out.data_ptr(), stream)
    return out
