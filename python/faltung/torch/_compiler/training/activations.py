"""Activations and their gradients among ATen's operators."""

from torch.fx import Node

from faltung.torch._compiler.nodes import arguments_of, aten, function_of
from faltung.torch._compiler.steps import Function

_PLAIN_GRADIENTS = {
    aten.silu_backward.default: "silu",
    aten.hardswish_backward.default: "hardswish",
    aten.hardsigmoid_backward.default: "hardsigmoid",
    aten.sigmoid_backward.default: "sigmoid",
}
_FUNCTIONS = (
    *(aten.relu.default, aten.silu.default, aten.gelu.default, aten.leaky_relu.default),
    *(
        aten.hardtanh.default,
        aten.hardswish.default,
        aten.hardsigmoid.default,
        aten.sigmoid.default,
    ),
)
# Inductor has lowerings for the two that are left out.
OPERATORS = [
    *(one for one in _FUNCTIONS if one not in (aten.relu.default, aten.sigmoid.default)),
    *_PLAIN_GRADIENTS,
    *(aten.threshold_backward.default, aten.gelu_backward.default),
    *(aten.leaky_relu_backward.default, aten.hardtanh_backward.default),
]


def activation_of(node: Node) -> Function | None:
    """Not a clamp, whose gradient at its limits is another."""
    return function_of(node) if node.target in _FUNCTIONS else None


def gradient_of(node: Node) -> tuple[Function, bool] | None:
    """Also says whether its second argument is the activation's result, and not its argument."""
    if node.target in _PLAIN_GRADIENTS:
        return Function(_PLAIN_GRADIENTS[node.target]), node.target is aten.sigmoid_backward.default
    if node.target not in OPERATORS or "backward" not in str(node.target):
        return None
    rest = arguments_of(node)[2:]
    if node.target is aten.gelu_backward.default:
        return Function("gelu" if rest == ["none"] else "gelu_tanh"), False
    if node.target is aten.leaky_relu_backward.default:
        is_plain = isinstance(rest[0], int | float) and abs(rest[0]) <= 1
        return (Function("leaky_relu", float(rest[0])), rest[1]) if is_plain else None
    if node.target is aten.threshold_backward.default:
        return (Function("relu"), True) if rest == [0] else None
    return (Function("relu6"), False) if rest == [0, 6] else None


def has_derivative_at_result(function: Function) -> bool:
    """Whether the derivative there is that at its argument."""
    return function.name in ("relu", "relu6") or (
        function.name == "leaky_relu" and function.slope >= 0
    )


def needs_exponential(function: Function) -> bool:
    return function.name in ("silu", "gelu", "gelu_tanh", "sigmoid")
