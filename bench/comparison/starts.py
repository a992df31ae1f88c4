"""A model's first training step in a new process, which loads libraries, tunes and compiles."""

import multiprocessing
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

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


def measure(name: str, batch: int, setting: Setting) -> Iterator[Row]:
    def in_new_process(store: str | None) -> float:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_first_step_seconds, name, batch, setting, store).result()

    peer = in_new_process(None)
    with tempfile.TemporaryDirectory() as store:
        for part in ("empty store", "warm store"):
            yield Row(str(setting), name, "start", part, peer, in_new_process(store))
