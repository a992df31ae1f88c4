"""A chain for one set of input shapes: its problems for the engine, and its memory."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from faltung import _native
from faltung.torch._compiler.memory import Place, choose_slicing, lay_out
from faltung.torch._compiler.sequences import find_sequences
from faltung.torch._compiler.steps import Recipe, Step
from faltung.torch._describe import math_fields
from faltung.torch._engine import Engine
from faltung.torch._geometry import Operand, Pass

_Placed = tuple[Operand, Place]


def _part_of(operand: Operand, samples: int, step_bytes: int) -> Operand:
    alignment = math.gcd(operand.alignment, step_bytes)
    return operand._replace(shape=(samples, *operand.shape[1:]), alignment=alignment)


def _fusions(step: Step) -> str:
    words = {"mul": "scale", "div": "scale", "add": "shift", "sub": "shift", "norm": "batch norm"}
    parts = [
        f"{step.prologue.name} before it" * (step.prologue.name != "none"),
        "bias" * (step.bias is not None),
        *dict.fromkeys(words[one.kind] for one in step.affines),
        "residual" * (len(step.inputs) > 1),
        step.activation.name * (step.activation.name != "none"),
    ]
    return ", ".join(filter(None, parts))


class Program:
    """A run's addresses are those of `Place.base`, and then each step's bias and filter."""

    def __init__(
        self,
        recipe: Recipe,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        engine: Engine,
        prepares: bool,
    ) -> None:
        self.prepares = prepares
        self._engine = engine
        self._dtype, self._math = inputs[0].dtype, math_fields(inputs[0])
        shapes = recipe.shapes(inputs, weights[len(recipe.arguments) :])
        slicing = choose_slicing(recipe, shapes, self._dtype.itemsize, torch.get_num_threads())
        values = [Operand.of(*one) for one in enumerate(inputs)]
        for value, step in enumerate(recipe.steps, len(inputs)):
            values.append(Operand.packed(value, shapes[value], step.has_channels_last))
        self._outputs = [values[value] for value in recipe.outputs]

        def slices_of(at: int) -> int:
            return slicing.slices if at in slicing.steps else 1

        def gains(steps: range) -> bool:
            if len(set(map(slices_of, steps))) > 1:
                return False
            problems = []
            for at in steps:
                step, y = recipe.steps[at], values[len(inputs) + at]
                if any(values[residual].strides != y.strides for residual in step.inputs[1:]):
                    return False
                x, y = (
                    _part_of(one, one.shape[0] // slices_of(at), 0)
                    for one in (values[step.inputs[0]], y)
                )
                problems.append(self._problem_of(step, x, y, weights[step.filter].shape)[0])
            return _native.sequence_gains(problems)

        may_fuse = prepares and not engine._settings.get("algorithm")
        sequences = find_sequences(recipe, len(inputs), gains) if may_fuse else []
        places, short, self._shared_bytes = lay_out(
            recipe, shapes, self._dtype.itemsize, slicing, sequences
        )

        def tensor_of(value: int, slices: int) -> _Placed:
            operand, samples = values[value], shapes[value][0] // slices
            stays = slices == 1 or value in short
            step = 0 if stays else samples * operand.strides[0] * self._dtype.itemsize
            return _part_of(operand, samples, step), places[value]._replace(slice_step=step)

        first_bias = len(inputs) + len(recipe.outputs) + 1
        steps = []
        for at, step in enumerate(recipe.steps):
            tensors = [tensor_of(one, slices_of(at)) for one in (*step.inputs, len(inputs) + at)]
            if step.kind == "convolution":
                own = Place(first_bias + at), Place(first_bias + len(recipe.steps) + at)
                is_fused = any(at in one for one in sequences)
                w = weights[step.filter].shape
                steps.append(self._convolution(step, tensors, w, *own, is_fused))
            else:
                steps.append(self._for_each_sample(step, tensors))
        sliced, ends = slicing.steps, [(one.start, one.stop) for one in sequences]
        self.unplanned = _native.Chain(steps, sliced.start, sliced.stop, slicing.slices, ends)
        self._bytes = self._shared_bytes + self.unplanned.workspace_bytes

    def run(
        self, chain: _native.Chain, inputs: Sequence[Tensor], addresses: Sequence[int]
    ) -> list[Tensor]:
        like = inputs[0]
        outputs = [like.new_empty_strided(one.shape, one.strides) for one in self._outputs]
        shared = like.new_empty(self._bytes, dtype=torch.uint8)
        for tensor in (*outputs, shared):
            _native.prepare_bytes_to_fill(tensor.data_ptr(), tensor.nbytes)
        bases = [*(one.data_ptr() for one in (*inputs, *outputs, shared)), *addresses]
        chain.run(bases, shared.data_ptr() + self._shared_bytes)
        return outputs

    def _problem_of(
        self, step: Step, x: Operand, y: Operand, w: torch.Size
    ) -> tuple[str, list[int]]:
        """With the places of its operands, where -1 is the filter and -2 the bias."""
        forward = Pass("forward", x, Operand.packed(-1, w), y, Operand.packed(-2, y.shape[1:2]))
        problem, numbers = forward.problem(step.geometry, step.padding_after)
        epilogue = f"beta={step.beta!r} {step.activation.fields()} {step.prologue.fields('input_')}"
        return f"{problem} {epilogue} {self._math}", numbers

    def _convolution(
        self,
        step: Step,
        tensors: Sequence[_Placed],
        w: torch.Size,
        bias: Place,
        filter: Place,
        is_fused: bool,
    ) -> _native.ChainStep:
        (x, x_place), *residual, (y, y_place) = tensors
        places = {x.place: x_place, y.place: y_place, -1: filter, -2: bias}
        problem, numbers = self._problem_of(step, x, y, w)
        copied = [(place, one.strides) for one, place in residual if place != y_place]
        layer = self._engine._layers.find_block(
            x.shape, w, step.geometry, step.name, _fusions(step), is_fused
        )
        return _native.ChainStep(
            self._engine._native,
            self.prepares,
            problem,
            [places[number] for number in numbers],
            1,
            copied[0] if copied else None,
            layer.tally("block"),
        )

    def _for_each_sample(self, step: Step, tensors: Sequence[_Placed]) -> _native.ChainStep:
        """A mean is the engine's sum for a bias, and a gate its depthwise filter of one tap."""
        size, samples = self._dtype.itemsize, tensors[0][0].shape[0]
        places = [place._replace(repeat_step=one.strides[0] * size) for one, place in tensors]
        x, *rest = (_part_of(one, 1, one.strides[0] * size) for one, _ in tensors)
        channels, ones = x.shape[1], [1] * len(x.shape[2:])
        if step.kind == "mean":
            sums = rest[0]._replace(strides=rest[0].strides[1:2])
            alpha = 1 / math.prod(x.shape[2:])
            problem = f"backward_bias {x.fields('y')} {sums.fields('bias')} alpha={alpha!r}"
        else:
            gate, result = rest
            w = gate._replace(shape=(channels, 1, *ones), strides=(gate.strides[1], 1, *ones))
            problem = (
                f"forward {x.fields('x')} {w.fields('w')} {result.fields('y')} groups={channels}"
            )
        problem = f"{problem} {self._math}"
        return _native.ChainStep(
            self._engine._native, False, problem, places, samples, None, _native.Tally()
        )
