"""The gradients of norms and activations: one pass for the sums, and one that applies them."""

import operator
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from faltung.torch._compiler.convolutions import refusal_of_layer
from faltung.torch._compiler.devices import TRAITS
from faltung.torch._compiler.nodes import are_equal, arguments_of, aten, shape_of, type_of
from faltung.torch._compiler.steps import Function
from faltung.torch._compiler.training import norms
from faltung.torch._compiler.training.activations import gradient_of, has_derivative_at_result
from faltung.torch._compiler.training.copies import (
    earliest,
    earliest_like,
    is_like,
    lineage,
    origin,
    readers,
)
from faltung.torch._compiler.training.editor import Editor, results_of
from faltung.torch._compiler.training.images import SUMS, Image, Images, by_sample, has_one_pixel_of
from faltung.torch._compiler.training.norms import Norm, has_one_pixel, is_streamed
from faltung.torch._compiler.training.pooling import Pooling, Window
from faltung.torch._compiler.training.tasks import Task


@dataclass(frozen=True)
class _Activation:
    """The gradient of one, as it stands in the graph."""

    image: Image
    function: Function
    preactivation: Node | None


def may_take_gradient(dy: Node) -> bool:
    """Whether a convolution's backward pass writes it, and can as well go on with its epilogue."""
    if dy.target is not operator.getitem or dy.args[1] != 0:
        return False
    node = dy.args[0]
    if node.target is not aten.convolution_backward.default or refusal_of_gradient(node):
        return False
    stride, _, _, transposed, _, groups = node.args[4:10]
    # A strided one is best left to a launch for each phase. A depthwise one is bound by its own
    # arithmetic, and loses more than a pass takes.
    gains = (
        (transposed or set(stride) == {1}) and groups < shape_of(dy)[1] and not has_one_pixel(dy)
    )
    return gains and TRAITS[type_of(dy)[0].type].fuses_sums and len(readers(dy)) == 1


def refusal_of_gradient(node: Node) -> str | None:
    dy, x, w, _, *geometry, _ = node.args
    return refusal_of_layer([dy, x, w], geometry)


class Gradients:
    def __init__(self, editor: Editor, images: Images, pooling: Pooling) -> None:
        self._editor, self._images, self._pooling = editor, images, pooling
        self._activations: dict[Node, _Activation] = {}

    def visit(self, node: Node) -> None:
        if node.target in norms.BACKWARD and (norm := self._images.norm_of(node)):
            self._take_norm(node, norm)
        elif (found := gradient_of(node)) and (activation := self._activation(node, *found)):
            if activation.image.norm:
                self._activations[node] = activation
            elif is_like(node, activation.image.x):
                self._take_activation(node, activation)

    def _activation(self, node: Node, function: Function, reads_result: bool) -> _Activation | None:
        saved = node.args[1]
        image = self._images.find(saved)
        if image is None:
            x = origin(saved)
            is_convolved = (
                x.target is aten.convolution.default and is_like(x, node) and is_streamed(x)
            )
            is_argument = has_derivative_at_result(function) or not reads_result
            return _Activation(Image(x), function, None) if is_convolved and is_argument else None
        if image.gate or image.function != (function if reads_result else Function()):
            return None
        if image.addend is None:
            return _Activation(image, function, None)
        at = earliest_like(saved, image.x)
        is_argument = has_derivative_at_result(function) or not reads_result
        return _Activation(image, function, at) if at and is_argument else None

    def _like(self, node: Node, x: Node) -> Node:
        """The same gradient in the type and the shape of x."""
        if found := earliest_like(node, x):
            return found
        shaped = next((one for one in lineage(node) if are_equal(shape_of(one), shape_of(x))), None)
        shaped = shaped or self._editor.inline(lambda one, like: one.reshape(like.shape), node, x)
        return self._editor.cast(shaped, type_of(x)[1])

    def _spread(self, node: Any, x: Node) -> Node | None:
        """The floats of each sample and channel, if it is the gradient of their means."""
        if getattr(node, "target", None) is not aten.div.Scalar or not is_like(node, x):
            return None
        expanded, count = node.args
        if expanded.target is not aten.expand.default or not has_one_pixel_of(expanded.args[0], x):
            return None
        return by_sample(self._editor, expanded.args[0], count)

    def _terms_of(self, dy: Node, x: Node, reader: Node | None) -> dict[str, Node]:
        """As (dy + dy2) * gate + offset. Given a reader, a sum with another one stays whole."""
        dy = self._like(dy, x)
        if offset := self._spread(dy, x):
            return {"gate": offset}
        is_sum = dy.target is aten.add.Tensor and arguments_of(dy)[2] == 1
        if not is_sum or not all(is_like(one, x) for one in dy.args[:2]):
            return {"dy": dy}
        if reader is not None and readers(dy) != {reader}:
            return {"dy": dy}
        for first, second in (dy.args[:2], dy.args[1::-1]):
            if offset := self._spread(second, x):
                return {**self._gated(first, x), "offset": offset}
        return {"dy": earliest(dy.args[0]), "dy2": earliest(dy.args[1])}

    def _gated(self, node: Node, x: Node) -> dict[str, Node]:
        for dy, gate in (node.args, node.args[::-1]) if node.target is aten.mul.Tensor else ():
            if is_like(dy, x) and has_one_pixel_of(gate, x):
                return {
                    "dy": earliest(dy),
                    "gate": self._images.gates.get(earliest(gate)) or by_sample(self._editor, gate),
                }
        return {"dy": earliest(node)}

    def _take_activation(self, node: Node, activation: _Activation) -> None:
        """Without a norm, its sums are the gradient of the bias before it."""
        x = activation.image.x
        has_bias = any(
            one.target is aten.convolution_backward.default and 2 in results_of(one)
            for one in readers(node)
        )
        task = Task("gradient", results=("y", *SUMS * has_bias), activation=activation.function)
        results = self._editor.task(task, {"x": x, **self._terms_of(node.args[0], x, node)})
        node.replace_all_uses_with(results["y"])

    def _take_norm(self, node: Node, norm: Norm) -> None:
        editor, wanted = self._editor, results_of(node)
        needs_sums = not norm.is_frozen or set(wanted) != {0}
        pooled = self._first_pass_when_pooled(node, norm)
        if pooled:
            window, dy, sums = pooled
            function, operands = Function(), {"x": norm.x, "mean": norm.mean, "scale": norm.scale}
        else:
            function, operands, sums = self._first_pass(node, norm, needs_sums)
        results: list[Any] = [None] * 3
        if needs_sums:
            names = ("weight_gradient", "bias_gradient", "x_factor", "constant")
            task = Task(
                "terms",
                results=names,
                groups=norm.groups,
                adds_samples=norm.kind != "instance norm",
            )
            given = {**dict(zip(SUMS, sums, strict=True)), "table": norm.table}
            *results[1:], x_factor, constant = editor.task(
                task, given, editor.sizes_of(norm.x)
            ).values()
            operands |= {} if norm.is_frozen else {"x_factor": x_factor, "constant": constant}
        if 0 in wanted:
            if pooled:
                dx = window.gradient(editor, dy, list(filter(None, operands.values())))
            else:
                dx = editor.task(Task("input_gradient", activation=function), operands)["y"]
            results[0] = norms.reshaped_like(editor, dx, wanted[0])
        for place, old in wanted.items():
            editor.replace(old, results[place])

    def _first_pass_when_pooled(
        self, node: Node, norm: Norm
    ) -> tuple[Window, Node, list[Node]] | None:
        """Gives the gradient of the pooled values after the norm, and its sums."""
        source, function = origin(node.args[0]), Function()
        if (activation := self._activations.get(source)) and activation.image.norm is norm:
            source, function = origin(source.args[0]), activation.function
        window = self._pooling.windows.get(source)
        image = window.image if window else None
        if not window or not image or image.norm is not norm or image.function != function:
            return None
        groups = shape_of(norm.x)[1] if norm.groups else 0
        task = Task("gradient", results=("y", *SUMS), activation=function, groups=groups)
        operands = {**image.operands(), **self._terms_of(source.args[0], image.x, source)}
        dy, *sums = self._editor.task(task, operands).values()
        return window, dy, sums

    def _first_pass(
        self, node: Node, norm: Norm, needs_sums: bool
    ) -> tuple[Function, dict[str, Node | None], list[Node]]:
        """Gives the activation and the operands of the second, and the sums."""
        editor, x = self._editor, norm.x
        saved: dict[str, Node | None] = {"x": x, "mean": norm.mean, "scale": norm.scale}
        source = origin(node.args[0])
        activation = self._activations.get(source)
        if activation is None or activation.image.norm is not norm:
            activation, source = None, self._like(node.args[0], x)
        function = activation.function if activation else Function()
        users = list(source.users)
        is_given = source < norm.scale
        # Other readers of the gradient may come before this one.
        with editor.at(node) if is_given else editor.at(source, is_after=True):
            given, reader = (source.args[0], source) if activation else (source, None)
            operands = {
                **saved,
                **({"dy": source} if is_given else self._terms_of(given, x, reader)),
            }
            if activation:
                operands["preactivation"] = activation.preactivation
                operands["shift"] = None if activation.preactivation else norm.shift
            writes = _is_worth_writing(operands, source, node)
            names = ("y",) * writes + SUMS * needs_sums
            groups = shape_of(x)[1] if norm.groups else 0
            task = Task("gradient", results=names, activation=function, groups=groups)
            results = editor.task(task, operands) if names else {}
        sums = [results[name] for name in SUMS * needs_sums]
        if not writes:
            return function, operands, sums
        for user in users if is_like(source, x) else ():
            user.replace_input_with(source, results["y"])
        return Function(), {**saved, "dy": results["y"]}, sums


def _is_worth_writing(operands: dict[str, Node | None], source: Node, reader: Node) -> bool:
    """For the gradient after the activation, which the second pass can else compute again."""
    dy = operands.get("dy")
    if dy is not source and (
        readers(source) != {reader} or operands.get("dy2") or operands.get("preactivation")
    ):
        return True
    # It then costs nothing, in the place of the convolution's own result.
    is_plain = dy is not None and not operands.get("gate") and not operands.get("offset")
    return is_plain and dy is not None and may_take_gradient(dy)
