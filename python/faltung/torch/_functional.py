"""The twins of torch.nn.functional's convolutions."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as functional
from torch import Tensor

from faltung.torch._engine import count_delegation
from faltung.torch._layer import Layer, read_layer
from faltung.torch._operator import PLAIN_TYPES, convolve
from faltung.torch._run import BACKWARD_DATA, FORWARD

PerAxis = int | Sequence[int]

_MOST_LAYERS = 4096
_layers: dict[tuple[Any, ...], Layer] = {}


def _is_ordinary(tensor: Any) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_nested


def _is_being_transformed() -> bool:
    """By torch.func, forward-mode differentiation or TorchScript, which know only PyTorch's own."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch.jit.is_tracing()
    )


def _autocast(tensor: Tensor) -> Tensor:
    device = "cuda" if tensor.is_cuda else "cpu"
    if (
        torch.is_autocast_enabled(device)
        and tensor.is_floating_point()
        and tensor.dtype is not torch.float64
    ):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def _layer_of(
    axes: int, x: Tensor, w: Tensor, bias: Tensor | None, *arguments: Any
) -> Layer | None:
    if torch.compiler.is_compiling():
        return read_layer(axes, x, w, bias, *arguments)
    key = (
        axes,
        x.shape,
        x.stride(),
        x.dtype,
        x.device,
        w.shape,
        w.stride(),
        w.dtype,
        w.device,
        arguments,
        None if bias is None else (bias.shape, bias.dtype, bias.device),
    )
    try:
        return _layers[key]
    except TypeError:
        # A list among the arguments cannot be part of a key.
        return read_layer(axes, x, w, bias, *arguments)
    except KeyError:
        pass
    if (layer := read_layer(axes, x, w, bias, *arguments)) is not None:
        if len(_layers) >= _MOST_LAYERS:
            _layers.clear()
        _layers[key] = layer
    return layer


def _on_engine(
    axes: int, x: Tensor, w: Tensor, bias: Tensor | None, *arguments: Any
) -> Tensor | None:
    """None for a call that PyTorch is to compute or to refuse."""
    if not (_is_ordinary(x) and _is_ordinary(w) and (bias is None or _is_ordinary(bias))):
        return None
    if _is_being_transformed():
        return None
    if torch._C._is_any_autocast_enabled():
        x, w, bias = _autocast(x), _autocast(w), None if bias is None else _autocast(bias)
    is_unbatched = x.dim() == axes + 1
    if is_unbatched:
        x = x.unsqueeze(0)
    layer = _layer_of(axes, x, w, bias, *arguments)
    if layer is None:
        return None
    y = convolve(FORWARD if arguments[-1] is None else BACKWARD_DATA, x, w, bias, *layer)
    return y.squeeze(0) if is_unbatched else y


def _delegate(twin: str, *arguments: Any) -> Tensor:
    result = getattr(functional, twin)(*arguments)
    if not torch.compiler.is_compiling():
        count_delegation()
    return result


def convolution(axes: int, *arguments: Any) -> Tensor:
    y = _on_engine(axes, *arguments, None)
    return _delegate(f"conv{axes}d", *arguments) if y is None else y


def transposed_convolution(axes: int, *arguments: Any) -> Tensor:
    *head, output_padding, groups, dilation = arguments
    y = (
        None
        if output_padding is None
        else _on_engine(axes, *head, dilation, groups, output_padding)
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
