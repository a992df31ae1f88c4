"""The host time of eager calls. On a GPU the clock stops when the last one is queued."""

import time
from dataclasses import dataclass

import torch
from torch import Tensor

from comparison.settings import Setting
from comparison.timing import enabled, medians

LAYERS = ["dense", "dense+bias", "depthwise"]
STAGES = ["inference", "forward", "backward"]
# As in a model, the layers share the fixed cost of a backward call. Few enough launches that they
# never wait for room in the GPU's queue.
_DEPTH = 32


@dataclass(frozen=True)
class Row:
    setting: str
    name: str
    stage: str
    pytorch_seconds: float
    faltung_seconds: float


def measure(name: str, stage: str, shape: list[int], setting: Setting) -> Row:
    channels = shape[1]
    groups = channels if name == "depthwise" else 1

    def parameter(sizes: list[int]) -> Tensor:
        # Scaled so that the values neither overflow nor turn subnormal along the chain.
        return setting.random(sizes).mul_((groups / channels / 9) ** 0.5).requires_grad_()

    x = parameter(shape)
    filters = [parameter([channels, channels // groups, 3, 3]) for _ in range(_DEPTH)]
    biases = [x.new_zeros(channels).requires_grad_() if "bias" in name else None for _ in filters]
    dy = torch.randn_like(x)
    wait = torch.cuda.synchronize if setting.device == "cuda" else lambda: None

    def timer() -> float:
        for leaf in (x, *filters, *biases):
            if leaf is not None:
                leaf.grad = None
        y = x
        wait()
        with torch.set_grad_enabled(stage != "inference"):
            start = time.perf_counter()
            for w, bias in zip(filters, biases, strict=True):
                y = torch.conv2d(y, w, bias, (1, 1), (1, 1), (1, 1), groups)
            if stage == "backward":
                wait()
                start = time.perf_counter()
                y.backward(dy)
            return (time.perf_counter() - start) / _DEPTH

    peer, own = medians([timer, enabled(timer)], 1, most_turns=201)
    return Row(str(setting), name, stage, peer, own)
