"""The arguments of PyTorch's convolutions, and the engine's problems for them."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

TYPES = {torch.float64: "f64", torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


def joined(values: Sequence[Any]) -> str:
    return "x".join(map(str, values))


class Geometry(NamedTuple):
    """In the order of the operators' arguments."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    @classmethod
    def of(cls, axes: int, arguments: Sequence[Any]) -> "Geometry":
        def spelled_out(value: Any) -> Any:
            return tuple(value * axes if len(value) == 1 else value)

        return cls(*(spelled_out(one) if isinstance(one, list) else one for one in arguments))

    def output_shape(self, x: Sequence[int], w: Sequence[int]) -> tuple[int, ...]:
        """Raises ValueError for what PyTorch's kernels refuse after its own check of the shapes."""
        shape = [x[0], w[1] * self.groups if self.transposed else w[0]]
        per_axis = (x[2:], w[2:], self.stride, self.padding, self.dilation, self.output_padding)
        for size, taps, step, padding, gap, extra in zip(*per_axis, strict=True):
            margin = 2 * padding - (taps - 1) * gap - 1
            if not self.transposed:
                shape.append((size + margin) // step + 1)
            elif extra < max(step, gap):
                shape.append((size - 1) * step - margin + extra)
            else:
                raise ValueError(f"output_padding is {extra}, expected less than {max(step, gap)}")
        if min(shape) < 1:
            raise ValueError(f"the output would be {joined(shape)}, expected elements")
        return tuple(shape)


@functools.lru_cache(1024)
def _fields_of(geometry: Geometry, padding_after: tuple[int, ...]) -> str:
    stride, padding, dilation, transposed, output_padding, groups = geometry
    # A whole stride of extra output would otherwise call for one more input position.
    ends = [
        f"{before}:{after - (extra if transposed and extra >= step else 0)}"
        for before, after, extra, step in zip(
            padding, padding_after, output_padding, stride, strict=True
        )
    ]
    return f"stride={joined(stride)} pad={joined(ends)} dilation={joined(dilation)} groups={groups}"


class Operand(NamedTuple):
    place: int
    """Among the operator's inputs, or among its results."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int = 16

    @classmethod
    def of(cls, place: int, tensor: Tensor) -> "Operand":
        address = tensor.data_ptr() | 16
        return cls(place, tuple(tensor.shape), tensor.stride(), address & -address)

    @classmethod
    def packed(cls, place: int, shape: Sequence[int], channels_last: bool = False) -> "Operand":
        rank = len(shape)
        strides, step = [0] * rank, 1
        for axis in [1, *range(rank - 1, 1, -1), 0] if channels_last else range(rank - 1, -1, -1):
            strides[axis] = step
            step = step * shape[axis]
        return cls(place, tuple(shape), tuple(strides))

    def described(self, dtype: torch.dtype) -> tuple[str, tuple[int, ...], tuple[int, ...], int]:
        return TYPES[dtype], self.shape, self.strides, self.alignment

    def fields(self, name: str) -> str:
        shape = "1" if name in ("bias", "addend", "saved", "preactivation") else joined(self.shape)
        return f"{name}={shape} {name}_strides={joined(self.strides)} {name}_align={self.alignment}"


class Pass(NamedTuple):
    """One of a layer's passes, by the names that the layer has for it and for its tensors."""

    name: str
    x: Operand | None
    w: Operand | None
    y: Operand
    bias: Operand | None = None

    def problem(
        self, geometry: Geometry, padding_after: tuple[int, ...] = ()
    ) -> tuple[str, list[int]]:
        """Without its type, and then the places of its operands."""
        name, x, y = self.name, self.x, self.y
        if geometry.transposed and x is not None:
            name = {"forward": "backward_data", "backward_data": "forward"}.get(name, name)
            x, y = y, x
        operands = {"x": x, "w": self.w, "y": y, "bias": self.bias}
        given = {key: operand for key, operand in operands.items() if operand is not None}
        fields = [name, *(operand.fields(key) for key, operand in given.items())]
        if x is not None:
            fields.append(_fields_of(geometry, padding_after or geometry.padding))
        return " ".join(fields), [operand.place for operand in given.values()]


def gradient_passes(
    geometry: Geometry, inputs: Sequence[Operand], results: Sequence[Operand | None]
) -> list[Pass]:
    """From the gradient of y, x and w, to those of x, w and the bias that are asked for."""
    (dy, x, w), (dx, dw, db) = inputs, results
    passes = [] if dx is None else [Pass("backward_data", dx, w, dy)]
    # In a transposed convolution dy stands in the place of x, which no kernel sums.
    is_side_output = dw is not None and not geometry.transposed
    if dw is not None:
        passes.append(Pass("backward_filter", x, dw, dy, db if is_side_output else None))
    if db is not None and not is_side_output:
        passes.append(Pass("backward_bias", None, None, dy, db))
    return passes
