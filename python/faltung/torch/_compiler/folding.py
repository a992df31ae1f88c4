"""Folds norms, scales and shifts into a convolution's filter and bias. It computes in float64."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from faltung.torch._compiler.steps import Step


def _maps(step: Step, weights: Sequence[Tensor]) -> Iterator[tuple[Tensor | float, Tensor | float]]:
    """Each is a scale, and a shift after it."""

    def value(term: int | float | None, default: float = 0.0) -> Tensor | float:
        if isinstance(term, int):
            return weights[term].double().reshape(-1)
        return default if term is None else term

    if step.bias is not None:
        yield 1.0, value(step.bias)
    for kind, terms in step.affines:
        first = value(terms[0])
        if kind == "norm":
            scale = value(terms[2], 1.0) * (value(terms[1]) + value(terms[4])) ** -0.5
            yield scale, value(terms[3]) - first * scale
        elif kind in ("mul", "div"):
            yield first if kind == "mul" else 1 / first, 0.0
        else:
            yield 1.0, first if kind == "add" else -first


def _scale_and_shift(step: Step, weights: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    w = weights[step.filter]
    channels = w.shape[1] * step.geometry.groups if step.geometry.transposed else w.shape[0]
    scale = w.new_ones(channels, dtype=torch.float64)
    shift = torch.zeros_like(scale)
    for factor, addend in _maps(step, weights):
        scale, shift = scale * factor, shift * factor + addend
    return scale, shift


def folded_bias(step: Step, weights: Sequence[Tensor]) -> Tensor:
    return _scale_and_shift(step, weights)[1].to(weights[step.filter].dtype)


def folded_filter(step: Step, weights: Sequence[Tensor]) -> Tensor:
    """A contiguous tensor of its own."""
    w = weights[step.filter]
    if w.data_ptr() % w.element_size():
        # Weights that are mapped from a file can start at any byte.
        w = w.clone()
    groups = step.geometry.groups
    # The scale's rounding is that of the norm's own weight.
    scale = _scale_and_shift(step, weights)[0].to(w.dtype)
    scale = scale.view(
        groups, *((1, -1) if step.geometry.transposed else (-1, 1)), *[1] * (w.dim() - 2)
    )
    grouped = w.unflatten(0, (groups, -1))
    return torch.mul(grouped, scale, out=w.new_empty(grouped.shape)).flatten(0, 1)
