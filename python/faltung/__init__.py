"""Convolutions on any DLPack array, by the fastest correct method on the machine at hand."""

from faltung import _native
from faltung._engine import Candidate, Engine, Statistics, Support, default_engine
from faltung._passes import backward, backward_data, backward_filter, forward, transposed
from faltung._prepared import PreparedFilter
from faltung._store import Store, StoredRecord, Transfer

__version__: str = _native.version

__all__ = [
    "Candidate",
    "Engine",
    "PreparedFilter",
    "Statistics",
    "Store",
    "StoredRecord",
    "Support",
    "Transfer",
    "backward",
    "backward_data",
    "backward_filter",
    "default_engine",
    "forward",
    "transposed",
]
