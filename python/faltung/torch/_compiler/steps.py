"""What a chain computes. It stands in the graph as text, so that Inductor's cache can hold it.

A chain's *values* are numbered: its inputs, and then each step's result. Its *weights* are the
other tensors that steps read: first its *arguments*, which come straight from the graph's caller,
and then those that the graph passes to it.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from faltung.torch._geometry import Geometry

# Narrower tensors would leave a vector's lanes empty.
LEAST_CHANNELS_LAST = 8
# Of the engine's fold.
MOST_TERMS = 8

_Shapes = Sequence[Sequence[Any]]


class Function(NamedTuple):
    """An activation, by the engine's name for it."""

    name: str = "none"
    slope: float = 0.0

    def fields(self, prefix: str = "") -> str:
        return f"{prefix}activation={self.name} {prefix}slope={self.slope!r}"


class PixelNorm(NamedTuple):
    """Over the channels of each pixel, by the engine's name for it."""

    kind: str = "none"
    epsilon: float = 0.0
    factor: float = 1.0
    scale: int | None = None
    shift: int | None = None

    def weights(self) -> list[int]:
        return [number for number in (self.scale, self.shift) if number is not None]


class Term(NamedTuple):
    """What follows a convolution and folds into its filter and bias."""

    kind: str
    """One of "add", "sub", "mul", "div" and "root", which divides by a square root."""
    weight: int | None
    constant: float
    """It is added to the weight's values."""


class Step(NamedTuple):
    kind: str
    """A "convolution", a group "norm", a "pixel norm", a "mean" of each channel, a "gate", which
    scales each one, or a copy of some "frames"."""
    name: str
    """Of its module. This and `fused` are for the summary."""
    fused: tuple[str, ...] = ()
    inputs: tuple[int, ...] = ()
    """The image, its second part or its gate, and then the residuals."""
    has_channels_last: bool = True
    geometry: Geometry = Geometry((), (), (), False, (), 1)
    """Of the folded convolution. Its padding is that before the image."""
    padding_after: tuple[int, ...] = ()
    padding_mode: str = "zeros"
    join: str = ""
    """Along "channels" or "time"."""
    is_gated: bool = False
    upsample: tuple[int, ...] = ()
    """It is folded into the filter. `repeats` is one that the prologue does."""
    repeats: tuple[int, ...] = ()
    filter: int | None = None
    bias: int | None = None
    """A norm's scale and shift stand in the place of these two."""
    terms: tuple[Term, ...] = ()
    betas: tuple[float, ...] = ()
    """Of the residuals."""
    norm: PixelNorm = PixelNorm()
    prologue: Function = Function()
    activation: Function = Function()
    groups: int = 0
    epsilon: float = 0.0
    """Both are a group norm's."""
    frames: tuple[tuple[int, int], ...] = ()
    """The first and the count of those that a copy takes from each input."""
    reads_filter: bool = False
    """And its bias, as they are. With a few pixels, a checksum would take as long as the layer."""

    def residuals(self) -> tuple[int, ...]:
        return self.inputs[len(self.inputs) - len(self.betas) :]

    def read_weights(self) -> list[int]:
        """Those that it reads as they are, packed."""
        is_read = self.kind == "norm" or self.reads_filter
        return [*(self.weights() if is_read else ()), *self.norm.weights()]

    def has_factors(self) -> bool:
        return any(term.kind not in ("add", "sub") for term in self.terms)

    def all_terms(self) -> list[Term]:
        return [*[Term("add", self.bias, 0.0)] * (self.bias is not None), *self.terms]

    def weights(self) -> list[int]:
        numbers = [self.filter, *(term.weight for term in self.all_terms())]
        return [number for number in numbers if number is not None]

    def weights_of_filter(self) -> list[int]:
        scaling = (term.weight for term in self.terms if term.kind not in ("add", "sub"))
        return [number for number in (self.filter, *scaling) if number is not None]

    def filter_shape(self, weights: _Shapes) -> tuple[Any, ...]:
        """Of the folded filter. Here and below, the shapes of the weights may be symbolic."""
        w = weights[self.weights()[0]]
        if not self.upsample:
            return tuple(w)
        return w[1], w[0], *(k + u - 1 for k, u in zip(w[2:], self.upsample, strict=True))

    def channels(self, weights: _Shapes) -> Any:
        w = self.filter_shape(weights)
        return w[1] * self.geometry.groups if self.geometry.transposed else w[0]

    def output_shape(self, inputs: _Shapes, weights: _Shapes) -> tuple[Any, ...]:
        x = list(inputs[0])
        if self.kind == "frames":
            x[2] = sum(count for _, count in self.frames)
        if self.kind != "convolution":
            return (*x[:2], *[1] * len(x[2:])) if self.kind == "mean" else tuple(x)
        if self.join == "time":
            x[2] = x[2] + inputs[1][2]
        for axis, factor in enumerate(self.repeats, 2):
            x[axis] = x[axis] * factor
        w = self.filter_shape(weights)
        stride, before, dilation, transposed, extra, _ = self.geometry
        shape = [x[0], self.channels(weights)]
        for axis, size in enumerate(x[2:]):
            margin = (
                before[axis] + self.padding_after[axis] - (w[axis + 2] - 1) * dilation[axis] - 1
            )
            if transposed:
                shape.append((size - 1) * stride[axis] - margin + extra[axis])
            else:
                shape.append((size + margin) // stride[axis] + 1)
        return tuple(shape)


def as_tuples(value: Any) -> Any:
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value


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
            shapes.append(step.output_shape([shapes[one] for one in step.inputs], weights))
        return shapes

    def vectors(self) -> set[int]:
        """The weights that some step reads as a value for each channel."""
        skips = (step.weights()[step.kind == "convolution" :] for step in self.steps)
        norms = (step.norm.weights() for step in self.steps)
        return {number for numbers in (*skips, *norms) for number in numbers}


@functools.lru_cache(1024)
def parse(text: str) -> Recipe:
    steps, *rest = as_tuples(json.loads(text))
    typed = (
        step._replace(
            geometry=Geometry(*step.geometry),
            terms=tuple(map(Term._make, step.terms)),
            norm=PixelNorm(*step.norm),
            prologue=Function(*step.prologue),
            activation=Function(*step.activation),
        )
        for step in map(Step._make, steps)
    )
    return Recipe(tuple(typed), *rest)
