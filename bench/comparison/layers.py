"""One pass of one layer, on PyTorch and on Faltung."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import faltung
import faltung.torch
import torch
from faltung._native import read_layers
from torch import Tensor

from comparison.settings import Setting
from comparison.timing import kernel_timers, medians

PASSES = ["forward", "backward_data", "backward_filter"]


@dataclass(frozen=True)
class Layer:
    name: str
    family: str
    direction: str
    x: list[int]
    w: list[int]
    y: list[int]
    stride: list[int]
    before: list[int]
    after: list[int]
    dilation: list[int]
    groups: int
    flops: float


@dataclass(frozen=True)
class Row:
    setting: str
    name: str
    family: str
    direction: str
    pytorch_seconds: float
    faltung_seconds: float
    floor_seconds: float


@dataclass(frozen=True)
class Rates:
    bytes_per_second: float
    flops: float


def read(file: Path, device: str, batch: int | None) -> list[Layer]:
    contents = file.read_text(encoding="utf-8")
    return [Layer(**fields) for fields in read_layers(contents, device, batch)]


def measure_rates(setting: Setting) -> Rates:
    side = 8192 if setting.device == "cuda" else 1536
    matrix = torch.randn(side, side, dtype=setting.dtype, device=setting.device)
    source = torch.ones(2**28 if setting.device == "cuda" else 2**26, device=setting.device)
    # A plain copy would go to a GPU's copy engine, which is slower than a kernel.
    move = partial(torch.neg, source, out=torch.empty_like(source))
    works = [move, partial(torch.mm, matrix, matrix)]
    copy, product = medians(kernel_timers([[work] for work in works], setting.device), 1)
    return Rates(2 * source.nbytes / copy, 2 * side**3 / product)


def options_of(layer: Layer, setting: Setting) -> dict[str, Any]:
    return {
        "stride": layer.stride,
        "padding": list(zip(layer.before, layer.after, strict=True)),
        "dilation": layer.dilation,
        "groups": layer.groups,
        "allow_tf32": setting.allow_tf32,
        "engine": faltung.torch.engine(),
    }


def _on_faltung(
    layer: Layer, setting: Setting, x: Tensor, w: Tensor, dy: Tensor
) -> Callable[[], Tensor]:
    """The engine alone, without PyTorch's kernel to fall back on."""
    arguments = [(x, w), (dy, w, layer.x), (x, dy, layer.w)][PASSES.index(layer.direction)]
    return partial(getattr(faltung, layer.direction), *arguments, **options_of(layer, setting))


def _on_pytorch(layer: Layer, x: Tensor, w: Tensor, dy: Tensor) -> Tensor:
    geometry = (
        layer.stride,
        layer.before,
        layer.dilation,
        False,
        [0] * len(layer.stride),
        layer.groups,
    )
    if layer.direction == "forward":
        return torch.convolution(x, w, None, *geometry)
    place = PASSES.index(layer.direction) - 1
    wanted = [index == place for index in range(3)]
    return torch.ops.aten.convolution_backward(dy, x, w, None, *geometry, wanted)[place]


def _as_pytorch_takes_it(layer: Layer, setting: Setting) -> Layer:
    """Padded alike on both sides, which spares it a copy. Its channels-last has no 1-D form."""
    padding = [max(*sides, 0) for sides in zip(layer.before, layer.after, strict=True)]
    axes = zip(layer.x[2:], layer.w[2:], padding, layer.stride, layer.dilation, strict=True)
    image = [
        (size + 2 * pad - (taps - 1) * gap - 1) // step + 1 for size, taps, pad, step, gap in axes
    ]
    even = replace(layer, before=padding, after=padding, y=layer.y[:2] + image)
    if len(padding) > 1 or setting.layout == "nchw":
        return even
    x, w, y = ([*shape[:2], 1, shape[2]] for shape in (even.x, even.w, even.y))
    padding = [0, *padding]
    return replace(
        even,
        x=x,
        w=w,
        y=y,
        before=padding,
        after=padding,
        stride=[1, *layer.stride],
        dilation=[1, *layer.dilation],
    )


def _check(layer: Layer, setting: Setting, tensors: list[Tensor]) -> None:
    # PyTorch's float64 unfolds the whole image, which can take more memory than there is. So f32
    # is the reference, and where it is also the type under test, both sides may err by the bound.
    bound = setting.error_bound * (2 if setting.type_name == "f32" else 1)
    x, w, dy = (tensor.float().contiguous() for tensor in tensors)
    sides = [
        side for pair in zip(layer.before[::-1], layer.after[::-1], strict=True) for side in pair
    ]
    unpadded = replace(layer, before=[0] * len(layer.before))
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        exact = _on_pytorch(unpadded, torch.nn.functional.pad(x, sides), w, dy)
    if layer.direction == "backward_data":
        exact = torch.nn.functional.pad(exact, [-side for side in sides])
    expect_close(layer, setting, _on_faltung(layer, setting, *tensors)(), exact, bound)


def expect_close(
    layer: Layer, setting: Setting, result: Tensor, exact: Tensor, bound: float
) -> None:
    error = float((result - exact).norm() / exact.norm())
    if not error <= bound:
        raise ArithmeticError(
            f"{layer.name} {layer.direction} {setting} has an error of {error:.1e}, "
            f"expected at most {bound}"
        )


def _bytes_moved(layer: Layer, setting: Setting) -> int:
    return sum(map(math.prod, (layer.x, layer.w, layer.y))) * int(setting.dtype.itemsize)


def count_sets(layer: Layer, setting: Setting) -> int:
    """Of tensors that take turns, so that none is found in a GPU's cache."""
    if setting.device == "cpu":
        return 1
    cache: int = torch.cuda.get_device_properties(0).L2_cache_size
    return min(math.ceil(3 * cache / _bytes_moved(layer, setting)), 64)


def measure(layer: Layer, setting: Setting, rates: Rates) -> Row:
    sets = count_sets(layer, setting)

    def operands(one: Layer) -> list[list[Tensor]]:
        return [[setting.random(shape) for shape in (one.x, one.w, one.y)] for _ in range(sets)]

    ours, peers_layer = operands(layer), _as_pytorch_takes_it(layer, setting)
    peers = ours if peers_layer == layer else operands(peers_layer)
    _check(layer, setting, ours[0])
    sides = (
        [partial(_on_pytorch, peers_layer, *tensors) for tensors in peers],
        [_on_faltung(layer, setting, *tensors) for tensors in ours],
    )
    peer, own = (seconds / sets for seconds in medians(kernel_timers(sides, setting.device), 0.5))
    floor = max(_bytes_moved(layer, setting) / rates.bytes_per_second, layer.flops / rates.flops)
    return Row(str(setting), layer.name, layer.family, layer.direction, peer, own, floor)
