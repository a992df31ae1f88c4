"""The operator faltung::convolution, which exported programs hold, in terms of PyTorch's own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from faltung.torch._dispatch import on_faltung

_FORWARD, _BACKWARD_DATA = range(2)


def _convolve(
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    which: int,
    shape: Sequence[int],
    *geometry: Any,
) -> Tensor:
    stride, before, after, dilation, groups, channels_last = geometry
    extra = [0] * len(stride)
    if which == _BACKWARD_DATA:
        for axis, size in enumerate(shape[2:]):
            span = (second.shape[axis + 2] - 1) * dilation[axis] + 1
            extra[axis] = (
                size + 2 * before[axis] - (first.shape[axis + 2] - 1) * stride[axis] - span
            )
    elif before != after:
        ends = zip(before[::-1], after[::-1], strict=True)
        first = torch.nn.functional.pad(first, [side for a, b in ends for side in (0, b - a)])
    arguments = (stride, before, dilation, which == _BACKWARD_DATA, extra, groups)
    if which in (_FORWARD, _BACKWARD_DATA):
        result = torch.convolution(first, second, bias, *arguments)
    else:
        tensors, mask = (second, first, first.new_empty(shape)), [False, True, False]
        result = torch.ops.aten.convolution_backward(*tensors, None, *arguments, mask)[1]
    return (
        result.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else result.contiguous()
    )


def define_operator() -> torch.library.Library:
    """It lasts as long as the result."""
    library = torch.library.Library("faltung", "DEF")
    library.define(
        "convolution(Tensor first, Tensor second, Tensor? bias, int which, SymInt[] shape, "
        "SymInt[] stride, SymInt[] before, SymInt[] after, SymInt[] dilation, SymInt groups, "
        "bool channels_last) -> Tensor"
    )
    library.impl(
        "convolution", lambda *given: on_faltung(_convolve, *given), "CompositeImplicitAutograd"
    )
    return library
