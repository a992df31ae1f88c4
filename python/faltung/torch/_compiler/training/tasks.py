"""What one call of faltung::task computes. It stands in the graph as text."""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from faltung.torch._compiler.steps import Function, as_tuples
from faltung.torch._geometry import Geometry, Operand

PASSES = ("forward", "backward_data", "backward_filter")


class Task(NamedTuple):
    kind: str
    """A convolution's pass, one of the results of the engine's NormPass, "statistics", or a
    "layer norm" or "layer norm gradient"."""
    operands: tuple[str, ...] = ()
    """By the engine's names, with a gradient under its tensor's. The first has the main type."""
    results: tuple[str, ...] = ("y",)
    """The main one comes first. All but it and a bias are floats that sum it up."""
    activation: Function = Function()
    groups: int = 0
    """Of the floats, in each sample. With 0, each channel has them for the whole batch."""
    order: tuple[int, ...] = ()
    """Of the main result's axes in memory, unless it has its channels last."""
    epsilon: float = 0.0
    prologue: Function = Function()
    geometry: Geometry = Geometry((), (), (), False, (), 1)
    name: str = ""
    """Of its module. This and `fused` are for the summary."""
    fused: str = ""
    all_problems: tuple[str, ...] = ()
    """A graph's first task has those of both its passes, to compile them side by side."""

    def text(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    def layouts(
        self, shape: Sequence[Any], dtype: torch.dtype
    ) -> list[tuple[Operand, torch.dtype]]:
        """Of the results, from the shape of the main one. It may be symbolic."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(self.order or (0, *range(2, len(shape)), 1)):
            strides[axis], step = step, step * shape[axis]
        sums = Operand.packed(0, (shape[0], self.groups) if self.groups else shape[1:2])
        known = {
            **dict.fromkeys("xwy", (Operand(0, tuple(shape), tuple(strides)), dtype)),
            "bias": (Operand.packed(0, shape[:1]), dtype),
        }
        return [known.get(name, (sums, torch.float32)) for name in self.results]


@functools.lru_cache(4096)
def parse(text: str) -> Task:
    task = Task(*as_tuples(json.loads(text)))
    return task._replace(
        activation=Function(*task.activation),
        prologue=Function(*task.prologue),
        geometry=Geometry(*task.geometry),
    )
