"""What the engine computes in training. A run of tasks stands in the graph as text, as a recipe.

A recipe's *values* are numbered: its inputs, and then the results of each task.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from faltung.torch._compiler.steps import Function, as_tuples
from faltung.torch._geometry import Geometry, Operand

PASSES = ("forward", "backward_data", "backward_filter")
# Of the engine's NormTable.
TABLE_ROWS = ("mean", "scale", "shift", "input_shift", "inverse_deviation", "unbiased_variance")

Layout = tuple[Operand, torch.dtype]


class Task(NamedTuple):
    kind: str
    """A convolution's pass, one of the results of the engine's NormPass, "statistics", a norm's
    "table" or gradient "terms", a "layer norm" or its "layer norm gradient", or a "cast"."""
    operands: tuple[str, ...] = ()
    """By the engine's names, with a gradient under its tensor's. The first has the main type."""
    results: tuple[str, ...] = ("y",)
    """A main one comes first."""
    activation: Function = Function()
    groups: int = 0
    """Of the sums, in each sample. With 0, each channel has them for the whole batch."""
    order: tuple[int, ...] = ()
    """Of the main result's axes in memory, unless it has its channels last."""
    number: float = 0.0
    """A norm's epsilon, or the factor of a cast."""
    adds_samples: bool = True
    dtype: str = ""
    """Of a cast's result."""
    prologue: Function = Function()
    geometry: Geometry = Geometry((), (), (), False, (), 1)
    name: str = ""
    """Of its module. This and `fused` are for the summary."""
    fused: str = ""

    def layouts(self, shape: Sequence[Any], dtype: torch.dtype) -> list[Layout]:
        """Of the results, from the shape of the main one or of the image. It may be symbolic."""
        main = Operand.packed(0, shape, len(shape) > 2)
        if self.order:
            strides = Operand.packed(0, [shape[axis] for axis in self.order]).strides
            main = main._replace(
                strides=tuple(strides[self.order.index(axis)] for axis in range(len(shape)))
            )
        known = {
            **dict.fromkeys("xwy", (main, getattr(torch, self.dtype) if self.dtype else dtype)),
            "bias": (Operand.packed(0, shape[:1]), dtype),
        }
        return [
            known.get(name) or (Operand.packed(0, self._floats(name, shape)), torch.float32)
            for name in self.results
        ]

    def _floats(self, name: str, shape: Sequence[Any]) -> Sequence[Any]:
        row = shape[:2] if self.groups else shape[1:2]
        if name == "table":
            return len(TABLE_ROWS), *row
        if name.endswith("_gradient"):
            return shape[1:2] if self.adds_samples else [shape[0] * shape[1]]
        return (shape[0], self.groups) if self.groups and self.kind != "terms" else row


class Step(NamedTuple):
    task: Task
    inputs: tuple[tuple[int, int | None], ...]
    """For each operand its value, and its row if that is a table."""
    shape: tuple[int, ...]
    """A negative number stands for one of the call's symbolic sizes, counted from the end."""

    def sizes(self, symbols: Sequence[Any]) -> list[Any]:
        return [size if size >= 0 else symbols[size] for size in self.shape]


class Recipe(NamedTuple):
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    """The values that the graph uses, in rising order."""
    all_problems: tuple[str, ...] = ()
    """A graph's first recipe has those of both its passes, to compile them side by side."""

    def layouts(self, inputs: Sequence[Layout], symbols: Sequence[Any]) -> list[Layout]:
        """Of all values."""
        values = list(inputs)
        for step in self.steps:
            values += step.task.layouts(step.sizes(symbols), values[step.inputs[0][0]][1])
        return values


def text_of(fields: Task | Recipe) -> str:
    return json.dumps(fields, separators=(",", ":"))


def _typed(fields: Sequence[Any]) -> Task:
    task = Task(*fields)
    return task._replace(
        activation=Function(*task.activation),
        prologue=Function(*task.prologue),
        geometry=Geometry(*task.geometry),
    )


@functools.lru_cache(4096)
def parse_task(text: str) -> Task:
    return _typed(as_tuples(json.loads(text)))


@functools.lru_cache(256)
def parse_recipe(text: str) -> Recipe:
    steps, *rest = as_tuples(json.loads(text))
    return Recipe(tuple(Step(_typed(task), *others) for task, *others in steps), *rest)
