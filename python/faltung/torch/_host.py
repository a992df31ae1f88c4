"""Runs PyTorch's own kernels on the engine's tensors, so that they can be timed and checked."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from faltung.torch._pytorch import OWN_BACKWARD, own_forward

_Work = Callable[[], Any]


def name_of_host(device: str, is_transposed: bool) -> str:
    """With all that decides which kernel PyTorch runs."""
    traits = {
        "transposed": is_transposed,
        "benchmark": device != "cpu" and torch.backends.cudnn.benchmark,
        "without oneDNN": device == "cpu" and not torch.backends.mkldnn.enabled,
    }
    return ", ".join([f"PyTorch {torch.__version__}", *(key for key in traits if traits[key])])


def _work_for(
    is_transposed: bool, name: str, tensors: Sequence[Any], geometry: Sequence[Any]
) -> tuple[_Work, list[Tensor | None]]:
    """The call, and for each of its results the tensor that the engine expects it in."""
    x, w, y, bias = tensors
    if name == "backward_bias":
        return functools.partial(y.sum, [0, *range(2, y.dim())]), [bias]
    stride, padding, dilation, groups = geometry
    extra = [0] * len(stride)
    if is_transposed:
        per_axis = zip(
            x.shape[2:], y.shape[2:], w.shape[2:], stride, padding, dilation, strict=True
        )
        extra = [
            size + 2 * pad - (inputs - 1) * step - (taps - 1) * gap - 1
            for size, inputs, taps, step, pad, gap in per_axis
        ]
        x, y = y, x
    arguments = (stride, padding, dilation, is_transposed, extra, groups)
    if name == ("backward_data" if is_transposed else "forward"):
        return functools.partial(own_forward, x, w, bias, *arguments), [y]
    outputs = [None, w, bias] if name == "backward_filter" else [x, None, None]
    sizes, mask = None if bias is None else bias.shape, [one is not None for one in outputs]
    return functools.partial(OWN_BACKWARD[x.device.type], y, x, w, sizes, *arguments, mask), outputs


def bind(
    is_transposed: bool, name: str, tensors: Sequence[Any], geometry: Sequence[Any], keeps: bool
) -> Callable[[int], object]:
    work, outputs = _work_for(is_transposed, name, tensors, geometry)
    device = tensors[2].device

    def work_and_keep() -> None:
        results = work()
        for output, result in zip(outputs, results if len(outputs) > 1 else [results], strict=True):
            if output is not None:
                output.copy_(result)

    run = work_and_keep if keeps else work
    if device.type == "cpu":
        return lambda stream: run()

    def run_on(handle: int) -> None:
        stream = torch.cuda.ExternalStream(handle, device) if handle else None
        with torch.cuda.stream(stream or torch.cuda.default_stream(device)):
            run()

    return run_on
