"""The one engine behind faltung.torch, which takes its memory from PyTorch."""

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

import faltung

_ALIGNMENT = 256


class _Allocator:
    def __init__(self) -> None:
        self._releasers: dict[int, Callable[[], object]] = {}

    def allocate(self, size: int, gpu: int | None, stream: int, /) -> int:
        try:
            if gpu is None:
                storage = torch.UntypedStorage(size + _ALIGNMENT, device="cpu")
                address: int = storage.data_ptr() + -storage.data_ptr() % _ALIGNMENT
                self._releasers[address] = lambda: storage
            else:
                address = torch.cuda.caching_allocator_alloc(size, gpu, stream)
                self._releasers[address] = functools.partial(
                    torch.cuda.caching_allocator_delete, address
                )
        except RuntimeError:
            # Out of memory, on either device. The engine runs a leaner algorithm.
            return 0
        return address

    def release(self, address: int, /) -> None:
        self._releasers.pop(address)()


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

    def _make_allocator(self) -> _Allocator:
        return _Allocator()

    def statistics(self) -> Statistics:
        return Statistics(**dataclasses.asdict(super().statistics()), delegated=self._delegated[0])


_current: Engine | None = None
_lock = threading.RLock()


def configure(**settings: Any) -> Engine:
    """Gives faltung.torch a new engine, with the settings that faltung.Engine takes."""
    global _current
    with _lock:
        _current = Engine(**settings)
        return _current


def engine() -> Engine:
    """The engine in use, for its statistics, `find` and `reset`."""
    if _current is not None:
        return _current
    with _lock:
        return _current or configure()


def count_delegation() -> None:
    with _lock:
        engine()._delegated[0] += 1
