"""Repeats a call on a CPU whose arguments differ from an earlier one's only in their values.

Once a layer has emptied the caches, checking and sharing them takes hundreds of microseconds.
"""

import pickle
from collections.abc import Sequence
from typing import Any

from faltung import _native
from faltung._call import Keywords, has_block_arrays
from faltung._engine import Engine, default_engine
from faltung._frameworks import framework_of, locate

_MOST_CALLS = 512


class Lookup:
    """`inputs` are x, w, dy and the bias, or None. `settings` are all other arguments."""

    __slots__ = ("_addresses", "_calls", "_key", "known")

    def __init__(
        self, inputs: Sequence[Any], out: Any, settings: tuple[Any, ...], keywords: Keywords
    ) -> None:
        self._key = self.known = None
        engine = keywords.get("engine")
        if engine is None:
            engine = default_engine()
        if out is not None or not isinstance(engine, Engine) or has_block_arrays(keywords):
            return
        key: list[object] = []
        self._addresses = []
        for array in inputs:
            place = (0, None) if array is None else locate(array)
            if place is None:
                return
            self._addresses.append(place[0])
            key.append(place[1])
        try:
            # Unlike a tuple, it takes lists, and tells 1 from 1.0 and True.
            key.append(pickle.dumps((settings, {**keywords, "engine": None})))
        except (AttributeError, TypeError, pickle.PicklingError):
            return
        self._key, self._calls = tuple(key), engine._known_calls
        self.known = self._calls.get(self._key)

    def repeat(self) -> Any:
        """None if the framework's present mode gives no plain array."""
        assert self.known is not None
        call, make_result = self.known
        result = make_result()
        place = locate(result)
        if place is None:
            return None
        call.run((*self._addresses, place[0]))
        return result

    def keep(self, engine: _native.Engine, call: _native.Call, result: Any) -> None:
        if self._key is None or locate(result) is None:
            return
        if len(self._calls) >= _MOST_CALLS:
            self._calls.clear()
        make_result = framework_of("the result", result).maker(result)
        self._calls[self._key] = _native.KnownCall(engine, call), make_result
