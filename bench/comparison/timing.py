"""Times rivals in turns, so that a slow moment costs them alike."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import faltung.torch
import torch

Work = Callable[[], object]
Timer = Callable[[], float]

# About 2 ms.
_PAUSE_CYCLES = 4_000_000


_Result = TypeVar("_Result")


def enabled(work: Callable[[], _Result]) -> Callable[[], _Result]:
    """Outside it the dispatcher is as it would be without Faltung."""

    def run() -> _Result:
        with faltung.torch.enable():
            return work()

    return run


def wall_timer(work: Work, device: str) -> Timer:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None

    def timer() -> float:
        wait()
        start = time.perf_counter()
        work()
        wait()
        return time.perf_counter() - start

    return timer


def _graph_timer(work: Work, rounds: int) -> Timer:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(rounds):
            work()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def timer() -> float:
        # The host launches the graph meanwhile, and the GPU does not run into its power limit.
        torch.cuda._sleep(_PAUSE_CYCLES)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / rounds

    return timer


def kernel_timers(rivals: Sequence[Sequence[Work]], device: str) -> list[Timer]:
    """For each rival, the time of all its runs. A GPU replays them from a graph, without the host.

    The graphs have equally many rounds, so that the cost of starting one weighs alike on all.
    """

    def run_all(runs: Sequence[Work]) -> list[object]:
        # Holding the results makes the outputs rotate as the inputs do.
        return [run() for run in runs]

    works = [partial(run_all, runs) for runs in rivals]
    timers = [wall_timer(work, device) for work in works]
    for timer in timers:
        timer()
    if device == "cpu":
        return timers
    rounds = max(1, min(int(2e-3 / min(timer() for timer in timers * 2)), 16))
    return [_graph_timer(work, rounds) for work in works]


def medians(timers: Sequence[Timer], seconds: float, most_turns: int = 21) -> list[float]:
    """At least 3 turns, for about that long, after one that does not count."""
    turns = [[timer() for timer in timers]]
    deadline = time.perf_counter() + seconds
    while len(turns) <= 3 or (len(turns) <= most_turns and time.perf_counter() < deadline):
        turns.append([timer() for timer in timers])
    return [statistics.median(samples) for samples in zip(*turns[1:], strict=True)]
