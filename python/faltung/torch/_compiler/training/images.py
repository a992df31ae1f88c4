"""Describes the tensors that follow from a norm or an activation, so that whatever reads one can
compute it from what the convolution wrote. Only the others are written out."""

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from faltung.torch._compiler.convolutions import refusal_of
from faltung.torch._compiler.nodes import are_equal, arguments_of, aten, is_taken, shape_of, type_of
from faltung.torch._compiler.steps import Function
from faltung.torch._compiler.training import norms
from faltung.torch._compiler.training.activations import (
    activation_of,
    gradient_of,
    has_derivative_at_result,
)
from faltung.torch._compiler.training.copies import (
    earliest,
    earliest_like,
    first_copies_like,
    is_like,
    lineage,
    origin,
    readers,
)
from faltung.torch._compiler.training.editor import Editor, results_of
from faltung.torch._compiler.training.norms import Norm, is_streamed
from faltung.torch._compiler.training.operator import TASK
from faltung.torch._compiler.training.tasks import Task

SUMS = ("sum", "product_sum")


class Image(NamedTuple):
    """function((x - mean) * scale + shift + addend * addend_scale) * gate"""

    x: Node
    norm: Norm | None = None
    shift: Node | None = None
    addend: Node | None = None
    addend_scale: Node | None = None
    function: Function = Function()
    gate: Node | None = None

    def is_linear(self) -> bool:
        return self.function == Function() and self.gate is None

    def operands(self) -> dict[str, Node | None]:
        """Of a NormPass."""
        norm = {"mean": self.norm.mean, "scale": self.norm.scale} if self.norm else {}
        rest = {name: getattr(self, name) for name in ("shift", "addend", "addend_scale", "gate")}
        return {"x": self.x, **norm, **rest}


def has_one_pixel_of(node: Any, image: Node) -> bool:
    shape = shape_of(image)
    is_there = is_taken(node) and type_of(node)[0] == type_of(image)[0]
    return is_there and are_equal(shape_of(node), [*shape[:2], *[1] * len(shape[2:])])


def by_sample(editor: Editor, pixel: Node, divisor: Any = 1) -> Node:
    """The floats of its samples and channels."""
    if isinstance(divisor, Node):
        floats: Node = editor.inline(
            lambda one, count: (one.flatten(1).float() / count).contiguous(), pixel, divisor
        )
        return floats
    return editor.cast_task(earliest(pixel), torch.float32, editor.sizes_of(pixel)[:2], 1 / divisor)


def is_over_space(node: Node) -> bool:
    """For a sum or a mean."""
    axes, rank = arguments_of(node)[1] or (), len(shape_of(node.args[0]))
    return rank > 2 and sorted(axis % rank for axis in axes) == list(range(2, rank))


class Images:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        # By the origins of their nodes.
        self._images: dict[Node, Image] = {}
        self._written: dict[Node, Node] = {}
        self._norms: dict[Node, Norm] = {}
        self.gates: dict[Node, Node] = {}
        """The floats that the forward pass has made of them."""
        self.epilogues: dict[Node, Function] = {}
        """The convolutions whose nodes stand for their activated results."""

    def find(self, node: Any) -> Image | None:
        """For a node of the image's shape that has been rounded to no type but the image's."""
        if not is_taken(node):
            return None
        nodes = lineage(node)
        image = self._images.get(nodes[-1])
        if image is None or not are_equal(shape_of(node), shape_of(image.x)):
            return None
        kept = {torch.float32, type_of(image.x)[1]}
        return image if kept.issuperset(type_of(one)[1] for one in nodes) else None

    def norm_of(self, gradient: Node) -> Norm | None:
        saved = norms.saved_mean_of(gradient)
        return self._norms.get(origin(saved)) if isinstance(saved, Node) else None

    def visit(self, node: Node) -> None:
        image = None
        if node.target in norms.FORWARD:
            self._take_norm(node)
        elif function := activation_of(node):
            image = self._activated(node, function)
        elif node.target is aten.add.Tensor and arguments_of(node)[2] == 1:
            image = self._with_addend(*node.args[:2]) or self._with_addend(*node.args[1::-1])
        elif node.target is aten.mul.Tensor:
            image = self._gated(*node.args) or self._gated(*node.args[::-1])
        elif node.target in (aten.mean.dim, aten.sum.dim_IntList) and is_over_space(node):
            self._take_sums(node)
        if image is not None:
            self.describe(node, image)

    def describe(self, node: Node, image: Image) -> None:
        """The task that would write it stands ready, and so follows all changes to its operands."""
        self._images[node] = image
        with self._editor.at(node, is_after=True):
            task = Task("activation", activation=image.function)
            self._written[node] = self._editor.task(task, image.operands())["y"]
        self._editor.kept.add(self._written[node])

    def _take_norm(self, node: Node) -> None:
        saved = results_of(node).get(1)
        users = list(saved.users) if saved else []
        taken = norms.take_forward(self._editor, node)
        if taken is None:
            return
        norm, values = taken
        self.describe(origin(values), Image(norm.x, norm, norm.shift))
        if norm.is_frozen and saved:
            self._norms[saved] = norm
        for user in users if not norm.is_frozen else ():
            mean = norms.saved_mean_of(user) if user.target in norms.BACKWARD else user
            self._norms[origin(mean)] = norm

    def _activated(self, node: Node, function: Function) -> Image | None:
        if image := self.find(node.args[0]):
            return image._replace(function=function) if image.is_linear() else None
        x = origin(node.args[0])
        if x.target is not aten.convolution.default or not is_like(x, node) or not is_streamed(x):
            return None
        if x in self.epilogues or earliest_like(node.args[0], x) is not x:
            return None
        others = readers(x) - {node}
        reads_argument = all(gradient_of(one) == (function, False) for one in others)
        if has_derivative_at_result(function) and reads_argument and not refusal_of(x):
            self.epilogues[x] = function
            node.replace_all_uses_with(x)
            return None
        return Image(x, function=function)

    def _with_addend(self, first: Any, second: Any) -> Image | None:
        image = self.find(first)
        if image is None or not image.is_linear() or image.addend or not is_taken(second):
            return None
        other = self.find(second)
        if (
            other
            and other.norm
            and other.is_linear()
            and not other.addend
            and is_like(other.x, image.x)
        ):
            shift = self._editor.call(
                aten.add.Tensor, other.norm.row(self._editor, "input_shift"), image.shift
            )
            return image._replace(shift=shift, addend=other.x, addend_scale=other.norm.scale)
        addend = (
            earliest_like(second, image.x) if are_equal(shape_of(second), shape_of(first)) else None
        )
        return None if addend is None else image._replace(addend=addend)

    def _gated(self, first: Any, gate: Any) -> Image | None:
        image = self.find(first)
        if image is None or image.gate or not has_one_pixel_of(gate, image.x):
            return None
        self.gates[earliest(gate)] = floats = by_sample(self._editor, gate)
        return image._replace(gate=floats)

    def _take_sums(self, node: Node) -> None:
        """As the mean of squeeze-excite, and the gradient of its gate."""
        image, dy = self.find(terms := node.args[0]), None
        if image is None and terms.target is aten.mul.Tensor and len(terms.users) == 1:
            for first, second in (terms.args, terms.args[::-1]):
                if (
                    (found := self.find(first))
                    and is_like(second, found.x)
                    and not self.find(second)
                ):
                    image, dy = found, earliest_like(second, found.x)
        if image is None or image.addend or not is_taken(node):
            return
        task = Task(
            "activation", results=SUMS, activation=image.function, groups=shape_of(image.x)[1]
        )
        sums = self._editor.task(task, {**image.operands(), "dy": dy})["sum"]
        pixels = math.prod(shape_of(image.x)[2:]) if node.target is aten.mean.dim else 1
        if not isinstance(pixels, int):
            sums, pixels = (
                self._editor.inline(lambda one, x: one / math.prod(x.shape[2:]), sums, image.x),
                1,
            )
        sizes = [*self._editor.sizes_of(sums), *[1] * (len(shape_of(node)) - 2)]
        node.replace_all_uses_with(
            self._editor.cast_task(sums, type_of(node)[1], sizes, 1 / pixels)
        )

    def write_out(self) -> None:
        """Those that a task reads. Inductor computes the others within whatever reads them."""
        for node, written in reversed(self._written.items()):
            copies = first_copies_like(node, written) if node.users else []
            self._editor.kept.remove(written)
            has_task = any(user.target is TASK for one in copies for user in one.users)
            if has_task or node in self._editor.read_whole:
                for one in copies:
                    one.replace_all_uses_with(written)
                    self._editor.remove_if_unused(one)
            self._editor.remove_if_unused(written)
