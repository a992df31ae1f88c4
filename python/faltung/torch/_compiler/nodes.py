"""Questions about the nodes of a functional graph of ATen operators."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from faltung.torch._compiler.devices import types_on
from faltung.torch._compiler.steps import Function

aten = torch.ops.aten
BATCH_NORMS = (
    aten._native_batch_norm_legit_no_training.default,
    aten._batch_norm_no_update.default,
    aten.native_batch_norm.default,
    aten.cudnn_batch_norm.default,
)

VIEWS = (aten.view.default, aten._unsafe_view.default)
_PLAIN_FUNCTIONS = {
    aten.relu.default: "relu",
    aten.silu.default: "silu",
    aten.hardswish.default: "hardswish",
    aten.sigmoid.default: "sigmoid",
    aten.hardsigmoid.default: "hardsigmoid",
}
_CLAMPS = (aten.hardtanh.default, aten.clamp.default, aten.clamp_min.default)


def arguments_of(node: Node) -> list[Any]:
    """All of them, in the order of the schema."""
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(one.name, one.default_value) for one in rest)]


def shape_of(node: Node) -> Any:
    return node.meta["val"].shape


def example_of(size: int | torch.SymInt) -> int:
    """0 for one that depends on data."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def example_bytes(node: Node) -> int:
    return int(math.prod(map(example_of, shape_of(node))) * type_of(node)[1].itemsize)


def type_of(node: Node) -> tuple[torch.device, torch.dtype]:
    return node.meta["val"].device, node.meta["val"].dtype


def are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(
        statically_known_true(a == b) for a, b in zip(first, second, strict=True)
    )


def is_empty(node: Node) -> bool:
    return any(statically_known_true(size == 0) for size in shape_of(node))


def is_taken(node: Any) -> bool:
    """Whether it is a tensor of a type that blocks have on its device."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    return isinstance(value, torch.Tensor) and value.dtype in types_on(value.device)


def is_weight_for(node: Any, image: Node) -> bool:
    return is_taken(node) and type_of(node)[0] == type_of(image)[0]


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_cast(node: Any) -> bool:
    """Whether it changes no more than the type, between two that blocks have."""
    is_copy = isinstance(node, Node) and node.target is aten._to_copy.default
    return is_copy and is_taken(node) and is_weight_for(node.args[0], node)


def is_plain_copy(node: Node) -> bool:
    """As a dropout leaves in eval mode."""
    return node.target is aten.clone.default and not node.kwargs


def is_exact_copy(node: Node) -> bool:
    if not is_cast(node):
        return node.target is aten.clone.default
    return type_of(node)[1] in (torch.float32, type_of(node.args[0])[1])


def order_with_axis_moved(node: Node, source: int, place: int) -> list[int]:
    order = list(range(len(shape_of(node))))
    order.insert(place % len(order), order.pop(source))
    return order


def moves_axis(node: Node, source: int, place: int) -> bool:
    if node.target not in (aten.permute.default, aten.transpose.int):
        return False
    rank = len(shape_of(node))
    order = list(range(rank))
    if node.target is aten.permute.default:
        order = [axis % rank for axis in node.args[1]]
    elif rank > 0:
        first, second = node.args[1:]
        order[first], order[second] = order[second], order[first]
    return rank > 1 and order == order_with_axis_moved(node, source, place)


def is_per_channel(weight: Node, image: Node, axis: int | None = 1) -> bool:
    """Whether it has a value for each position on that axis, if any, and varies along no other."""
    shape = shape_of(image)
    if not is_weight_for(weight, image) or len(shape_of(weight)) > len(shape):
        return False
    sizes = [*[1] * (len(shape) - len(shape_of(weight))), *shape_of(weight)]
    return are_equal(sizes, [size if at == axis else 1 for at, size in enumerate(shape)])


def module_name(node: Node) -> str:
    """Dynamo spells it as the expression that reaches the module."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    words = (
        paths[-1].translate(str.maketrans("[]'", "   ")).replace(".", " ").split() if paths else []
    )
    return ".".join(word for word in words[2:] if word != "_modules")


def function_of(node: Node) -> Function | None:
    if node.target in _PLAIN_FUNCTIONS:
        return Function(_PLAIN_FUNCTIONS[node.target])
    if node.target is aten.gelu.default:
        return Function("gelu" if arguments_of(node)[1] == "none" else "gelu_tanh")
    if node.target is aten.leaky_relu.default:
        slope = arguments_of(node)[1]
        has_plain_slope = isinstance(slope, int | float) and abs(slope) <= 1
        return Function("leaky_relu", float(slope)) if has_plain_slope else None
    if node.target in _CLAMPS:
        names = {(0, None): "relu", (0, 6): "relu6"}
        name = names.get((*arguments_of(node)[1:], None)[:2])
        return None if name is None else Function(name)
    return None


def activation_after(result: Node) -> tuple[Function, list[Node]] | None:
    """With its nodes, if nothing else reads `result`."""
    users = list(result.users)
    for gate, product in (users, users[::-1]) if len(users) == 2 else ():
        if (
            gate.target is aten.sigmoid.default
            and product.target is aten.mul.Tensor
            and only_user(gate) is product
        ):
            return Function("silu"), [gate, product]
    function = function_of(users[0]) if len(users) == 1 else None
    return None if function is None else (function, users)
