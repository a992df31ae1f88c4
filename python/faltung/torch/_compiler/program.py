"""A chain for one set of input shapes: its problems for the engine, and its memory."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor

from faltung import _native
from faltung.torch._compiler.filters import Filter, filters_of_each_call, kept_filters
from faltung.torch._compiler.folding import folding_of, vector_of
from faltung.torch._compiler.memory import Place, Slicing, choose_slicing, lay_out
from faltung.torch._compiler.sequences import find_sequences
from faltung.torch._compiler.steps import Recipe, Step
from faltung.torch._describe import math_fields
from faltung.torch._engine import EXCHANGE, Engine
from faltung.torch._geometry import TYPES, Operand, Pass, joined

_Placed = tuple[Operand, Place]
# Filters are folded in each call, or kept by the runner, or kept and prepared for their picks.
FilterUse = Literal["folded", "kept", "prepared"]


def _part_of(operand: Operand, samples: int, step_bytes: int) -> Operand:
    alignment = math.gcd(operand.alignment, step_bytes)
    return operand._replace(shape=(samples, *operand.shape[1:]), alignment=alignment)


class Program:
    """A run's addresses are those of `Place.base`, then the weights', then the runner's filters."""

    def __init__(
        self,
        recipe: Recipe,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        engine: Engine,
        use: FilterUse,
        like: Tensor | None = None,
    ) -> None:
        """`like` has the device of inputs that have no data."""
        like = inputs[0] if like is None else like
        self.prepares = use == "prepared"
        self.problems: list[str] = []
        self._recipe, self._engine = recipe, engine
        self._dtype, self._device = like.dtype, like.device
        self._math = math_fields(like)
        self._weight_types = [one.dtype for one in weights]
        shapes = recipe.shapes(inputs, weights[len(recipe.arguments) :])
        self._values = values = [Operand.of(*one) for one in enumerate(inputs)]
        for value, step in enumerate(recipe.steps, len(inputs)):
            values.append(Operand.packed(value, shapes[value], step.has_channels_last))
        self._results = values[len(inputs) :]
        shared = Place(len(inputs) + len(recipe.outputs))
        self._first_weight = shared.base + 1
        size, sequences = self._dtype.itemsize, []
        if use == "folded":
            slicing = Slicing(range(0), 1)
        else:
            slicing = choose_slicing(recipe, shapes, size, torch.get_num_threads())
            filters = kept_filters(recipe, weights, self._dtype, self._first_weight)
        if self.prepares and not engine._settings.get("algorithm"):
            sequences = find_sequences(
                recipe, len(inputs), lambda steps: self._gains(steps, slicing, filters.by_step)
            )
        places, short, value_ends = lay_out(recipe, shapes, size, slicing, sequences)
        if use == "folded":
            filters = filters_of_each_call(
                recipe, weights, self._results, self._dtype, shared, value_ends
            )

        def tensor_of(value: int, slices: int) -> _Placed:
            operand, samples = values[value], shapes[value][0] // slices
            step = 0 if slices == 1 or value in short else samples * operand.strides[0] * size
            return _part_of(operand, samples, step), places[value]._replace(slice_step=step)

        steps: list[_native.ConvolutionStep | _native.StreamingStep] = []
        for at, step in enumerate(recipe.steps):
            tensors = [tensor_of(one, slicing.of(at)) for one in (*step.inputs, len(inputs) + at)]
            if at in filters.folds:
                steps += self._folds(filters.folds[at], filters.by_step, weights)
            if step.kind == "convolution":
                is_fused = any(at in one for one in sequences)
                # On a CPU the engine keeps a buffer, whose pages are mapped already.
                free = filters.ends[at] if like.is_cuda else None
                steps.append(self._convolution(step, tensors, filters.by_step[at], is_fused, free))
            else:
                steps.append(self._streaming(step, tensors, weights))
        sliced, ends = slicing.steps, [(one.start, one.stop) for one in sequences]
        self.unplanned = _native.Chain(
            EXCHANGE, str(self._device), steps, sliced.start, sliced.stop, slicing.slices, ends
        )
        self._shared_bytes = max(*value_ends, *filters.ends)
        self._bytes = self._shared_bytes + self.unplanned.workspace_bytes
        self._outputs = [values[value] for value in recipe.outputs]

    def run(
        self, chain: _native.Chain, inputs: Sequence[Tensor], addresses: Sequence[int]
    ) -> list[Tensor]:
        like = inputs[0]
        outputs = [like.new_empty_strided(one.shape, one.strides) for one in self._outputs]
        try:
            shared = like.new_empty(max(self._bytes, chain.bytes_with_workspace), dtype=torch.uint8)
        except torch.OutOfMemoryError:
            # The engine then falls back to candidates with less workspace.
            shared = like.new_empty(self._bytes, dtype=torch.uint8)
        for tensor in (*outputs, shared) if like.is_cpu else ():
            _native.prepare_bytes_to_fill(tensor.data_ptr(), tensor.nbytes)
        bases = [*(one.data_ptr() for one in (*inputs, *outputs, shared)), *addresses]
        chain.run(bases, (shared.data_ptr(), shared.nbytes, self._shared_bytes))
        return outputs

    def _gains(self, steps: range, slicing: Slicing, filters: dict[int, Filter]) -> bool:
        """As a Sequence."""
        if len(set(map(slicing.of, steps))) > 1:
            return False
        problems = []
        for at in steps:
            step, y = self._recipe.steps[at], self._results[at]
            if any(self._values[residual].strides != y.strides for residual in step.residuals()):
                return False
            tensors = [
                (_part_of(one, one.shape[0] // slicing.of(at), 0), Place(0))
                for one in (*map(self._values.__getitem__, step.inputs), y)
            ]
            problems.append(self._problem_of(step, tensors, filters[at])[0])
        return _native.sequence_gains(problems)

    def _problem_of(
        self, step: Step, tensors: Sequence[_Placed], filter: Filter
    ) -> tuple[str, list[Place]]:
        """With the places of its operands, in the order of its table."""
        (x, x_place), (y, y_place) = tensors[0], tensors[-1]
        bias = None if filter.bias is None else Operand.packed(3, y.shape[1:2])
        forward = Pass(
            "forward", x._replace(place=0), filter.w._replace(place=1), y._replace(place=2), bias
        )
        problem, numbers = forward.problem(step.geometry, step.padding_after)
        places = [(x_place, filter.place, y_place, filter.bias or y_place)[one] for one in numbers]
        fields = [problem, step.activation.fields(), step.prologue.fields("input_"), self._math]
        fields.append(f"pad_mode={step.padding_mode} upsample={joined(step.repeats or [1])}")
        fields += [
            f"{name}={one!r}" for name, one in zip(("beta", "gamma"), step.betas, strict=False)
        ]
        fields += ["bias_dtype=f32"] * filter.has_wide_bias
        if step.join:
            fields.append(f"join={step.join} {tensors[1][0].fields('x2')}")
            places.append(tensors[1][1])
        if step.is_gated:
            fields.append(f"input_scale=sample input_scale_dtype={TYPES[self._dtype]}")
            places.append(tensors[1][1])
        if filter.scale and step.has_factors():
            fields.append("scale=1 scale_dtype=f32")
            places.append(filter.scale)
        if len(step.betas) > 1:
            fields.append(tensors[-2][0].fields("addend"))
            places.append(tensors[-2][1])
        kind, epsilon, factor, *weights = step.norm
        fields.append(f"norm={kind} epsilon={epsilon!r} norm_factor={factor!r}")
        for name, number in zip(("norm_scale", "norm_shift"), weights, strict=True):
            if number is not None:
                fields.append(f"{name}=1 {name}_dtype={TYPES[self._weight_types[number]]}")
                places.append(Place(self._first_weight + number))
        return " ".join(fields), places

    def _convolution(
        self,
        step: Step,
        tensors: Sequence[_Placed],
        filter: Filter,
        is_fused: bool,
        free: int | None,
    ) -> _native.ConvolutionStep:
        x, y_place = tensors[0][0], tensors[-1][1]
        problem, places = self._problem_of(step, tensors, filter)
        self.problems.append(problem)
        residual = tensors[-1 - len(step.betas) : -1][:1]
        apart = [(place, one.described(self._dtype)) for one, place in residual if place != y_place]
        kind = torch.Size(filter.w.shape), step.geometry, self._dtype, self._device
        layer = self._engine._layers.find_block(
            x.shape, kind, step.name, ", ".join(step.fused), is_fused
        )
        return _native.ConvolutionStep(
            self._engine._native,
            self.prepares and not step.reads_filter,
            problem,
            places,
            apart[0] if apart else None,
            layer.tally("block"),
            free,
        )

    def _folds(
        self, steps: Sequence[int], filters: dict[int, Filter], weights: Sequence[Tensor]
    ) -> Iterator[_native.StreamingStep]:
        """Filters come first, since the cast of one leaves zeros in the place of its bias."""
        for gives_scales in (False, True):
            foldings, places = [], []
            for at in steps:
                w, place, bias, scale, _, is_copy = filters[at]
                if not (scale if gives_scales else is_copy):
                    continue
                step = self._recipe.steps[at]
                if scale and not gives_scales:
                    step = step._replace(bias=None, terms=())
                folding, numbers = folding_of(
                    step, weights, None if gives_scales else w, self._dtype
                )
                foldings.append(folding)
                places += [Place(self._first_weight + one) for one in numbers]
                places += [(gives_scales and scale) or place, bias or place]
            if foldings:
                plan = _native.plan_foldings(self._engine._native, str(self._device), foldings)
                yield _native.StreamingStep(plan, places)

    def _streaming(
        self, step: Step, tensors: Sequence[_Placed], weights: Sequence[Tensor]
    ) -> _native.StreamingStep:
        engine, device = self._engine._native, str(self._device)
        x, y = (tensors[at][0].described(self._dtype) for at in (0, -1))
        places = [place for _, place in tensors]
        if step.kind == "mean":
            return _native.StreamingStep(_native.plan_mean(engine, device, x, y), places)
        if step.kind == "frames":
            return self._copy(step, tensors)
        numbers = step.norm[-2:] if step.kind == "pixel norm" else (step.filter, step.bias)
        scale, shift = (None if one is None else vector_of(weights[one]) for one in numbers)
        places[1:1] = [Place(self._first_weight + number) for number in step.read_weights()]
        if step.kind == "pixel norm":
            norm = *step.norm[:3], scale, shift
            plan = _native.plan_channel_norm(engine, device, x, y, *norm, *step.activation)
            return _native.StreamingStep(plan, places)
        if step.kind == "gate":
            gate = tensors[1][0]
            flat = gate._replace(shape=gate.shape[:2], strides=gate.strides[:2])
            scale = flat.described(self._dtype)
        plan = _native.plan_norm(
            engine, device, x, y, step.groups, step.epsilon, scale, shift, *step.activation
        )
        return _native.StreamingStep(plan, places)

    def _copy(self, step: Step, tensors: Sequence[_Placed]) -> _native.StreamingStep:
        parts, places = [], []
        for (one, place), (first, count) in zip(tensors, step.frames, strict=False):
            skipped = first * one.strides[2] * self._dtype.itemsize
            shape = (*one.shape[:2], count, *one.shape[3:])
            part = one._replace(shape=shape, alignment=math.gcd(one.alignment, skipped))
            parts.append(part.described(self._dtype))
            places.append(place._replace(offset=place.offset + skipped))
        y, place = tensors[-1]
        images = parts[0], parts[1] if len(parts) > 1 else None, y.described(self._dtype)
        plan = _native.plan_copy(self._engine._native, str(self._device), *images)
        return _native.StreamingStep(plan, [*places, place])
