"""A filter that is packed or transformed once, for inference."""

import copy
from typing import Any

from faltung import _native
from faltung._call import Keywords
from faltung._frameworks import framework_of


class PreparedFilter:
    """A copy of a filter, to pass in its place to `forward` and `transposed`.

    The first call on each shape packs or transforms it for the algorithm that runs. It keeps the
    results for the 8 most recently used shapes, under the last `engine` and `algorithm`.
    """

    def __init__(self, w: Any) -> None:
        self._array = framework_of("w", w).copy(w)
        self._plans: tuple[object, _native.FilterPlans] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_array": self._array, "_plans": None}

    def _plans_for(self, keywords: Keywords) -> _native.FilterPlans:
        choice = (keywords.get("engine"), keywords.get("algorithm"))
        plans = self._plans
        if plans is None or plans[0] != choice:
            plans = self._plans = ((choice[0], copy.copy(choice[1])), _native.FilterPlans())
        return plans[1]


def array_of(w: Any) -> Any:
    return w._array if isinstance(w, PreparedFilter) else w
