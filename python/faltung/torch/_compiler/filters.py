"""Where a chain's convolutions find their filters and biases."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from faltung.torch._compiler.folding import needs_folding
from faltung.torch._compiler.memory import Place, aligned
from faltung.torch._compiler.steps import Recipe, Step
from faltung.torch._geometry import Operand

# Filters that are folded together stay in the L2 cache until their layers have run.
_MOST_FOLDED_BYTES = 8 << 20
# A smaller filter is folded at no cost, and every algorithm can then run it in one kernel.
_LEAST_LEFT_BYTES = 64 << 10


class Filter(NamedTuple):
    w: Operand
    place: Place
    bias: Place | None
    scale: Place | None = None
    """Where the fold leaves the filter as it is."""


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


def _leaves_filter(step: Step, w: Tensor, result: Sequence[int], dtype: torch.dtype) -> bool:
    """Scaling the results is less work then."""
    is_large = w.nbytes >= _LEAST_LEFT_BYTES and 2 * w.numel() >= math.prod(result)
    return is_large and w.dtype == dtype and not step.upsample


def filters_of_each_call(
    recipe: Recipe,
    weights: Sequence[Tensor],
    results: Sequence[Operand],
    dtype: torch.dtype,
    first_weight: int,
    start: Place,
) -> Filters:
    """Those that need it are folded a few at a time, into memory from `start` on."""
    shapes, by_step = [one.shape for one in weights], {}
    folds: dict[int, list[int]] = {}
    cached = used = most_used = 0
    for at, step in enumerate(recipe.steps):
        if step.kind != "convolution":
            continue
        number = step.weights()[0]
        given = Operand.of(-1, weights[number]), Place(first_weight + number)
        if not needs_folding(step, weights, dtype):
            by_step[at] = Filter(*given, None if step.bias is None else Place(first_weight + step.bias))
            continue
        w = _with_inputs_last(step.filter_shape(shapes), step.geometry.transposed)
        filter_bytes, channels = math.prod(w.shape) * dtype.itemsize, step.channels(shapes)
        if not folds or cached + filter_bytes > _MOST_FOLDED_BYTES:
            folds[at], cached, used = [], 0, 0
        folds[max(folds)].append(at)
        is_left = _leaves_filter(step, weights[number], results[at].shape, dtype)
        size = aligned(channels * torch.float32.itemsize if is_left else filter_bytes)
        place, bias = (start._replace(offset=start.offset + used + one) for one in (0, size))
        by_step[at] = Filter(*given, bias, place) if is_left else Filter(w, place, bias)
        cached += filter_bytes
        used += size + aligned(channels * dtype.itemsize)
        most_used = max(most_used, used)
    return Filters(by_step, folds, most_used)
