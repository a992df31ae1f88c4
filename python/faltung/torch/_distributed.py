"""Splits a model's tuning across the ranks of torch.distributed."""

import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as distributed

from faltung import Store
from faltung.torch._describe import Task
from faltung.torch._dispatch import configure, rehearse
from faltung.torch._engine import Engine, engine

_Value = TypeVar("_Value")


def _on_all_ranks(work: Callable[[], _Value], group: Any) -> list[_Value]:
    """Every rank's result. A failure on one is raised on all, so that none is left waiting."""
    result, failure = None, None
    try:
        result = work()
    except Exception as error:
        failure = error
    outcomes: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(outcomes, (result, failure and repr(failure)), group)
    if failure is not None:
        raise failure
    for rank, (_, message) in enumerate(outcomes):
        if message is not None:
            raise RuntimeError(f"tuning failed on rank {rank}: {message}")
    return [result for result, _ in outcomes]


def _pick_for(runner: Engine, task: Task, device: str) -> str | None:
    """None unless it comes from the problem's own times."""
    # `find` times on the default stream, and PyTorch's kernel runs on the current one.
    with torch.cuda.stream(None if device == "cpu" else torch.cuda.default_stream(device)):
        racing = (
            runner._against_pytorch(device, task.is_transposed)
            if task.races_pytorch
            else runner._native
        )
        with torch.autocast(torch.device(device).type, enabled=False):
            pick = racing.find(task.problem, device)[0]
    return None if pick["estimated"] else str(pick["name"])


def _stored_picks(devices: dict[Task, str]) -> dict[Task, str | None]:
    untimed = engine().with_selection(select="heuristic")
    return {task: _pick_for(untimed, task, device) for task, device in devices.items()}


def _share_of(rank: int, picks_by_rank: list[dict[Task, str | None]]) -> list[Task]:
    """Each task without an agreed pick goes to the least loaded of the ranks that meet it."""
    shares: list[list[Task]] = [[] for _ in picks_by_rank]
    for task in sorted(set().union(*picks_by_rank)):
        owners = [owner for owner, picks in enumerate(picks_by_rank) if task in picks]
        names = {picks_by_rank[owner][task] for owner in owners}
        if len(names) > 1 or None in names:
            min((shares[owner] for owner in owners), key=len).append(task)
    return shares[rank]


def _tune(tasks: list[Task], devices: dict[Task, str], scratch: Path) -> bytes:
    # On an empty store, so that its export has these records and no others.
    tuner = Engine(**{**engine()._settings, "store": scratch / "store"})
    for device in {devices[task] for task in tasks}:
        problems = [task.problem for task in tasks if devices[task] == device]
        tuner.with_selection(retune="always")._native.compile(problems, device)
    for task in tasks:
        _pick_for(tuner, task, devices[task])
    Store(scratch / "store").export_to(scratch / "share")
    return (scratch / "share").read_bytes()


@functools.cache
def _folder_for_this_process() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="faltung-")


def _adopt(exports: list[bytes], scratch: Path) -> None:
    def import_all() -> None:
        settings = engine()._settings
        store = Store(settings.get("store"), max_bytes=settings.get("store_max_bytes"))
        for export in exports:
            (scratch / "share").write_bytes(export)
            store.import_from(scratch / "share")

    try:
        import_all()
    except (RuntimeError, ValueError):
        # The store cannot be written, so it becomes a layer under one that can.
        settings = engine()._settings
        location = os.fspath(settings.get("store") or os.environ.get("FALTUNG_STORE", ""))
        layers = [layer for layer in location.split(":") if layer not in ("", "none")]
        configure(**{**settings, "store": ":".join([_folder_for_this_process().name, *layers])})
        import_all()


def tune_across_ranks(step: Callable[[], _Value], group: Any = None) -> _Value:
    """A collective call that runs `step` once, untuned, and then tunes the layers that it met.

    Each layer is tuned by one rank, and ranks on like devices get the same pick. `step` is a real
    step, such as the first forward and backward pass, and its result is returned.
    """
    with rehearse() as tasks:
        result = step()
    models = engine().devices()
    # Ranks know a device by its model, since its name differs between them.
    devices = {task._replace(device=models[task.device]): task.device for task in tasks}
    picks = _on_all_ranks(lambda: _stored_picks(devices), group)
    share = _share_of(distributed.get_rank(group), picks)
    with tempfile.TemporaryDirectory(prefix="faltung-") as folder:
        exports = _on_all_ranks(lambda: _tune(share, devices, Path(folder)), group)
        _on_all_ranks(lambda: _adopt(exports, Path(folder)), group)
    engine().reset()
    return result
