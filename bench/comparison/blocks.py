"""Inference or training under `backend="faltung"`, beside the faster of eager PyTorch and Inductor.

Each side of each model has a process, since Dynamo's limit on recompiling would count both. They
compile side by side, tune one at a time, and are timed in turns once all are ready.
"""

import multiprocessing
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed, wait
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import faltung.torch
import torch
from faltung.torch._compiler import operator as chains
from faltung.torch._compiler.training import operator as tasks

from comparison.models import expect_alike, kernel_seconds, peak_bytes, profile_of
from comparison.settings import Setting
from comparison.timing import Timer, kernel_timers, medians, wall_timer
from comparison.workload import Workload

SUITE = [
    *("sd_vae", "wan_vae", "hifigan"),
    *(f"{name}:{n}" for name in ("resnet50", "efficientnet_b0", "convnext_tiny") for n in (1, 64)),
]
TRAINING_SUITE = ["resnet50", "efficientnet_b0", "convnext_tiny", "dynunet"]
_BACKENDS = ("inductor", "faltung")


@dataclass(frozen=True)
class Job:
    name: str
    """With a batch after a colon, both sides are replayed from a CUDA graph."""
    setting: Setting
    stage: str


@dataclass(frozen=True)
class Row:
    name: str
    setting: str
    seconds: Sequence[float]
    """Eager PyTorch's, Inductor's and ours, on the GPU. The wall times and the peaks are alike."""
    wall_seconds: Sequence[float]
    peak_bytes: Sequence[float]
    compile_seconds: Sequence[float]
    """The first two calls under Inductor, and ours with an empty store."""
    graph_seconds: Sequence[float]
    """For training, the wall times of Inductor's step and of ours as CUDA graphs."""


class _Side:
    def __init__(self, job: Job, backend: str) -> None:
        name, _, batch = job.name.partition(":")
        job.setting.apply()
        self.work = Workload(name, job.setting, job.stage, int(batch) if batch else None)
        self.steps = {"eager": self.work.step(), backend: self.work.step(backend)}
        self.is_graph = bool(batch)
        self.timers: dict[str, Timer] = {}

    def time(self, way: str, quantity: str) -> float:
        step = self.steps[way]
        if quantity == "peak":
            return peak_bytes(step)
        if not self.is_graph and quantity != "graph":
            return wall_timer(step, "cuda")() if quantity == "wall" else kernel_seconds(step)
        if way not in self.timers:
            self.timers[way] = kernel_timers([[step]], "cuda")[0]
        return self.timers[way]()


_sides: list[_Side] = []


def _prepare(job: Job, backend: str, store: str) -> float:
    """Gives the time of the first two calls. No tuning is kept while others use the GPU."""
    _sides.append(side := _Side(job, backend))
    faltung.torch.configure(store="none")
    start = time.perf_counter()
    # After a graph break in a loop, Dynamo compiles other frames in the second call.
    for _ in range(2):
        wall_timer(side.steps[backend], "cuda")()
    seconds = time.perf_counter() - start
    if backend == "faltung":
        problems = [*chains.problems_so_far(), *tasks.problems_so_far()]
        engine = faltung.torch.configure(store=store, select="tune")
        engine._native.compile(problems, "cuda:0")
    torch.cuda.empty_cache()
    return seconds


def _tune(job: Job) -> None:
    steps = _sides[0].steps
    torch.backends.cudnn.benchmark = False
    expect_alike(job.name, job.setting, steps["eager"], steps["faltung"])
    torch.cuda.empty_cache()


def _time(way: str, quantity: str) -> float:
    return _sides[0].time(way, quantity)


def _write_profile(way: str, file: Path) -> None:
    kernels = profile_of(_sides[0].steps[way]).key_averages()
    table = kernels.table(sort_by="device_time_total", row_limit=40, max_name_column_width=100)
    summary = faltung.torch.summary() if way == "faltung" else ""
    file.write_text(f"{table}\n{summary}\n", encoding="utf-8")


def _measure(job: Job, pair: Sequence[ProcessPoolExecutor], compiling: Sequence[float]) -> Row:
    def in_turns(quantity: str, seconds: float, most_turns: int, first: int = 0) -> list[float]:
        def timer(process: ProcessPoolExecutor, way: str) -> float:
            return process.submit(_time, way, quantity).result()

        ways = list(zip((pair[0], *pair), ("eager", *_BACKENDS), strict=True))[first:]
        return medians([partial(timer, *way) for way in ways], seconds, most_turns)

    peaks = in_turns("peak", 0, 3)
    walls = in_turns("wall", 2, 101)
    seconds = walls if ":" in job.name else in_turns("kernels", 0, 3)
    graphs = in_turns("graph", 1, 31, first=1) if job.stage == "training" else []
    return Row(job.name, str(job.setting), seconds, walls, peaks, compiling, graphs)


def measure(jobs: Sequence[Job], store: str, profiles: Path | None) -> Iterator[Row]:
    """The jobs must fit the GPU's memory together."""
    with ExitStack() as stack:
        if store == "none":
            store = stack.enter_context(tempfile.TemporaryDirectory())
        spawn = multiprocessing.get_context("spawn")
        pairs = {
            job: [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in _BACKENDS]
            for job in jobs
        }
        prepared = {
            job: [
                one.submit(_prepare, job, way, store)
                for one, way in zip(pair, _BACKENDS, strict=True)
            ]
            for job, pair in pairs.items()
        }
        ours, tuned = {futures[1]: job for job, futures in prepared.items()}, {}
        for future in as_completed(ours):
            tuned[ours[future]] = pairs[ours[future]][1].submit(_tune, ours[future])
            wait([tuned[ours[future]]])
        wait(future for futures in prepared.values() for future in futures)
        errors = []
        for job, pair in pairs.items():
            try:
                compiling = [future.result() for future in prepared[job]]
                tuned[job].result()
                yield _measure(job, pair, compiling)
                for process, way in zip(pair, _BACKENDS, strict=True) if profiles else ():
                    name = f"{job.name} {job.setting} {way}.txt".replace(":", " ").replace(" ", "-")
                    process.submit(_write_profile, way, Path(profiles or "", name)).result()
            except Exception as error:
                # The others have taken minutes to compile.
                errors.append(error)
                print(f"{job.name} in {job.setting} failed: {error}", file=sys.stderr, flush=True)
            for process in pair:
                process.shutdown(wait=False)
        if errors:
            raise errors[0]
