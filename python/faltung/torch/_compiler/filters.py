"""Where a chain's convolutions find their filters and biases."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from faltung.torch._compiler.folding import (
    bias_type_of,
    epilogue_of,
    has_wide_bias,
    keeps_terms_apart,
    needs_folding,
    scales_results,
)
from faltung.torch._compiler.memory import Place, aligned
from faltung.torch._compiler.steps import Recipe, Step
from faltung.torch._geometry import Operand

# Filters that are folded together stay in the L2 cache until their layers have run.
_MOST_FOLDED_BYTES = 8 << 20
# Without it, each layer among the largest images would have a fold of its own.
_SPARE_BYTES = 256 << 10


class Filter(NamedTuple):
    w: Operand
    place: Place
    bias: Place | None
    scale: Place | None = None
    """Where the terms stay out of the filter."""
    has_wide_bias: bool = False
    is_copy: bool = False


class Filters(NamedTuple):
    by_step: dict[int, Filter]
    folds: dict[int, list[int]]
    """For some steps, those whose filters are folded just before it."""
    ends: Sequence[int]
    """For each step, the shared bytes that its values and the folded filters take."""


class _Folded(NamedTuple):
    w: Operand | None
    """None where the filter stays as it is."""
    filter_bytes: int
    scale_bytes: int
    bias_bytes: int

    @property
    def bytes(self) -> int:
        return self.filter_bytes + self.scale_bytes + self.bias_bytes

    def placed(self, given: Filter, place: Place) -> Filter:
        scale = place._replace(offset=place.offset + self.filter_bytes)
        bias = scale._replace(offset=scale.offset + self.scale_bytes)
        given = given._replace(bias=bias, scale=scale if self.scale_bytes else None)
        return given._replace(w=self.w, place=place, is_copy=True) if self.w else given


def kept_filters(
    recipe: Recipe, weights: Sequence[Tensor], dtype: torch.dtype, first_weight: int
) -> Filters:
    """The runner's addresses follow the weights': each step's folded bias, filter and scale."""
    shapes, by_step, first_bias = [one.shape for one in weights], {}, first_weight + len(weights)
    for at, step in enumerate(recipe.steps):
        if step.kind != "convolution":
            continue
        w = Operand.packed(-1, step.filter_shape(shapes))
        if step.reads_filter:
            place, *bias = (Place(first_weight + number) for number in step.weights())
            by_step[at] = Filter(w, place, next(iter(bias), None))
        else:
            shift, place, scale = (
                Place(first_bias + one * len(recipe.steps) + at) for one in range(3)
            )
            scaled = scale if scales_results(step, dtype) else None
            by_step[at] = Filter(w, place, shift, scaled, has_wide_bias(step, dtype))
    return Filters(by_step, {}, [0] * len(recipe.steps))


def with_inputs_last(shape: Sequence[int], is_transposed: bool) -> Operand:
    if not is_transposed:
        return Operand.packed(-1, shape, True)
    first, second, *rest = Operand.packed(-1, [shape[1], shape[0], *shape[2:]], True).strides
    return Operand(-1, tuple(shape), (second, first, *rest))


def _may_leave_filter(step: Step, w: Tensor, result: Sequence[int], dtype: torch.dtype) -> bool:
    """A folded copy of any other is smaller than the norm's result, which PyTorch holds."""
    return (
        2 * w.numel() >= math.prod(result)
        and w.dtype == dtype == torch.float32
        and not step.upsample
    )


def filters_of_each_call(
    recipe: Recipe,
    weights: Sequence[Tensor],
    results: Sequence[Operand],
    dtype: torch.dtype,
    shared: Place,
    value_ends: Sequence[int],
) -> Filters:
    """Those that need it are folded a few at a time, into the shared bytes that no value has then.

    In a half type, or without room for a copy, the terms stay out of the filter, and the results
    are scaled.
    """
    shapes, first_weight = [one.shape for one in weights], shared.base + 1
    by_step: dict[int, Filter] = {}
    folded: dict[int, _Folded] = {}
    end = max(value_ends) + _SPARE_BYTES
    for at, step in enumerate(recipe.steps):
        if step.kind != "convolution":
            continue
        number, channels = step.weights()[0], step.channels(shapes)
        bias = None if step.bias is None else Place(first_weight + step.bias)
        by_step[at] = Filter(Operand.of(-1, weights[number]), Place(first_weight + number), bias)
        if not needs_folding(step, weights, dtype):
            continue
        by_step[at] = by_step[at]._replace(has_wide_bias=has_wide_bias(step, dtype))
        if ready := epilogue_of(step, weights, dtype):
            scale, bias = (Place(first_weight + ready[one]) for one in (0, -1))
            by_step[at] = by_step[at]._replace(bias=bias, scale=scale)
            continue
        w = with_inputs_last(step.filter_shape(shapes), step.geometry.transposed)
        bias_bytes = aligned(channels * bias_type_of(step, dtype).itemsize)
        one = _Folded(w, aligned(math.prod(w.shape) * dtype.itemsize), 0, bias_bytes)
        lacks_room = value_ends[at] + one.bytes > end
        if keeps_terms_apart(step, dtype) or (
            lacks_room and _may_leave_filter(step, weights[number], results[at].shape, dtype)
        ):
            one = one._replace(scale_bytes=aligned(channels * torch.float32.itemsize))
            if weights[number].dtype == dtype:
                one = one._replace(w=None, filter_bytes=0)
        folded[at] = one
        end = max(end, value_ends[at] + one.bytes)

    folds: dict[int, list[int]] = {}
    first = cached = room = 0
    for at, one in folded.items():
        read = weights[recipe.steps[at].weights()[0]].nbytes
        if room - one.bytes < max(value_ends[first : at + 1]) or cached + read > _MOST_FOLDED_BYTES:
            first, cached, room = at, 0, end
        folds.setdefault(first, []).append(at)
        cached, room = cached + read, room - one.bytes

    ends = list(value_ends)
    for first, steps in folds.items():
        offset = max(value_ends[first : steps[-1] + 1])
        # The first to run lies highest, so that each frees its bytes for later steps' workspace.
        for at in reversed(steps):
            one = folded[at]
            by_step[at] = one.placed(by_step[at], shared._replace(offset=offset))
            offset += one.bytes
            ends[first : at + 1] = [offset] * (at + 1 - first)
    return Filters(by_step, folds, ends)
