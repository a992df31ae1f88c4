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


def epilogue_of(step: Step, weights: Sequence[Tensor], dtype: torch.dtype) -> list[int]:
    """The numbers of any scale and of the bias, if the terms are those of an epilogue as it is."""
    kinds = [term.kind for term in step.all_terms() if term.constant == 0]
    number, *vectors = step.weights()
    channels = step.channels([one.shape for one in weights])
    is_ready = (
        kinds in (["add"], ["mul", "add"])
        and len(kinds) == len(step.terms) == len(vectors)
        and weights[number].dtype == dtype
        and keeps_terms_apart(step, dtype)
        and all(weights[one].dtype == torch.float32 for one in vectors)
        and all(weights[one].numel() == channels for one in vectors)
    )
    return vectors if is_ready else []


def needs_folding(step: Step, weights: Sequence[Tensor], dtype: torch.dtype) -> bool:
    has_casts = any(weights[number].dtype != dtype for number in step.weights())
    return step.kind == "convolution" and bool(step.terms or step.upsample or has_casts)


def has_wide_bias(step: Step, dtype: torch.dtype) -> bool:
    """A rounded bias has the same error in all pixels, which no mean evens out."""
    return dtype != torch.float32 and bool(step.terms)


def bias_type_of(step: Step, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if has_wide_bias(step, dtype) else dtype


def keeps_terms_apart(step: Step, dtype: torch.dtype) -> bool:
    """The filter is then at most cast, so that it has the values that it has in PyTorch."""
    return has_wide_bias(step, dtype) and not step.upsample


def scales_results(step: Step, dtype: torch.dtype) -> bool:
    return keeps_terms_apart(step, dtype) and step.has_factors()


def folding_of(
    step: Step, weights: Sequence[Tensor], folded: Operand | None, dtype: torch.dtype
) -> tuple[Any, list[int]]:
    """Also gives the numbers of the weights that it reads, in order. They must be readable.

    Without `folded` it leaves the filter, and gives the scale of an epilogue and a bias in f32.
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
    forms = folded is None, folded is None or has_wide_bias(step, dtype)
    return (given, result, described, *geometry, *forms), step.weights()


def fold_into(step: Step, weights: Sequence[Tensor], w: Tensor, bias: Tensor) -> None:
    """A `w` with one axis takes the scale of the results. The bias is of `bias_type_of`."""
    given = list(weights)
    for number in step.weights():
        given[number] = readable(weights[number], number not in step.weights()[1:])
    folding, numbers = folding_of(step, given, Operand.of(0, w) if w.dim() > 1 else None, w.dtype)
    addresses = [one.data_ptr() for one in (*map(given.__getitem__, numbers), w, bias)]
    plan = _native.plan_foldings(engine()._native, str(w.device), [folding])
    fold = _native.StreamingStep(plan, list(map(Place, range(len(addresses)))))
    _native.Chain(EXCHANGE, str(w.device), [fold], 0, 0, 1, []).run(addresses, (0, 0, 0))


def fold_on_cpu(
    step: Step, weights: Sequence[Tensor], dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | None]:
    """A contiguous filter, a bias and any scale of the results, in memory of their own."""
    shapes, number = [one.shape for one in weights], step.weights()[0]
    given = weights[number].detach()
    w = given.new_empty(step.filter_shape(shapes), dtype=dtype)
    bias = w.new_empty(step.channels(shapes), dtype=bias_type_of(step, dtype))
    if not scales_results(step, dtype):
        fold_into(step, weights, w, bias)
        return w, bias, None
    scale = torch.empty_like(bias)
    fold_into(step, weights, scale, bias)
    return w.copy_(given), bias, scale
