"""Reads the arguments of PyTorch's convolutions, and says which calls the engine takes."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from faltung.torch._describe import BACKWARD_DATA, FORWARD, Geometry, Pass

# The count of axes, stride, padding, dilation, groups and output padding (None unless transposed).
Arguments = tuple[int, Any, Any, Any, Any, Any]

_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_MOST_PER_AXIS = 2**31 - 1


def _integer(value: Any, least: int) -> int | None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral | torch.SymInt):
        return None
    number: int = value if isinstance(value, int | torch.SymInt) else int(value)
    return number if least <= number <= _MOST_PER_AXIS else None


def _per_axis(values: Any, axes: int, least: int) -> Any:
    given = values if isinstance(values, tuple | list) else [values]
    series = tuple(_integer(value, least) for value in given)
    if len(series) not in (1, axes) or any(value is None for value in series):
        return None
    return series * axes if len(series) == 1 else series


def _are_covered(axes: int, x: Tensor, w: Tensor, bias: Tensor | None) -> bool:
    if x.dtype not in _TYPES or x.device.type not in ("cpu", "cuda"):
        return False
    for tensor in (w,) if bias is None else (w, bias):
        if tensor.dtype != x.dtype or tensor.device != x.device:
            return False
    return bool(x.dim() == w.dim() == axes + 2 and x.numel() > 0 and w.numel() > 0)


def _padding(padding: Any, spans: Sequence[int], stride: Sequence[int]) -> tuple[Any, Any]:
    if padding == "same" and all(step == 1 for step in stride):
        return tuple((span - 1) // 2 for span in spans), tuple(span // 2 for span in spans)
    both_sides = _per_axis(0 if padding == "valid" else padding, len(spans), 0)
    return both_sides, both_sides


def _is_channels_last(x: Tensor, w: Tensor, *arguments: Any) -> bool:
    """Whether PyTorch's own result would be. That depends on the back end that it would choose."""
    if x.dim() == 3:
        # PyTorch makes such an input contiguous, and gives everything a height of 1.
        stride, padding, dilation, transposed, extra, groups = arguments
        lifted = ((1, *stride), (0, *padding), (1, *dilation), transposed, (0, *extra), groups)
        return _is_channels_last(x.new_empty(x.shape).unsqueeze(2), w.unsqueeze(2), *lifted)
    memory_format = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    if torch.compiler.is_compiling():
        return any(
            one.is_contiguous(memory_format=memory_format) and not one.is_contiguous()
            for one in (x, w)
        )
    backend = torch._C._select_conv_backend(x, w, None, *arguments)
    return bool(torch._C._conv_determine_backend_memory_format(x, w, backend) == memory_format)


def read_layer(x: Tensor, w: Tensor, bias: Tensor | None, arguments: Arguments) -> Pass | None:
    """None for PyTorch to compute or to refuse."""
    axes, stride, padding, dilation, groups, output_padding = arguments
    transposed = output_padding is not None
    stride, dilation = _per_axis(stride, axes, 1), _per_axis(dilation, axes, 1)
    extra = _per_axis(output_padding if transposed else 0, axes, 0)
    if stride is None or dilation is None or extra is None or not _are_covered(axes, x, w, bias):
        return None
    groups = _integer(groups, 1)
    if groups is None or w.shape[0] % groups != 0:
        return None
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(w.shape[2:], dilation, strict=True)]
    before, after = _padding(padding, spans, stride)
    channels = [w.shape[1] * groups, w.shape[0]]
    inputs, outputs = channels[::-1] if transposed else channels
    if before is None or x.shape[1] != inputs or (transposed and isinstance(padding, str)):
        return None
    if bias is not None and bias.shape != (outputs,):
        return None

    shape, ends = [x.shape[0], outputs], []
    for axis, size in enumerate(x.shape[2:]):
        margin = before[axis] + after[axis] - spans[axis]
        if transposed:
            shape.append((size - 1) * stride[axis] - margin + extra[axis])
        else:
            shape.append((size + margin) // stride[axis] + 1)
        if shape[-1] < 1 or extra[axis] >= max(stride[axis], dilation[axis]):
            return None
        # A whole stride of extra output would otherwise call for one more input position.
        ends.append(after[axis] - extra[axis] if extra[axis] >= stride[axis] else after[axis])
    channels_last = _is_channels_last(x, w, stride, after, dilation, transposed, extra, groups)
    geometry = Geometry(stride, before, tuple(ends), dilation, groups, channels_last)
    return BACKWARD_DATA if transposed else FORWARD, tuple(shape), geometry
