"""Steps of whole models, with and without `faltung.torch.enable()`.

Each model has a process. They compile side by side, and then tune and are timed one at a time.
"""

import multiprocessing
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import faltung.torch
import torch
from faltung.torch._dispatch import rehearse

from comparison.settings import Setting
from comparison.timing import Timer, enabled, kernel_timers, medians, wall_timer
from comparison.workload import Step, Workload

MODES = ["eager", "compiled", "graph"]


@dataclass(frozen=True)
class Job:
    name: str
    setting: Setting
    stage: str | None
    batch: int | None
    modes: Sequence[str]


@dataclass(frozen=True)
class Row:
    setting: str
    name: str
    stage: str
    part: str
    pytorch_seconds: float
    """On a GPU, the sum of its kernels' times."""
    faltung_seconds: float
    wall_seconds: Sequence[float] = ()
    """PyTorch's and ours, as are the peaks."""
    peak_bytes: Sequence[float] = ()


# Those of this process: the stage, and a step for each mode.
_prepared: list[tuple[str, dict[str, Step]]] = []


def _prepare(job: Job, store: str) -> None:
    """Compiles for both sides. It times nothing, since other processes are using the device."""
    job.setting.apply()
    engine = faltung.torch.configure(store=store, select="tune")
    work = Workload(job.name, job.setting, job.stage, job.batch)
    steps = {mode: work.step("inductor" if mode == "compiled" else None) for mode in job.modes}
    with ThreadPoolExecutor(1) as compiler, faltung.torch.enable():
        for step in steps.values():
            with rehearse() as tasks:
                step()
                # After a graph break in a loop, Dynamo compiles other frames in the second call.
                step()
            compiler.submit(
                engine._native.compile, [one.problem for one in tasks], job.setting.device
            )
    torch.cuda.empty_cache()
    _prepared.append((work.stage, steps))


def profile_of(step: Step) -> Any:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        wall_timer(step, "cuda")()
    return profile


def kernel_seconds(step: Step) -> float:
    events = profile_of(step).events()
    on_gpu = (one for one in events if one.device_type == torch.autograd.DeviceType.CUDA)
    return float(sum(one.device_time for one in on_gpu if not one.is_user_annotation)) / 1e6


def peak_bytes(step: Step) -> float:
    torch.cuda.reset_peak_memory_stats()
    step()
    return float(torch.cuda.max_memory_allocated())


def expect_alike(name: str, setting: Setting, peers: Step, ours: Step) -> None:
    def result(step: Step) -> torch.Tensor:
        torch.manual_seed(0)
        return step().float()

    peer, own = result(peers), result(ours)
    # The layers' errors add up.
    bound, error = 20 * setting.error_bound, float((own - peer).norm() / peer.norm())
    if not error <= bound:
        raise ArithmeticError(f"{name} in {setting} is off by {error:.2g}, expected {bound:.2g}")


def _measure(job: Job, mode: str) -> Row:
    stage, steps = _prepared[0]
    step, device = steps[mode], job.setting.device
    expect_alike(job.name, job.setting, step, enabled(step))
    row = partial(Row, str(job.setting), job.name, stage, mode)

    def both(timer: Timer, seconds: float, most_turns: int) -> list[float]:
        return medians([timer, enabled(timer)], seconds, most_turns)

    if mode == "graph":
        timers = kernel_timers([[step], [enabled(step)]], device)
        peer, own = medians(timers, 1, 201)
        return row(peer, own, (peer, own))
    walls = both(wall_timer(step, device), 5, 201)
    if device == "cpu":
        return row(walls[0], walls[1], walls)
    peer, own = both(partial(kernel_seconds, step), 0, 3)
    return row(peer, own, walls, both(partial(peak_bytes, step), 0, 3))


def measure(jobs: Sequence[Job], store: str) -> Iterator[Row]:
    """The jobs must fit the device's memory together."""
    with ExitStack() as stack:
        if store == "none":
            store = stack.enter_context(tempfile.TemporaryDirectory())
        spawn = multiprocessing.get_context("spawn")
        processes = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in jobs]
        pairs = list(zip(processes, jobs, strict=True))
        preparing = [process.submit(_prepare, job, store) for process, job in pairs]
        wait(preparing)
        errors = []
        for (process, job), prepared in zip(pairs, preparing, strict=True):
            try:
                prepared.result()
                for mode in job.modes:
                    yield process.submit(_measure, job, mode).result()
            except Exception as error:
                # The others have taken minutes to compile.
                errors.append(error)
                print(f"{job.name} in {job.setting} failed: {error}", file=sys.stderr, flush=True)
            process.submit(torch.cuda.empty_cache)
            process.shutdown(wait=False)
        if errors:
            raise errors[0]
