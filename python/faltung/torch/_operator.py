"""The three passes as one differentiable operator.

They are the partial derivatives of one trilinear form, so each one's gradients are the other two,
to any order. Plain eager calls go around PyTorch's dispatcher, which would double their host time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from faltung import _native
from faltung.torch._describe import Geometry, describe_pass, origin_of, packed_strides
from faltung.torch._engine import PYTORCH

_library = torch.library.Library("faltung", "DEF")
_library.define(
    "convolution(Tensor first, Tensor second, Tensor? bias, int which, SymInt[] shape, "
    "SymInt[] stride, SymInt[] before, SymInt[] after, SymInt[] dilation, SymInt groups, "
    "bool channels_last) -> Tensor"
)


def convolve(
    which: int,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    shape: tuple[int, ...],
    geometry: Geometry,
) -> Tensor:
    if not torch.compiler.is_compiling():
        result = _passes.call(first, second, bias, (which, shape, geometry))
        if result is not None:
            return result
    if forward_ad._current_level >= 0:
        return _convolve_duals(first, second, which, shape, *geometry)
    return torch.ops.faltung.convolution.default(first, second, bias, which, shape, *geometry)


def _convolve_duals(first: Tensor, second: Tensor, *arguments: Any) -> Tensor:
    """A backward pass under forward-mode differentiation, whose tangents the operator drops."""

    def operator(left: Tensor, right: Tensor) -> Tensor:
        return torch.ops.faltung.convolution.default(left, right, None, *arguments)

    first, first_tangent = forward_ad.unpack_dual(first)
    second, second_tangent = forward_ad.unpack_dual(second)
    terms = [] if first_tangent is None else [operator(first_tangent, second)]
    terms += [] if second_tangent is None else [operator(first, second_tangent)]
    result = operator(first, second)
    return forward_ad.make_dual(result, sum(terms)) if terms else result


def _is_asked_for(context: Any, place: int) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(context.next_functions[place][0]))
    except (AttributeError, RuntimeError):
        # It will not tell for a leaf that autograd.grad asks for, or while the backward is traced.
        return True


def _wanted(context: Any) -> Sequence[bool]:
    """For each input, whether it requires a gradient and this backward call asks for it."""
    needs: Sequence[bool] = context.needs_input_grad
    # This holds when the call names no inputs, and so asks for every gradient.
    if torch.autograd._is_checkpoint_valid():
        return needs
    return [needs[place] and _is_asked_for(context, place) for place in range(3)]


def _gradients(context: Any, *tensors: Any) -> list[Tensor | None]:
    """`tensors` are the two saved inputs and the result's gradient."""
    *routes, summed_axes = context.origin
    wanted = _wanted(context)
    to_inputs = [
        convolve(which, tensors[left], tensors[right], None, shape, geometry) if is_wanted else None
        for (left, right, (which, shape, geometry)), is_wanted in zip(routes, wanted, strict=False)
    ]
    return [*to_inputs, tensors[2].sum(summed_axes) if wanted[2] else None]


def _gradients_with_casts(
    context: Any, x: Tensor, w: Tensor | None, grad: Tensor
) -> list[Tensor | None]:
    if w is not None and torch.is_grad_enabled():
        # A higher order needs the cast in the graph. The master may have changed since.
        saved, w = w, context.master.to(dtype=w.dtype)
        w.detach().copy_(saved)
    return _gradients(context, x, w, grad)


class _Eager(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """Its forward comes from the extension, which needs its `apply` first."""

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(context, *context.saved_tensors, grad), None


class _EagerWithCasts(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """Casts the filter and the bias itself, since nodes of their own would take the host as long
    as the convolution does. Autograd casts the gradients back."""

    @staticmethod
    def forward(context: Any, x: Tensor, w: Tensor, bias: Tensor | None, description: Any) -> Any:
        context.master, dtype = w, x.dtype
        bias = None if bias is None else bias.to(dtype=dtype)
        return _node.forward(context, x, w.to(dtype=dtype), bias, description)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, w = context.saved_tensors
        return *_gradients_with_casts(context, x, w, grad), None


# Function.apply adds only what torch.func needs, which a shortcut never meets.
record = super(torch.autograd.Function, _Eager).apply
record_with_casts = super(torch.autograd.Function, _EagerWithCasts).apply
_passes = _native.EagerCallCache(PYTORCH, describe_pass, record)
_node = _native.Node(PYTORCH, _passes, _gradients)
_node_with_casts = _native.Node(PYTORCH, _passes, _gradients_with_casts)
_Eager.forward = _node.forward
# Eager autograd calls these. Compiled autograd traces `backward` instead, which must be Python.
_Eager._backward_cls.apply = lambda context, grad: _node.backward(context, grad)
_EagerWithCasts._backward_cls.apply = lambda context, grad: _node_with_casts.backward(context, grad)


def _geometry_of(fields: Sequence[Any]) -> Geometry:
    stride, before, after, dilation, groups, channels_last = fields
    return Geometry(
        tuple(stride), tuple(before), tuple(after), tuple(dilation), groups, channels_last
    )


def _compute(
    first: Tensor, second: Tensor, bias: Tensor | None, which: int, shape: list[int], *geometry: Any
) -> Tensor:
    result = _passes.compute(first, second, bias, (which, shape, _geometry_of(geometry)))
    if result is None:
        shapes = [tuple(one.shape) for one in (first, second, bias) if one is not None]
        raise ValueError(f"one of the tensors of shapes {shapes} has no memory, expected elements")
    return result


def _fake(
    first: Tensor, second: Tensor, bias: Tensor | None, which: int, shape: list[int], *geometry: Any
) -> Tensor:
    return first.new_empty_strided(shape, packed_strides(shape, geometry[-1]))


def _set_up(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    first, second, _, which, _, *geometry = inputs
    needs = ctx.needs_input_grad
    ctx.save_for_backward(first if needs[1] else None, second if needs[0] else None)
    ctx.origin = origin_of(which, first, second, _geometry_of(geometry))


def _backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(context, *context.saved_tensors, grad), *[None] * 8


for _device in ("CPU", "CUDA"):
    _library.impl("convolution", _compute, _device)
torch.library.register_fake("faltung::convolution", _fake, lib=_library)
torch.library.register_autograd(
    "faltung::convolution", _backward, setup_context=_set_up, lib=_library
)
