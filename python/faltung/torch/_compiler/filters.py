"""Where a chain's convolutions find their filters and biases."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from faltung.torch._compiler.folding import needs_folding
from faltung.torch._compiler.memory import Place, aligned
from faltung.torch._compiler.steps import Recipe
from faltung.torch._geometry import Operand

# Filters that are folded together stay in the L2 cache until their layers have run.
_MOST_FOLDED_BYTES = 8 << 20


class Filter(NamedTuple):
    w: Operand
    place: Place
    bias: Place | None


class Filters(NamedTuple):
    by_step: dict[int, Filter]
    folds: dict[int, list[int]]
    """For some steps, those whose filters are folded just before it."""
    bytes: int


def kept_filters(recipe: Recipe, weights: Sequence[Tensor], first_base: int) -> Filters:
    """The runner has folded them all. Its addresses are each step's bias, and then its filter."""
    shapes, by_step = [one.shape for one in weights], {}
    for at, step in enumerate(recipe.steps):
        if step.kind == "convolution":
            w = Operand.packed(-1, step.filter_shape(shapes))
            by_step[at] = Filter(
                w, Place(first_base + len(recipe.steps) + at), Place(first_base + at)
            )
    return Filters(by_step, {}, 0)


def _with_inputs_last(shape: Sequence[int], is_transposed: bool) -> Operand:
    if not is_transposed:
        return Operand.packed(-1, shape, True)
    first, second, *rest = Operand.packed(-1, [shape[1], shape[0], *shape[2:]], True).strides
    return Operand(-1, tuple(shape), (second, first, *rest))


def filters_of_each_call(
    recipe: Recipe, weights: Sequence[Tensor], dtype: torch.dtype, first_weight: int, start: Place
) -> Filters:
    """Those that need it are folded a few at a time, into memory from `start` on."""
    shapes, by_step = [one.shape for one in weights], {}
    folds: dict[int, list[int]] = {}
    used = most_used = 0
    for at, step in enumerate(recipe.steps):
        if needs_folding(step, weights, dtype):
            w = _with_inputs_last(step.filter_shape(shapes), step.geometry.transposed)
            filter_bytes = aligned(math.prod(w.shape) * dtype.itemsize)
            if not folds or used + filter_bytes > _MOST_FOLDED_BYTES:
                folds[at], used = [], 0
            folds[max(folds)].append(at)
            places = (start._replace(offset=start.offset + used + one) for one in (0, filter_bytes))
            by_step[at] = Filter(w, *places)
            used += filter_bytes + aligned(step.channels(shapes) * dtype.itemsize)
            most_used = max(most_used, used)
        elif step.kind == "convolution":
            number = step.weights()[0]
            bias = None if step.bias is None else Place(first_weight + step.bias)
            by_step[at] = Filter(
                Operand.of(-1, weights[number]), Place(first_weight + number), bias
            )
    return Filters(by_step, folds, most_used)
