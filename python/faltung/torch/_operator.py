"""The three passes as one differentiable operator.

They are the partial derivatives of one trilinear form, so each one's gradients are the other two,
to any order. Plain eager calls go around PyTorch's dispatcher, which would double their host time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from faltung.torch._run import (
    BACKWARD_DATA,
    BACKWARD_FILTER,
    FORWARD,
    Geometry,
    packed_strides,
    run,
)

PLAIN_TYPES = (Tensor, torch.nn.Parameter)

_library = torch.library.Library("faltung", "DEF")
_library.define(
    "convolution(Tensor first, Tensor second, Tensor? bias, int which, SymInt[] shape, "
    "SymInt[] stride, SymInt[] before, SymInt[] after, SymInt[] dilation, SymInt groups, "
    "bool channels_last) -> Tensor"
)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and torch._C._has_storage(tensor) and not tensor.is_neg()


def convolve(
    which: int,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    shape: tuple[int, ...],
    geometry: Geometry,
) -> Tensor:
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or not (_is_plain(first) and _is_plain(second) and (bias is None or _is_plain(bias)))
    ):
        return torch.ops.faltung.convolution.default(first, second, bias, which, shape, *geometry)
    if torch.is_grad_enabled() and (
        first.requires_grad or second.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return _Eager.apply(first, second, bias, (which, shape, geometry))
    return run(which, first, second, bias, shape, geometry)


def _remember(context: Any, which: int, first: Tensor, second: Tensor, geometry: Geometry) -> None:
    needs = context.needs_input_grad
    context.save_for_backward(first if needs[1] else None, second if needs[0] else None)
    context.layer = (which, first.shape, second.shape, geometry)


def _is_wanted(context: Any, place: int) -> bool:
    """Whether the input requires a gradient, and this backward call asks for it."""
    if not context.needs_input_grad[place]:
        return False
    try:
        return bool(torch._C._will_engine_execute_node(context.next_functions[place][0]))
    except (AttributeError, RuntimeError):
        # It will not tell for a leaf that autograd.grad asks for, or while the backward is traced.
        return True


def _gradients(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    first, second = context.saved_tensors
    which, first_shape, second_shape, geometry = context.layer
    if which == FORWARD:
        to_first, to_second = (BACKWARD_DATA, grad, second), (BACKWARD_FILTER, first, grad)
    elif which == BACKWARD_DATA:
        to_first, to_second = (FORWARD, grad, second), (BACKWARD_FILTER, grad, first)
    else:
        to_first, to_second = (BACKWARD_DATA, second, grad), (FORWARD, first, grad)
    return (
        convolve(*to_first, None, first_shape, geometry) if _is_wanted(context, 0) else None,
        convolve(*to_second, None, second_shape, geometry) if _is_wanted(context, 1) else None,
        grad.sum([0, *range(2, grad.dim())]) if _is_wanted(context, 2) else None,
    )


class _Eager(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(
        context: Any, first: Tensor, second: Tensor, bias: Tensor | None, layer: Any
    ) -> Tensor:
        which, shape, geometry = layer
        _remember(context, which, first, second, geometry)
        return run(which, first, second, bias, shape, geometry)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(context, grad), None


def _geometry_of(fields: Sequence[Any]) -> Geometry:
    stride, before, after, dilation, groups, channels_last = fields
    return Geometry(
        tuple(stride), tuple(before), tuple(after), tuple(dilation), groups, channels_last
    )


def _compute(
    first: Tensor, second: Tensor, bias: Tensor | None, which: int, shape: list[int], *geometry: Any
) -> Tensor:
    return run(which, first, second, bias, tuple(shape), _geometry_of(geometry))


def _fake(
    first: Tensor, second: Tensor, bias: Tensor | None, which: int, shape: list[int], *geometry: Any
) -> Tensor:
    return first.new_empty_strided(shape, packed_strides(shape, geometry[-1]))


def _set_up(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    first, second, _, which, _, *geometry = inputs
    _remember(ctx, which, first, second, _geometry_of(geometry))


def _backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(context, grad), *[None] * 8


for _device in ("CPU", "CUDA"):
    _library.impl("convolution", _compute, _device)
torch.library.register_fake("faltung::convolution", _fake, lib=_library)
torch.library.register_autograd(
    "faltung::convolution", _backward, setup_context=_set_up, lib=_library
)
