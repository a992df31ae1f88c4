"""What a chain computes. It stands in the graph as text, so that Inductor's cache can hold it.

A chain's *values* are numbered: its inputs, and then each step's result. Its *weights* are the
tensors that filters and biases are made from: first its *arguments*, which come straight from the
graph's caller, and then those that the graph computes.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from faltung.torch._geometry import Geometry

# Narrower tensors would leave a vector's lanes empty.
LEAST_CHANNELS_LAST = 8


class Function(NamedTuple):
    """An activation, by the engine's name for it."""

    name: str = "none"
    slope: float = 0.0

    def fields(self, prefix: str = "") -> str:
        return f"{prefix}activation={self.name} {prefix}slope={self.slope!r}"


class Affine(NamedTuple):
    """What follows a convolution and can be folded into its filter and bias."""

    kind: str
    """One of "mul", "div", "add", "sub" and "norm"."""
    terms: tuple[int | float | None, ...]
    """One, or a norm's mean, variance, weight, bias and eps. An integer is a weight's number."""


class Step(NamedTuple):
    kind: str
    """A "convolution", a "mean" of each channel's image, or a "gate", which scales each channel."""
    name: str
    """Of its module, for the summary."""
    inputs: tuple[int, ...]
    """The image, and then the residual or the gate."""
    has_channels_last: bool = True
    geometry: Geometry = Geometry((), (), (), False, (), 1)
    """Its padding is that before the image."""
    padding_after: tuple[int, ...] = ()
    filter: int = 0
    bias: int | None = None
    affines: tuple[Affine, ...] = ()
    beta: float = 0.0
    """Of the residual."""
    prologue: Function = Function()
    activation: Function = Function()

    def weights_of_filter(self) -> set[int]:
        scaling = [one.terms for one in self.affines if one.kind in ("mul", "div")]
        scaling += [one.terms[1:3] for one in self.affines if one.kind == "norm"]
        return {self.filter, *(term for terms in scaling for term in terms if type(term) is int)}

    def weights(self) -> set[int]:
        if self.kind != "convolution":
            return set()
        terms = [self.filter, self.bias, *(term for one in self.affines for term in one.terms)]
        return {term for term in terms if type(term) is int}

    def output_shape(self, x: Sequence[Any], weights: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
        """From the shapes of the image and the weights, which may be symbolic."""
        if self.kind != "convolution":
            return tuple(x) if self.kind == "gate" else (*x[:2], *[1] * len(x[2:]))
        w = weights[self.filter]
        stride, before, dilation, transposed, extra, groups = self.geometry
        shape = [x[0], w[1] * groups if transposed else w[0]]
        for axis, size in enumerate(x[2:]):
            margin = (
                before[axis] + self.padding_after[axis] - (w[axis + 2] - 1) * dilation[axis] - 1
            )
            if transposed:
                shape.append((size - 1) * stride[axis] - margin + extra[axis])
            else:
                shape.append((size + margin) // stride[axis] + 1)
        return tuple(shape)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


class Recipe(NamedTuple):
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    """The values that the graph uses."""
    is_frozen: bool
    """The user has promised that the parameters stay as they are."""
    arguments: tuple[int, ...]
    """Their places among the graph's inputs."""
    argument_shapes: tuple[tuple[int, ...], ...]

    def text(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    def shapes(self, inputs: Sequence[Any], computed: Sequence[Any]) -> list[tuple[Any, ...]]:
        """Of all values, from the inputs and the computed weights."""
        weights = [*self.argument_shapes, *(one.shape for one in computed)]
        shapes = [tuple(one.shape) for one in inputs]
        for step in self.steps:
            shapes.append(step.output_shape(shapes[step.inputs[0]], weights))
        return shapes


@functools.lru_cache(1024)
def parse(text: str) -> Recipe:
    steps, *rest = _tuples(json.loads(text))
    typed = (
        step._replace(
            geometry=Geometry(*step.geometry),
            affines=tuple(Affine(*one) for one in step.affines),
            prologue=Function(*step.prologue),
            activation=Function(*step.activation),
        )
        for step in map(Step._make, steps)
    )
    return Recipe(tuple(typed), *rest)
