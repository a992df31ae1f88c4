"""The engine's settings, and what it can tell about its choices."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar

from faltung import _native, _values
from faltung._store import Location, store_settings

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_PASSES = ("forward", "backward_data", "backward_filter", "backward_bias")
_Value = TypeVar("_Value")


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One config of one algorithm, and how it did on a problem."""

    name: str
    """Pins this candidate when given as `algorithm`."""
    algorithm: str
    seconds: float | None
    """None when it is out of the race, for `reason`."""
    workspace_bytes: int
    reason: str
    deterministic: bool
    half_accumulation: bool
    estimated: bool
    """`seconds` comes from a cost model or from another shape."""


@dataclass(frozen=True)
class Support:
    supported: bool
    reason: str

    def __bool__(self) -> bool:
        return self.supported


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """Totals over an engine's life and all its devices, as in the C++ interface."""

    cache_hits: int
    selections: int
    store_hits: int
    near_reuses: int
    tunings: int
    candidates_timed: int
    compilations: int
    fallbacks: int
    barred: int
    unchecked: int
    selecting_seconds: float
    computing_seconds: float
    workspace_bytes: int
    peak_workspace_bytes: int
    pending: int


class Selection(TypedDict, total=False):
    select: Literal["heuristic", "tune", "exhaustive", "deferred"] | None
    retune: Literal["never", "when_far", "always"] | None
    tuning_seconds: float | None
    algorithm: str | Mapping[str, str] | None
    strict: bool | None
    workspace_per_call: int | None


def _pins(algorithm: object) -> list[str]:
    if algorithm is None:
        return [""] * len(_PASSES)
    if not isinstance(algorithm, Mapping):
        # The bias gradient is no convolution, so no convolution's algorithm would take it.
        return [_values.text("algorithm", algorithm)] * 3 + [""]
    if unknown := [name for name in algorithm if name not in _PASSES]:
        raise ValueError(f"algorithm has the key {unknown[0]!r}, expected {', '.join(_PASSES)}")
    return [_values.text("algorithm", algorithm.get(name, "")) for name in _PASSES]


def _selection(given: Mapping[str, Any]) -> _native.Selection:
    _values.expect_keywords(given, Selection.__optional_keys__)

    def read(name: str, check: Callable[[str, Any], _Value]) -> _Value | None:
        return None if given.get(name) is None else check(name, given[name])

    return _native.make_selection(
        read("select", _values.text),
        read("retune", _values.text),
        read("tuning_seconds", _values.real),
        _pins(given.get("algorithm")),
        read("strict", _values.flag),
        read("workspace_per_call", _values.count),
    )


def _show_progress(done: int, total: int) -> None:
    if total > 0 and sys.stderr is not None and sys.stderr.isatty():
        bar = f"{'#' * (30 * done // total):30}"
        end = "\n" if done == total else ""
        print(f"\rFaltung is tuning [{bar}] {done}/{total}", end=end, file=sys.stderr, flush=True)


class Engine:
    """Chooses algorithms, remembers them and owns the workspace. Safe to share between threads.

    What is left out comes from the FALTUNG_* variables, and failing that from its default.
    `log` gets a line for each decision, and must not use the engine.
    """

    def __init__(
        self,
        *,
        workspace_limit: int | str | None = None,
        store: Location | None = None,
        store_max_bytes: int | None = None,
        warmup_calls: int = 0,
        max_plans: int = 1024,
        time_runs: bool = False,
        log: Callable[[str], object] | None = None,
        **selection: Unpack[Selection],
    ) -> None:
        if log is not None and not callable(log):
            raise TypeError(f"log is {log!r}, expected a function of one string")
        if workspace_limit is not None and not isinstance(workspace_limit, str):
            workspace_limit = str(_values.count("workspace_limit", workspace_limit))
        self._known_calls: dict[object, tuple[_native.KnownCall, Callable[[], Any]]] = {}
        self._native = _native.make_engine(
            _selection(selection),
            workspace_limit,
            store_settings(store, store_max_bytes),
            _values.count("warmup_calls", warmup_calls),
            _values.count("max_plans", max_plans),
            _values.flag("time_runs", time_runs),
            None if log is None else lambda line: log(line.decode(errors="replace")),
            self._make_allocator(),
        )

    def _make_allocator(self) -> _native.Allocator | None:
        return None

    def with_selection(self, **selection: Unpack[Selection]) -> Self:
        """The same engine, with its rankings, workspace and statistics, under another selection."""
        engine = copy.copy(self)
        engine._known_calls = {}
        engine._native = self._native.with_selection(_selection(selection))
        return engine

    def find(self, problem: str, device: str = "cpu") -> list[Candidate]:
        """All candidates for a problem in text form: the pick, others by time, then the rest."""
        found = self._native.find(_values.text("problem", problem), str(device))
        return [Candidate(**fields) for fields in found]

    def supports(self, problem: str, algorithm: str, device: str = "cpu") -> Support:
        """Whether the algorithm takes the problem, and why not. It runs and compiles nothing."""
        problem = _values.text("problem", problem)
        algorithm = _values.text("algorithm", algorithm)
        return Support(*self._native.supports(problem, str(device), algorithm))

    def wait(self) -> None:
        """Tunes the problems that calls have met and that are pending. A terminal shows a bar."""
        self._native.wait(_show_progress)

    def statistics(self) -> Statistics:
        return Statistics(**self._native.statistics())

    def devices(self) -> dict[str, str]:
        """The model of each device, by its name: "cpu", then "cuda:0" and so on."""
        return dict(self._native.devices())

    def reset(self) -> None:
        """Forgets the choices in memory and frees the workspace. The store stays as it is."""
        self._native.reset()


# setdefault needs no lock, which a fork or a signal handler could find held.
_engines: dict[str, Engine] = {}


def default_engine() -> Engine:
    """The engine of calls that name none. It reads the environment on first use."""
    return _engines.get("default") or _engines.setdefault("default", Engine())
