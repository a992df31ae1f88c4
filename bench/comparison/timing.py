"""Times rivals in turns, so that a slow moment costs them alike."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

Work = Callable[[], object]
Timer = Callable[[], float]


def wall_timer(work: Work, device: str) -> Timer:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None

    def timer() -> float:
        wait()
        start = time.perf_counter()
        work()
        wait()
        return time.perf_counter() - start

    return timer


def kernel_timer(runs: Sequence[Work], device: str) -> Timer:
    """The time of one of the runs. On a GPU they are replayed from a graph, without the host."""

    def run_all() -> list[object]:
        # Holding the results makes the outputs rotate as the inputs do.
        return [run() for run in runs]

    once = wall_timer(run_all, device)
    once()
    if device == "cpu":
        return lambda: once() / len(runs)
    rounds = max(1, min(int(2e-3 / once()), 16))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(rounds):
            run_all()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def timer() -> float:
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / rounds / len(runs)

    return timer


def medians(timers: Sequence[Timer], seconds: float, most_turns: int = 21) -> list[float]:
    """At least 3 turns, for about that long, after one that does not count."""
    turns = [[timer() for timer in timers]]
    deadline = time.perf_counter() + seconds
    while len(turns) <= 3 or (len(turns) <= most_turns and time.perf_counter() < deadline):
        turns.append([timer() for timer in timers])
    return [statistics.median(samples) for samples in zip(*turns[1:], strict=True)]
