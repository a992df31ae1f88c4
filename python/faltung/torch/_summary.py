"""What each layer has run on, and what that has gained."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from faltung import _native
from faltung.torch._geometry import TYPES, Geometry, joined

MODULE_CALL = nn.Module.__call__.__code__
# Further sizes of a layer share a row, so that a stream of them takes no more memory.
_MOST_SIZES = 8
_PASSES = ("forward", "backward_data", "backward_filter", "backward_bias", "backward", "block")


def _name_of_running_module() -> str:
    """Within the outermost one that has it as a part."""
    modules = []
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is MODULE_CALL:
            modules.append(frame.f_locals["self"])
        frame = frame.f_back
    for outer in reversed(modules):
        for name, module in outer.named_modules():
            if module is modules[0]:
                return str(name)
    return ""


@functools.lru_cache(1024)
def _text_of(w: torch.Size, geometry: Geometry, dtype: torch.dtype, device: torch.device) -> str:
    def field(name: str, values: tuple[int, ...], usual: int) -> list[str]:
        kinds = set(values)
        return [f"{name}={joined(values if len(kinds) > 1 else values[:1])}"] * (kinds != {usual})

    return " ".join(
        [
            f"w={joined(w)}",
            *field("stride", geometry.stride, 1),
            *field("pad", geometry.padding, 0),
            *field("dilation", geometry.dilation, 1),
            *field("groups", (geometry.groups,), 1),
            *["transposed"] * geometry.transposed,
            TYPES.get(dtype, str(dtype)),
            str(device),
        ]
    )


@dataclass(frozen=True, kw_only=True)
class Row:
    """One pass of the layers that have the same shapes."""

    name: str
    """Of the first module that ran it."""
    layer: str
    direction: str
    calls: int
    pick: str
    """One of Faltung's candidates, or "PyTorch"."""
    seconds: float | None
    """For one call of Faltung's best. None unless both sides were timed."""
    pytorch_seconds: float | None
    saved_seconds: float
    """Over all calls."""
    is_pending: bool
    """Its tuning is still to come."""
    note: str
    """Why PyTorch ran it, or why PyTorch's kernel is out of the race."""
    fused: str = ""
    """What a block of backend="faltung" does besides its convolution."""


@dataclass(frozen=True)
class Summary:
    rows: list[Row]
    steps: int
    """The calls of the layer that ran least often."""
    unfused: tuple[str, ...] = ()
    """Why backend="faltung" has left convolutions out of its blocks."""

    @property
    def saved_seconds_per_step(self) -> float:
        return sum(row.saved_seconds for row in self.rows) / max(self.steps, 1)

    def __str__(self) -> str:
        if not self.rows:
            return "Faltung has seen no convolution."
        lines = [f"{'':18}{'calls':>8}{'Faltung us':>12}{'PyTorch us':>12}  pick"]
        heading = None
        for row in self.rows:
            if heading != (row.name, row.layer):
                heading = row.name, row.layer
                lines.append(f"{row.name}: {row.layer}" if row.name else row.layer)
            times = (row.seconds, row.pytorch_seconds)
            columns = "".join(
                f"{'-':>12}" if one is None else f"{one * 1e6:12.1f}" for one in times
            )
            pick = f"{row.pick}, tuning is pending" if row.is_pending else row.pick
            lines.append(f"  {row.direction:16}{row.calls:8}{columns}  {pick}")
            lines += [f"    {row.note}"] * bool(row.note)
            lines += [f"    fused: {row.fused}"] * bool(row.fused)
        lines += self.unfused
        if pending := sum(row.is_pending for row in self.rows):
            lines.append(
                f"Pending: {pending} of {len(self.rows)}. faltung.torch.wait() tunes them."
            )
        return "\n".join([*lines, self._total()])

    def _total(self) -> str:
        before = sum((row.pytorch_seconds or 0) * row.calls for row in self.rows) / self.steps
        if before == 0:
            return "No layer was timed on both sides."
        saved = self.saved_seconds_per_step
        return (
            f"In each of {self.steps} step{'s' * (self.steps > 1)}, Faltung "
            f"{'saves' if saved >= 0 else 'costs'} {abs(saved) * 1e3:.3f} ms: convolutions take "
            f"{(before - saved) * 1e3:.3f} ms, and with PyTorch's kernels {before * 1e3:.3f} ms."
        )


class Layer:
    def __init__(self, name: str, has_other_sizes: bool) -> None:
        self.name = name
        self.has_other_sizes = has_other_sizes
        self.fused = ""
        # For a layer that runs without a plan.
        self.pick = ""
        self.tallies: dict[str, _native.Tally] = {}

    def tally(self, direction: str) -> _native.Tally:
        return self.tallies.setdefault(direction, _native.Tally())


def _row_of(layer: Layer, text: str, direction: str) -> Row:
    tally = layer.tallies[direction].totals()
    timed = tally.timed_calls
    pick = layer.pick or tally.pick
    is_ours = pick not in ("", "host")
    notes = [tally.refusal and f"PyTorch ran {tally.delegated}: {tally.refusal}"]
    notes += [tally.rivals_reason and f"PyTorch's kernel is out: {tally.rivals_reason}"] * is_ours
    return Row(
        name=layer.name,
        layer=text,
        direction=direction,
        calls=tally.calls,
        pick=pick if is_ours else "PyTorch",
        seconds=tally.own_seconds / timed if timed else None,
        pytorch_seconds=tally.host_seconds / timed if timed else None,
        saved_seconds=tally.saved_seconds * tally.calls / max(timed, 1),
        is_pending=tally.is_pending,
        note=". ".join(filter(None, notes)),
        fused=layer.fused,
    )


class Layers:
    """Those that one engine has met, in order."""

    def __init__(self) -> None:
        self._layers: dict[tuple[str, str, str], Layer] = {}
        self._sizes: Counter[tuple[str, str]] = Counter()
        self._unfused: dict[str, dict[str, None]] = {}

    def find(self, x: Tensor, w: Tensor, geometry: Geometry) -> Layer:
        text = _text_of(w.shape, geometry, x.dtype, x.device)
        return self._find(x.shape, text, "", _name_of_running_module)

    def find_block(
        self,
        x: Sequence[int],
        kind: tuple[torch.Size, Geometry, torch.dtype, torch.device],
        name: str,
        fused: str,
        is_in_sequence: bool,
    ) -> Layer:
        layer = self._find(x, _text_of(*kind), f"block {fused} {is_in_sequence}", lambda: name)
        layer.fused, layer.pick = fused, "sequence" * is_in_sequence
        return layer

    def _find(self, x: Sequence[int], text: str, kind: str, name: Callable[[], str]) -> Layer:
        key = joined(x), text, kind
        if key not in self._layers and self._sizes[text, kind] >= _MOST_SIZES:
            key = "others", text, kind
        if key not in self._layers:
            self._sizes[text, kind] += 1
            self._layers.setdefault(key, Layer(name(), key[0] == "others"))
        return self._layers[key]

    def note_unfused(self, reason: str, names: Sequence[str]) -> None:
        self._unfused.setdefault(reason, {}).update(dict.fromkeys(filter(None, names)))

    def delegated(self) -> int:
        layers = list(self._layers.values())
        return sum(
            tally.totals().delegated for one in layers for tally in list(one.tallies.values())
        )

    def summary(self) -> Summary:
        rows = []
        calls: Counter[str] = Counter()
        for (size, text, _), layer in list(self._layers.items()):
            ran = [
                _row_of(layer, f"x={size} {text}", name)
                for name in _PASSES
                if name in layer.tallies
            ]
            ran = [row for row in ran if row.calls]
            rows += ran
            calls[text] += ran[0].calls if ran else 0
        unfused = tuple(
            f"Not fused: {reason}" + f" ({', '.join(names)})" * bool(names)
            for reason, names in list(self._unfused.items())
        )
        return Summary(rows, min(filter(None, calls.values()), default=0), unfused)
