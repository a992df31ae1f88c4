"""What a new process goes through until its layers are tuned, beside PyTorch at its defaults.

The processes import and build their models side by side, and then run one at a time.
"""

import gc
import itertools
import math
import multiprocessing
import os
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import faltung.torch
import torch

from comparison.models import Job, Row
from comparison.timing import Timer, enabled, medians, wall_timer
from comparison.workload import Workload

STAGES = {"start": 2, "tuning": 4, "sizes": 4}
"""With the processes that a job takes."""
_STEADY_STEPS = 9
_MOST_PEER_STEPS = 60
_IMAGES = 200
_SIDES = (32, 512)

# Runs a function in a new process, with its workload as the first argument.
_Launch = Callable[..., Any]
_workloads: list[Workload] = []


def _prepare_process(job: Job, driver_cache: str) -> None:
    # The driver keeps what either side compiles, which would shorten later starts. Turning its
    # cache off would be unfair too, since PyTorch's first step then takes longer than a user's.
    os.environ["CUDA_CACHE_PATH"] = driver_cache
    job.setting.apply()
    torch.backends.cudnn.benchmark = False
    stage = "inference" if job.stage == "sizes" else None
    _workloads.append(Workload(job.name, job.setting, stage, job.batch))
    # A full collection after the imports would otherwise fall into one side's first step.
    gc.collect()


def _on_workload(work: Callable[..., object], *arguments: object) -> object:
    return work(_workloads[0], *arguments)


def _launch(processes: list[ProcessPoolExecutor], work: _Launch, *arguments: object) -> Any:
    with processes.pop() as process:
        return process.submit(_on_workload, work, *arguments).result()


def _enable(store: str | None) -> None:
    if store is not None:
        faltung.torch.configure(store=store)
        faltung.torch.enable()


def _steps(work: Workload, store: str | None, seconds: float, waits: bool = False) -> list[float]:
    """Those until all is tuned or the time is up."""
    timer = wall_timer(work.step(), work.device)
    times = [wall_timer(partial(_enable, store), work.device)() + timer()]
    while sum(times[1:]) < seconds:
        times.append(timer())
        if store is None and len(times) > _MOST_PEER_STEPS:
            break
        if store is not None and faltung.torch.engine().statistics().pending == 0:
            break
    if waits:
        faltung.torch.wait()
    return times


def _final_steps(work: Workload, store: str) -> list[float]:
    """PyTorch's, ours from the store, and ours after blocking tuning, in turns."""
    timer = wall_timer(work.step(), work.device)

    def under(**settings: str) -> Timer:
        def measure() -> float:
            faltung.torch.configure(**settings)
            ours = enabled(timer)
            ours()
            return ours()

        return measure

    with tempfile.TemporaryDirectory() as other:
        # The races are its own, but it need not compile again.
        Path(other, "kernels-v1").symlink_to(Path(store, "kernels-v1"))
        timers = [timer, under(store=store), under(store=other, select="tune")]
        return medians(timers, 5, _STEADY_STEPS)


def _seconds_until(times: list[float], goal: float) -> float:
    """Until the median of some steps in a row is down to `goal`."""
    for at, elapsed in enumerate(itertools.accumulate(times)):
        if len(following := times[at + 1 : at + 6]) == 5 and median(following) <= goal:
            return elapsed
    return math.nan


def _measure_steps(job: Job, launch: _Launch, store: str, seconds: float) -> Iterator[Row]:
    row = partial(Row, str(job.setting), job.name, "start")
    own = launch(_steps, store, seconds, job.stage == "tuning")
    peer = launch(_steps, None, sum(own[1:]))
    yield row("first step", peer[0], own[0])
    yield row("mean step while tuning", mean(peer[1:]), mean(own[1:]))
    yield row("longest step while tuning", max(peer[1:]), max(own[1:]))
    if job.stage != "tuning":
        return
    yield row("first step, warm store", peer[0], launch(_steps, store, 0)[0])
    plain, final, blocking = launch(_final_steps, store)
    goal = median(peer[1:]) * (1 - 0.9 * (1 - final / plain))
    yield row("until nine tenths of the gain", math.nan, _seconds_until(own, goal))
    yield row("final step", plain, final)
    yield row("final step of blocking tune", plain, blocking)


def _images(work: Workload, store: str | None, is_first: bool) -> tuple[list[float], int]:
    """Their times, and the kernels compiled meanwhile."""
    enabling = wall_timer(partial(_enable, store), work.device)()
    sides = random.Random(int(is_first))
    times = []
    for _ in range(_IMAGES):
        work.resize([sides.randint(*_SIDES), sides.randint(*_SIDES)])
        times.append(wall_timer(work.step(), work.device)())
    times[0] += enabling
    compilations = faltung.torch.engine().statistics().compilations
    # A GPU does not tune sizes that never return.
    if is_first and work.device == "cpu":
        faltung.torch.wait()
    return times, compilations


def _measure_sizes(job: Job, launch: _Launch, store: str, _seconds: float) -> Iterator[Row]:
    row = partial(Row, str(job.setting), job.name, "sizes")
    for state in ("empty store", "warm store"):
        peer, _ = launch(_images, None, state == "empty store")
        own, compilations = launch(_images, store, state == "empty store")
        yield row(f"all images, {state}", sum(peer), sum(own))
        yield row(f"worst after the first, {state}", max(peer[1:]), max(own[1:]))
        if job.setting.device == "cuda":
            yield row(f"kernels compiled, {state}", math.nan, compilations)


def measure(jobs: Sequence[Job], seconds: float) -> Iterator[Row]:
    with ExitStack() as stack:

        def folder() -> str:
            return stack.enter_context(tempfile.TemporaryDirectory())

        spawn = multiprocessing.get_context("spawn")
        processes = [
            [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(count)]
            for count in (STAGES[str(job.stage)] + (job.setting.device == "cpu") for job in jobs)
        ]
        pairs = list(zip(jobs, processes, strict=True))
        preparing = [
            one.submit(_prepare_process, job, folder()) for job, own in pairs for one in own
        ]
        for prepared in preparing:
            prepared.result()
        for job, own in pairs:
            # A virtual machine may back its memory at the first touch, which the first side to run
            # would pay for alone.
            if job.setting.device == "cpu":
                _launch(own, _steps, None, 0)
            measure_one = _measure_sizes if job.stage == "sizes" else _measure_steps
            yield from measure_one(job, partial(_launch, own), folder(), seconds)
