"""Training and inference of a timm model, with and without Faltung."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

from comparison import workload
from comparison.settings import Setting
from comparison.timing import Timer, kernel_timers, medians, wall_timer

STAGES = ["training", "inference"]
# PyTorch's convolutions in a profile, and ours. Both include the bias.
_CONVOLUTIONS = re.compile("aten::convolution(_backward)?|_Eager(WithCasts)?(Backward)?")


@dataclass(frozen=True)
class Row:
    setting: str
    name: str
    stage: str
    part: str
    pytorch_seconds: float
    faltung_seconds: float


def _convolution_seconds(step: workload.Step, device: str) -> float:
    with torch.profiler.profile() as profile:
        wall_timer(step, device)()
    clock = "device_time_total" if device == "cuda" else "cpu_time_total"
    events = [event for event in profile.events() if _CONVOLUTIONS.fullmatch(event.name)]
    # PyTorch's casts lie outside its convolutions.
    casts = [part for event in events for part in event.cpu_children if part.name == "aten::to"]
    microseconds: float = sum(getattr(event, clock) for event in events)
    microseconds -= sum(getattr(cast, clock) for cast in casts)
    seen = sorted({event.name for event in events if getattr(event, clock) > 0})
    if len(seen) < 2:
        raise ValueError(f"the profiler timed {seen}, expected a forward and a backward pass")
    return microseconds / 1e6


def _expect_alike(name: str, steps: list[workload.Step], setting: Setting) -> None:
    results = []
    for step in steps:
        torch.manual_seed(0)
        results.append(step().float())
    peer, own = results
    # The layers' errors add up.
    bound, error = 20 * setting.error_bound, float((own - peer).norm() / peer.norm())
    if not error <= bound:
        raise ArithmeticError(f"{name} in {setting} is off by {error:.2g}, expected {bound:.2g}")


def measure(name: str, batch: int, setting: Setting, stage: str) -> Iterator[Row]:
    plain = workload.create(name, batch, setting)
    rivals = (plain, plain.accelerated())
    steps = [rival.training() if stage == "training" else rival.inference() for rival in rivals]
    _expect_alike(name, steps, setting)

    def row(part: str, timers: list[Timer], seconds: float, most_turns: int) -> Row:
        return Row(str(setting), name, stage, part, *medians(timers, seconds, most_turns))

    device = setting.device
    turns = 21 if stage == "training" else 201
    yield row("eager", [wall_timer(step, device) for step in steps], 5, turns)
    if stage == "training":
        profiles: list[Timer] = [partial(_convolution_seconds, step, device) for step in steps]
        yield row("convolutions", profiles, 0, 3)
    if device == "cuda":
        yield row("graph", kernel_timers([[step] for step in steps], device), 2, turns)
