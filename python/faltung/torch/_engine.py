"""The one engine behind faltung.torch, which takes its memory from PyTorch."""

import contextlib
import dataclasses
import functools
from typing import Any

import torch

import faltung
from faltung import _native, _values
from faltung.torch import _pytorch
from faltung.torch._summary import Layers

EXCHANGE = _native.Exchange(_pytorch.Tensor)


def _name_of_host(device: str, is_transposed: bool) -> str:
    """With all that decides which kernel PyTorch runs."""
    traits = {
        "transposed": is_transposed,
        "benchmark": device != "cpu" and torch.backends.cudnn.benchmark,
        "without oneDNN": device == "cpu" and not torch.backends.mkldnn.enabled,
    }
    return ", ".join([f"PyTorch {torch.__version__}", *(key for key in traits if traits[key])])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Statistics(faltung.Statistics):
    delegated: int
    """Calls that the engine could not take, and that went to PyTorch's kernel."""


class Engine(faltung.Engine):
    def __init__(self, *, race_pytorch: bool = True, **settings: Any) -> None:
        super().__init__(**settings)
        self._races_pytorch = _values.flag("race_pytorch", race_pytorch)
        self._settings = {"race_pytorch": race_pytorch, **settings}
        self._layers = Layers()
        self._with_hosts: dict[tuple[_native.Engine, str], _native.Engine] = {}
        self._raced_devices: set[str] = set()

    def _make_allocator(self) -> _native.Allocator:
        return EXCHANGE.allocator()

    @functools.cached_property
    def _device_names(self) -> dict[str, str]:
        return self.devices()

    def _against_pytorch(self, device: str, is_transposed: bool) -> _native.Engine:
        """The same engine, with PyTorch's kernel in its races."""
        if not self._races_pytorch:
            return self._native
        # The engines from with_selection share the dictionary.
        key = self._native, _name_of_host(device, is_transposed)
        if key not in self._with_hosts:
            with_host = _native.with_host(self._native, EXCHANGE, key[1], is_transposed)
            self._with_hosts.setdefault(key, with_host)
        self._raced_devices.add(device)
        return self._with_hosts[key]

    def wait(self) -> None:
        with contextlib.ExitStack() as stack:
            # PyTorch's kernel is to race in the problem's own type, and on the default stream.
            stack.enter_context(torch.autocast("cpu", enabled=False))
            for gpu in self._raced_devices - {"cpu"}:
                torch.cuda.current_stream(gpu).synchronize()
                stack.enter_context(torch.cuda.stream(torch.cuda.default_stream(gpu)))
                stack.enter_context(torch.autocast("cuda", enabled=False))
            super().wait()

    def statistics(self) -> Statistics:
        totals = dataclasses.asdict(super().statistics())
        return Statistics(**totals, delegated=self._layers.delegated())


# setdefault needs no lock, which a fork could find held.
_engines: dict[str, Engine] = {}


def engine() -> Engine:
    """The engine in use, for its statistics, `find` and `reset`."""
    return _engines.get("current") or _engines.setdefault("current", Engine())


def replace_engine(new: Engine) -> None:
    _engines["current"] = new
