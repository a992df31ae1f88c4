"""A forward pass of Faltung's with a bias and a ReLU, beside the same pass without them."""

from dataclasses import dataclass
from functools import partial

import faltung
import torch

from comparison import layers
from comparison.settings import Setting
from comparison.timing import kernel_timers, medians


@dataclass(frozen=True)
class Row:
    setting: str
    name: str
    plain_seconds: float
    fused_seconds: float


def measure(layer: layers.Layer, setting: Setting) -> Row:
    forward = partial(faltung.forward, **layers.options_of(layer, setting))
    bias = torch.randn(layer.y[1], dtype=setting.dtype, device=setting.device)
    plain, fused = [], []
    for _ in range(layers.count_sets(layer, setting)):
        x, w, y = map(setting.random, (layer.x, layer.w, layer.y))
        plain.append(partial(forward, x, w, out=y))
        fused.append(partial(forward, x, w, bias, out=y, activation="relu"))
    expected = (plain[0]().float() + bias.view(-1, *[1] * len(layer.stride))).relu()
    # Each side may err by the bound.
    layers.expect_close(layer, setting, fused[0](), expected, 2 * setting.error_bound)
    seconds = medians(kernel_timers([plain, fused], setting.device), 0.5)
    return Row(str(setting), layer.name, *(total / len(plain) for total in seconds))
