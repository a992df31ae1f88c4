"""What a new process goes through until its layers are tuned, beside PyTorch at its defaults."""

import importlib
import itertools
import math
import multiprocessing
import os
import random
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import mean, median
from typing import TypeVar

import faltung.torch
import torch

from comparison.models import Job, Row
from comparison.timing import Timer, enabled, medians, wall_timer
from comparison.workload import Workload

_Value = TypeVar("_Value")
_STEADY_STEPS = 9
_IMAGES = 200
_SIDES = (32, 512)


def _prepare_process(job: Job, driver_cache: str) -> None:
    # The driver keeps what either side compiles, which would shorten later starts. Turning its
    # cache off would be unfair too, since PyTorch's first step then takes longer than a user's.
    os.environ["CUDA_CACHE_PATH"] = driver_cache
    importlib.import_module("timm")
    job.setting.apply()
    torch.backends.cudnn.benchmark = False


def _in_new_process(job: Job, work: Callable[..., _Value], *arguments: object) -> _Value:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, spawn) as process:
        process.submit(_prepare_process, job, cache).result()
        return process.submit(work, job, *arguments).result()


def _enable(store: str | None) -> None:
    if store is not None:
        faltung.torch.configure(store=store)
        faltung.torch.enable()


def _step_timer(job: Job) -> Timer:
    return wall_timer(Workload(job.name, job.setting, None, job.batch).step(), job.setting.device)


def _steps(job: Job, store: str | None, tuning_seconds: float) -> list[float]:
    """Those until all is tuned or the time is up. PyTorch takes as long. The rest is then tuned."""
    timer = _step_timer(job)
    times = [wall_timer(partial(_enable, store), job.setting.device)() + timer()]
    while sum(times[1:]) < tuning_seconds:
        times.append(timer())
        if store is not None and faltung.torch.engine().statistics().pending == 0:
            break
    faltung.torch.wait()
    return times


def _final_steps(job: Job, store: str) -> list[float]:
    """PyTorch's, ours from the store, and ours after blocking tuning, in turns."""
    timer = _step_timer(job)

    def under(**settings: str) -> Timer:
        def measure() -> float:
            faltung.torch.configure(**settings)
            ours = enabled(timer)
            ours()
            return ours()

        return measure

    with tempfile.TemporaryDirectory() as other:
        timers = [timer, under(store=store), under(store=other, select="tune")]
        return medians(timers, 10, _STEADY_STEPS)


def _seconds_until(times: list[float], goal: float) -> float:
    """Until the median of some steps in a row is down to `goal`."""
    for at, elapsed in enumerate(itertools.accumulate(times)):
        if len(following := times[at + 1 : at + 6]) == 5 and median(following) <= goal:
            return elapsed
    return math.nan


def measure_steps(job: Job, tuning_seconds: float) -> Iterator[Row]:
    row = partial(Row, str(job.setting), job.name, "start")
    with tempfile.TemporaryDirectory() as store:
        own = _in_new_process(job, _steps, store, tuning_seconds)
        peer = _in_new_process(job, _steps, None, sum(own[1:]))
        yield row("first step", peer[0], own[0])
        yield row("first step, warm store", peer[0], _in_new_process(job, _steps, store, 0)[0])
        if len(own) == 1:
            return
        yield row("mean step while tuning", mean(peer[1:]), mean(own[1:]))
        yield row("longest step while tuning", max(peer[1:]), max(own[1:]))
        plain, final, blocking = _in_new_process(job, _final_steps, store)
        goal = median(peer[1:]) * (1 - 0.9 * (1 - final / plain))
        yield row("until nine tenths of the gain", math.nan, _seconds_until(own, goal))
        yield row("final step", plain, final)
        yield row("final step of blocking tune", plain, blocking)


def _images(job: Job, store: str | None, seed: int) -> list[float]:
    work = Workload(job.name, job.setting, "inference", job.batch)
    _enable(store)
    sides = random.Random(seed)
    times = []
    for _ in range(_IMAGES):
        work.resize([sides.randint(*_SIDES), sides.randint(*_SIDES)])
        times.append(wall_timer(work.step(), job.setting.device)())
    faltung.torch.wait()
    return times


def measure_sizes(job: Job) -> Iterator[Row]:
    row = partial(Row, str(job.setting), job.name, "sizes")
    with tempfile.TemporaryDirectory() as store:
        for seed, state in enumerate(("empty store", "warm store")):
            peer = _in_new_process(job, _images, None, seed)
            own = _in_new_process(job, _images, store, seed)
            yield row(f"all images, {state}", sum(peer), sum(own))
            yield row(f"worst image, {state}", max(peer), max(own))
