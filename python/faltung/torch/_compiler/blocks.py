"""Finds blocks in a functional graph of ATen operators. It knows no module and no model."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from faltung.torch._compiler.steps import LEAST_CHANNELS_LAST, Function, Step
from faltung.torch._geometry import Geometry

aten = torch.ops.aten

_PLAIN_FUNCTIONS = {
    aten.relu.default: "relu",
    aten.silu.default: "silu",
    aten.hardswish.default: "hardswish",
    aten.sigmoid.default: "sigmoid",
    aten.hardsigmoid.default: "hardsigmoid",
}
_CLAMPS = (aten.hardtanh.default, aten.clamp.default, aten.clamp_min.default)
_ARITHMETIC = {
    getattr(getattr(aten, kind), overload): kind
    for kind in ("add", "sub", "mul", "div")
    for overload in ("Tensor", "Scalar")
}
_NORMS = (
    aten._native_batch_norm_legit_no_training.default,
    aten._batch_norm_no_update.default,
    aten.native_batch_norm.default,
)


@dataclass
class Block:
    """Its step still lacks the numbers of values and weights, for which it has nodes."""

    step: Step
    inputs: list[Node]
    nodes: list[Node]
    """Those that it replaces. The last gives its result."""
    filter: Node | None = None
    bias: Node | None = None
    affines: list[tuple[str, Sequence[Node | float | None]]] = field(default_factory=list)


def _arguments(node: Node) -> list[Any]:
    """All of them, in the order of the schema."""
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(one.name, one.default_value) for one in rest)]


def _shape(node: Node) -> Any:
    return node.meta["val"].shape


def _are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(
        statically_known_true(a == b) for a, b in zip(first, second, strict=True)
    )


def _is_taken(node: Any) -> bool:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return isinstance(value, torch.Tensor) and value.is_cpu and value.dtype is torch.float32


def _only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def module_name(node: Node) -> str:
    """Dynamo spells it as the expression that reaches the module."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    words = (
        paths[-1].translate(str.maketrans("[]'", "   ")).replace(".", " ").split() if paths else []
    )
    return ".".join(word for word in words[2:] if word != "_modules")


def _function_of(node: Node) -> Function | None:
    if node.target in _PLAIN_FUNCTIONS:
        return Function(_PLAIN_FUNCTIONS[node.target])
    if node.target is aten.gelu.default:
        return Function("gelu" if _arguments(node)[1] == "none" else "gelu_tanh")
    if node.target is aten.leaky_relu.default:
        slope = _arguments(node)[1]
        is_taken = isinstance(slope, int | float) and abs(slope) <= 1
        return Function("leaky_relu", float(slope)) if is_taken else None
    if node.target in _CLAMPS:
        names = {(0, None): "relu", (0, 6): "relu6"}
        name = names.get((*_arguments(node)[1:], None)[:2])
        return None if name is None else Function(name)
    return None


def _is_per_channel(term: Any, result: Node) -> bool:
    if not isinstance(term, Node):
        return isinstance(term, int | float) and 0 < abs(term) < 1e30
    shape = _shape(result)
    if not _is_taken(term) or len(_shape(term)) > len(shape):
        return False
    sizes = [*[1] * (len(shape) - len(_shape(term))), *_shape(term)]
    ones = [1] * len(shape)
    return _are_equal(sizes, ones) or _are_equal(sizes, [1, shape[1], *ones[2:]])


class _Matcher:
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.refusals: dict[str, list[str]] = {}
        self._claimed: set[Node] = set()
        self._results: set[Node] = set()

    def visit(self, node: Node) -> None:
        block = None
        if node in self._claimed:
            return
        if node.target is aten.convolution.default:
            if reason := _refusal(node):
                self.refusals.setdefault(reason, []).append(module_name(node))
            else:
                block = self._convolution(node)
        elif node.target in (aten.mean.dim, aten._adaptive_avg_pool2d.default):
            block = self._mean(node)
        elif node.target is aten.mul.Tensor:
            block = self._gate(node, *node.args) or self._gate(node, *node.args[::-1])
        if block is not None:
            is_wide = _shape(node)[1] >= LEAST_CHANNELS_LAST
            block.step = block.step._replace(has_channels_last=bool(is_wide))
            self.blocks.append(block)
            self._claimed.update(block.nodes)
            self._results.add(block.nodes[-1])

    def _mean(self, node: Node) -> Block | None:
        image = node.args[0]
        if image not in self._results or not _is_taken(node):
            return None
        shape = _shape(image)
        if not _are_equal(_shape(node), [*shape[:2], *[1] * len(shape[2:])]):
            return None
        return Block(Step("mean", module_name(node), ()), [image], [node])

    def _gate(self, node: Node, image: Any, gate: Any) -> Block | None:
        if image not in self._results or gate not in self._results:
            return None
        shape = _shape(image)
        if not _are_equal(_shape(gate), [*shape[:2], *[1] * len(shape[2:])]):
            return None
        return Block(Step("gate", module_name(node), ()), [image, gate], [node])

    def _convolution(self, node: Node) -> Block:
        x, w, bias, *rest = _arguments(node)
        geometry = Geometry.of(len(_shape(x)) - 2, rest)
        step = Step("convolution", module_name(node), (), True, geometry, geometry.padding)
        block = Block(step, [x], [node], w, bias)
        self._take_padding(block)
        self._take_prologue(block)
        while (user := _only_user(block.nodes[-1])) is not None and user not in self._claimed:
            if not (_take_norm(block, user) or self._take_arithmetic(block, user)):
                break
        self._take_activation(block)
        return block

    def _is_free(self, node: Node) -> bool:
        return node not in self._claimed and _only_user(node) is not None

    def _take_padding(self, block: Block) -> None:
        node, step = block.inputs[0], block.step
        if node.target is not aten.constant_pad_nd.default or not self._is_free(node):
            return
        image, amounts, value = _arguments(node)
        axes = len(step.padding_after)
        amounts = [*amounts, *[0] * (2 * axes - len(amounts))]
        is_plain = all(isinstance(one, int) and one >= 0 for one in amounts)
        if value != 0 or len(amounts) > 2 * axes or not is_plain or step.geometry.transposed:
            return
        before, after = (
            tuple(map(operator.add, step.padding_after, amounts[side::2][::-1])) for side in (0, 1)
        )
        if _is_empty(image) or node in (block.filter, block.bias):
            return
        block.step = step._replace(
            geometry=step.geometry._replace(padding=before), padding_after=after
        )
        block.inputs[0] = image
        block.nodes.insert(0, node)

    def _take_prologue(self, block: Block) -> None:
        node = block.inputs[0]
        function = _function_of(node) if self._is_free(node) else None
        # After any other operator, Inductor applies it on the way.
        if function and node.args[0] in self._results and node not in (block.filter, block.bias):
            block.step = block.step._replace(prologue=function)
            block.inputs[0] = node.args[0]
            block.nodes.insert(0, node)

    def _take_arithmetic(self, block: Block, user: Node) -> bool:
        result = block.nodes[-1]
        if user.target is aten.clone.default and not user.kwargs:
            block.nodes.append(user)
            return True
        kind = _ARITHMETIC.get(user.target)
        if kind is None or not _is_taken(user) or _arguments(user)[2:] not in ([], [1]):
            return False
        first, term = user.args[:2]
        if first is not result and kind in ("add", "mul"):
            first, term = term, first
        if first is not result or term is result:
            return False
        has_residual = len(block.inputs) > 1
        is_alike = _is_taken(term) and _are_equal(_shape(term), _shape(result))
        if kind in ("add", "sub") and is_alike and not has_residual:
            block.inputs.append(term)
            block.step = block.step._replace(beta=1.0 if kind == "add" else -1.0)
        elif term in self._results or not _is_per_channel(term, result):
            return False
        elif has_residual and kind in ("mul", "div"):
            if isinstance(term, Node):
                return False
            block.affines.append((kind, [float(term)]))
            factor = term if kind == "mul" else 1 / term
            block.step = block.step._replace(beta=block.step.beta * factor)
        else:
            block.affines.append((kind, [term if isinstance(term, Node) else float(term)]))
        block.nodes.append(user)
        return True

    def _take_activation(self, block: Block) -> None:
        result = block.nodes[-1]
        users = list(result.users)
        function = _function_of(users[0]) if len(users) == 1 else None
        for gate, product in (users, users[::-1]) if len(users) == 2 else ():
            if (
                gate.target is aten.sigmoid.default
                and product.target is aten.mul.Tensor
                and _only_user(gate) is product
            ):
                function, users = Function("silu"), [gate, product]
        if function is not None and self._claimed.isdisjoint(users):
            block.step = block.step._replace(activation=function)
            block.nodes += users


def _take_norm(block: Block, user: Node) -> bool:
    if user.target not in _NORMS or len(block.inputs) > 1:
        return False
    x, weight, bias, mean, variance, *training, _, eps = _arguments(user)
    item = _only_user(user)
    terms = [mean, variance, weight, bias]
    if item is None or item.args[1] != 0 or x is not block.nodes[-1] or not isinstance(eps, float):
        return False
    if any(training) or mean is None or not all(term is None or _is_taken(term) for term in terms):
        return False
    block.affines.append(("norm", [*terms, eps]))
    block.nodes += [user, item]
    return True


def _is_empty(node: Node) -> bool:
    return any(statically_known_true(size == 0) for size in _shape(node))


def _refusal(node: Node) -> str:
    x, w, bias, *rest = _arguments(node)
    tensors = [one for one in (x, w, bias, node) if one is not None]
    if not all(map(_is_taken, tensors)):
        value = node.meta["val"]
        return f"it is {value.dtype} on {value.device}, and blocks are float32 on a CPU"
    if any(map(_is_empty, tensors)):
        return "a tensor is empty"
    if (precision := torch.backends.mkldnn.conv.fp32_precision) in ("bf16", "tf32"):
        return f"oneDNN may compute in {precision}, which Faltung does not"
    numbers = [one for value in rest for one in (value if isinstance(value, list) else [value])]
    if not all(isinstance(one, int) for one in numbers):
        return "its stride, padding or groups depend on a size"
    return ""


def find_blocks(graph: Graph) -> tuple[list[Block], dict[str, list[str]]]:
    """Also gives, for each reason, the modules whose convolutions are in no block."""
    matcher = _Matcher()
    for node in graph.nodes:
        matcher.visit(node)
    return matcher.blocks, matcher.refusals
