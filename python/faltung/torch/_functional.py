"""The twins of torch.nn.functional's convolutions."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as functional
from torch import Tensor

from faltung import _native
from faltung.torch._autocast import PLAIN_TYPES, autocast, working_type
from faltung.torch._describe import Description, describe_pass, problems_of_step
from faltung.torch._engine import PYTORCH, compile_ahead, count_delegation
from faltung.torch._layer import Arguments, read_layer
from faltung.torch._operator import convolve, record, record_with_casts

PerAxis = int | Sequence[int]


def _is_ordinary(tensor: Any) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_nested


def _is_being_transformed() -> bool:
    """By torch.func, forward-mode differentiation or TorchScript, which know only PyTorch's own."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch.jit.is_tracing()
    )


def _describe(
    x: Tensor, w: Tensor, bias: Tensor | None, arguments: Arguments, *math: bool
) -> Description | None:
    layer = read_layer(x, w, bias, arguments)
    if layer is None:
        return None
    description = describe_pass(x, w, bias, layer, *math)
    # One pass has too few kernels to keep the cores busy.
    if x.is_cuda and torch.is_grad_enabled() and not torch.cuda.is_current_stream_capturing():
        compile_ahead(problems_of_step(x, w, layer, description, *math), str(x.device))
    return description


def _describe_with_casts(
    x: Tensor, w: Tensor, bias: Tensor | None, *rest: Any
) -> Description | None:
    return _describe(x, autocast(w), autocast(bias), *rest)


_layers = _native.EagerCallCache(PYTORCH, _describe, record)
_layers_with_casts = _native.EagerCallCache(PYTORCH, _describe_with_casts, record_with_casts)


def _on_engine(x: Tensor, w: Tensor, bias: Tensor | None, arguments: Arguments) -> Tensor | None:
    """None for a call that PyTorch is to compute or to refuse."""
    is_eager = not torch.compiler.is_compiling()
    if torch._C._is_any_autocast_enabled():
        if is_eager and type(x) is Tensor and (dtype := working_type(w)) is not None:
            x = x if x.dtype is dtype else autocast(x)
            y = _layers_with_casts.call(x, w, bias, arguments)
            if y is not None:
                return y
        x, w, bias = autocast(x), autocast(w), autocast(bias)
    if is_eager:
        y = _layers.call(x, w, bias, arguments)
        if y is not None:
            return y
    if not (_is_ordinary(x) and _is_ordinary(w) and (bias is None or _is_ordinary(bias))):
        return None
    if _is_being_transformed():
        return None
    if x.dim() == arguments[0] + 1:
        y = _on_engine(x.unsqueeze(0), w, bias, arguments)
        return None if y is None else y.squeeze(0)
    layer = read_layer(x, w, bias, arguments)
    return None if layer is None else convolve(layer[0], x, w, bias, *layer[1:])


def _delegate(twin: str, *arguments: Any) -> Tensor:
    result = getattr(functional, twin)(*arguments)
    if not torch.compiler.is_compiling():
        count_delegation()
    return result


def convolution(
    axes: int,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
) -> Tensor:
    y = _on_engine(x, w, bias, (axes, stride, padding, dilation, groups, None))
    if y is None:
        return _delegate(f"conv{axes}d", x, w, bias, stride, padding, dilation, groups)
    return y


def transposed_convolution(axes: int, *arguments: Any) -> Tensor:
    x, w, bias, stride, padding, output_padding, groups, dilation = arguments
    y = (
        None
        if output_padding is None
        else _on_engine(x, w, bias, (axes, stride, padding, dilation, groups, output_padding))
    )
    return _delegate(f"conv_transpose{axes}d", *arguments) if y is None else y


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    return convolution(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    return convolution(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    return convolution(3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    return transposed_convolution(
        1, input, weight, bias, stride, padding, output_padding, groups, dilation
    )


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    return transposed_convolution(
        2, input, weight, bias, stride, padding, output_padding, groups, dilation
    )


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    return transposed_convolution(
        3, input, weight, bias, stride, padding, output_padding, groups, dilation
    )
