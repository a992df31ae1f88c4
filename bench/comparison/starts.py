"""A model's first training step in a new process, which loads libraries, tunes and compiles."""

import importlib
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack

import faltung.torch

from comparison import workload
from comparison.models import Row
from comparison.settings import Setting
from comparison.timing import wall_timer


def _first_step_seconds(name: str, batch: int, setting: Setting, store: str | None) -> float:
    setting.apply()
    work = workload.create(name, batch, setting)
    step = work.training()

    def start() -> None:
        if store is not None:
            faltung.torch.configure(store=store)
            faltung.torch.accelerate(work.model)
        step()

    return wall_timer(start, setting.device)()


def _prepare_process(driver_cache: str) -> None:
    # The driver keeps what either side compiles, which would shorten later starts. Turning its
    # cache off would be unfair too, since PyTorch's first step then takes longer than a user's.
    os.environ["CUDA_CACHE_PATH"] = driver_cache
    importlib.import_module("timm")


def measure(name: str, batch: int, setting: Setting) -> Iterator[Row]:
    with ExitStack() as stack:
        store = stack.enter_context(tempfile.TemporaryDirectory())
        caches = [stack.enter_context(tempfile.TemporaryDirectory()) for _ in range(3)]
        spawn = multiprocessing.get_context("spawn")
        idle = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in caches]
        # Imports are not timed, so the processes make them side by side.
        wait([idle[i].submit(_prepare_process, cache) for i, cache in enumerate(caches)])

        def in_new_process(store: str | None) -> float:
            with idle.pop() as process:
                return process.submit(_first_step_seconds, name, batch, setting, store).result()

        peer = in_new_process(None)
        for part in ("empty store", "warm store"):
            yield Row(str(setting), name, "start", part, peer, in_new_process(store))
