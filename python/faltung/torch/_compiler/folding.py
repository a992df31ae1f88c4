"""Tells the engine how norms, scales, shifts and upsampling fold into a filter and a bias."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from faltung import _native
from faltung.torch._compiler.memory import Place
from faltung.torch._compiler.steps import Step
from faltung.torch._engine import EXCHANGE, engine
from faltung.torch._geometry import Operand


def readable(weight: Tensor, is_filter: bool) -> Tensor:
    """Aligned, and packed unless it is a filter. Weights from a mapped file can start anywhere."""
    if weight.data_ptr() % 16 == 0 and (is_filter or weight.is_contiguous()):
        return weight
    return weight.clone(memory_format=torch.contiguous_format)


def vector_of(weight: Tensor) -> Any:
    return Operand.packed(0, [weight.numel()]).described(weight.dtype)


def needs_folding(step: Step, weights: Sequence[Tensor], dtype: torch.dtype) -> bool:
    has_casts = any(weights[number].dtype != dtype for number in step.weights())
    return step.kind == "convolution" and bool(step.terms or step.upsample or has_casts)


def scales_results(step: Step, dtype: torch.dtype) -> bool:
    """On a CPU, so that a filter in a half type has the values that it has in PyTorch."""
    return dtype != torch.float32 and step.has_factors() and not step.upsample


def has_wide_bias(step: Step, dtype: torch.dtype) -> bool:
    """On a CPU. A rounded bias has the same error in all pixels, which no mean evens out."""
    return dtype != torch.float32 and bool(step.terms)


def folding_of(
    step: Step, weights: Sequence[Tensor], folded: Operand | None, dtype: torch.dtype
) -> tuple[Any, list[int]]:
    """Also gives the numbers of the weights that it reads, in order. They must be readable.

    Without `folded` it leaves the filter, and gives the scale of an epilogue.
    """
    w, terms = weights[step.weights()[0]], step.all_terms()
    described = [
        (kind, None if number is None else vector_of(weights[number]), constant)
        for kind, number, constant in terms
    ]
    is_transposed = step.geometry.transposed and not step.upsample
    scale = Operand.packed(0, [step.channels([one.shape for one in weights])])
    result = folded.described(dtype) if folded else scale.described(torch.float32)
    geometry = is_transposed, step.geometry.groups, step.upsample or (1,)
    given = Operand.of(0, w).described(w.dtype)
    return (given, result, described, *geometry, folded is None), step.weights()


def fold_into(step: Step, weights: Sequence[Tensor], w: Tensor, bias: Tensor) -> None:
    """A `w` with one axis takes the scale of the results."""
    given = list(weights)
    for number in step.weights():
        given[number] = readable(weights[number], number not in step.weights()[1:])
    folding, numbers = folding_of(step, given, Operand.of(0, w) if w.dim() > 1 else None, w.dtype)
    addresses = [one.data_ptr() for one in (*map(given.__getitem__, numbers), w, bias)]
    plan = _native.plan_foldings(engine()._native, str(w.device), [folding])
    fold = _native.StreamingStep(plan, list(map(Place, range(len(addresses)))))
    _native.Chain(EXCHANGE, str(w.device), [fold], 0, 0, 1, []).run(addresses, 0)


def fold_on_cpu(
    step: Step, weights: Sequence[Tensor], dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | None]:
    """A contiguous filter, a bias and any scale of the results, in memory of their own."""
    shapes, number = [one.shape for one in weights], step.weights()[0]
    # The engine gives a bias the type of its filter.
    folded_type = torch.float32 if has_wide_bias(step, dtype) else dtype
    given = weights[number].detach()
    w = given.new_empty(step.filter_shape(shapes), dtype=folded_type)
    bias = w.new_empty(step.channels(shapes))
    if not scales_results(step, dtype):
        fold_into(step, weights, w, bias)
        return w.to(dtype), bias, None
    scale = torch.empty_like(bias)
    fold_into(step, [*weights[:number], w.copy_(given), *weights[number + 1 :]], scale, bias)
    return w.to(dtype), bias, scale
