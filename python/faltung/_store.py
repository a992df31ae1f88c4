"""Upkeep of the rankings and compiled kernels on disk."""

import os
from dataclasses import dataclass
from typing import Literal, NamedTuple

from faltung import _native, _values

Location = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class StoredRecord:
    kind: Literal["ranking", "kernel", "unreadable"]
    path: str
    bytes: int
    made_for: str
    """A ranking's device and library versions, or a kernel's compiler."""
    subject: str
    """A ranking's problem, a kernel's name, or why the record cannot be read."""
    pick: str


class Transfer(NamedTuple):
    records: int
    skipped: int
    """Damaged, missing, or of a newer format."""


def _encoded(path: Location) -> bytes:
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise ValueError(f"the path is {path!r}, expected one without a null character")
    return encoded


def store_settings(location: Location | None, max_bytes: int | None) -> _native.StoreSettings:
    return _native.make_store_settings(
        None if location is None else _encoded(location),
        isinstance(location, os.PathLike),
        None if max_bytes is None else _values.count("max_bytes", max_bytes),
    )


class Store:
    """A store's records. Safe to use while engines in any process use the same store.

    `location` is a path object for one folder, or a string in the syntax of FALTUNG_STORE.
    """

    def __init__(self, location: Location | None = None, *, max_bytes: int | None = None) -> None:
        self._native = _native.Store(store_settings(location, max_bytes))

    def records(self) -> list[StoredRecord]:
        return [StoredRecord(**fields) for fields in self._native.records()]

    def export_to(self, file: Location) -> Transfer:
        """Writes one file, which `import_from` reads and a store accepts as read-only."""
        return Transfer(*self._native.export_to(_encoded(file)))

    def import_from(self, file: Location) -> Transfer:
        return Transfer(*self._native.import_from(_encoded(file)))

    def prune(self, max_days: float | None = None) -> int:
        """Removes damaged records, those unused for `max_days`, and any over `max_bytes`."""
        return self._native.prune(None if max_days is None else _values.real("max_days", max_days))

    def clear(self) -> int:
        return self._native.clear()
