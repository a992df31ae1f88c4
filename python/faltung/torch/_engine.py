"""The one engine behind faltung.torch, which takes its memory from PyTorch."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import faltung
from faltung import _native

PYTORCH = _native.PyTorch()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Statistics(faltung.Statistics):
    delegated: int
    """Eager calls that went to PyTorch's own function."""


class Engine(faltung.Engine):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._settings = settings
        # In a list, so that the engines from with_selection share it.
        self._delegated = [0]

    def _make_allocator(self) -> _native.Allocator:
        return PYTORCH.allocator()

    def statistics(self) -> Statistics:
        return Statistics(**dataclasses.asdict(super().statistics()), delegated=self._delegated[0])


# setdefault needs no lock, which a fork could find held.
_engines: dict[str, Engine] = {}


def configure(**settings: Any) -> Engine:
    """Gives faltung.torch a new engine, with the settings that faltung.Engine takes."""
    made = _engines["current"] = Engine(**settings)
    return made


def engine() -> Engine:
    """The engine in use, for its statistics, `find` and `reset`."""
    return _engines.get("current") or _engines.setdefault("current", Engine())


def count_delegation() -> None:
    engine()._delegated[0] += 1


class _Rehearsal(NamedTuple):
    engine: _native.Engine
    problems: dict[tuple[str, str], None]


# Not thread-local: autograd runs a GPU's backward pass on a thread of its own.
_rehearsal: _Rehearsal | None = None


@contextlib.contextmanager
def rehearse() -> Iterator[dict[tuple[str, str], None]]:
    """Within it nothing is tuned, and each pass adds its device and problem as a key, in order."""
    global _rehearsal
    _rehearsal = _Rehearsal(engine().with_selection(select="heuristic")._native, {})
    try:
        yield _rehearsal.problems
    finally:
        _rehearsal = None


def compile_ahead(problems: list[str], device: str) -> None:
    rehearsal = _rehearsal
    (engine()._native if rehearsal is None else rehearsal.engine).compile(problems, device)


def engine_for(device_and_problem: tuple[str, str]) -> _native.Engine:
    if (rehearsal := _rehearsal) is None:
        return engine()._native
    rehearsal.problems[device_and_problem] = None
    return rehearsal.engine
