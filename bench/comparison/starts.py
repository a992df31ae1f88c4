"""A model's first step in a new process, which loads libraries, tunes and compiles."""

import importlib
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack

import faltung.torch

from comparison.models import Job, Row
from comparison.timing import wall_timer
from comparison.workload import Workload


def _first_step_seconds(job: Job, store: str | None) -> float:
    job.setting.apply()
    step = Workload(job.name, job.setting, None, job.batch).step()

    def start() -> None:
        if store is not None:
            faltung.torch.configure(store=store)
            faltung.torch.enable()
        step()

    return wall_timer(start, job.setting.device)()


def _prepare_process(driver_cache: str) -> None:
    # The driver keeps what either side compiles, which would shorten later starts. Turning its
    # cache off would be unfair too, since PyTorch's first step then takes longer than a user's.
    os.environ["CUDA_CACHE_PATH"] = driver_cache
    importlib.import_module("timm")


def measure(job: Job) -> Iterator[Row]:
    with ExitStack() as stack:
        store = stack.enter_context(tempfile.TemporaryDirectory())
        caches = [stack.enter_context(tempfile.TemporaryDirectory()) for _ in range(3)]
        spawn = multiprocessing.get_context("spawn")
        idle = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in caches]
        # Imports are not timed, so the processes make them side by side.
        wait([idle[i].submit(_prepare_process, cache) for i, cache in enumerate(caches)])

        def in_new_process(store: str | None) -> float:
            with idle.pop() as process:
                return process.submit(_first_step_seconds, job, store).result()

        peer = in_new_process(None)
        for part in ("empty store", "warm store"):
            yield Row(str(job.setting), job.name, "start", part, peer, in_new_process(store))
