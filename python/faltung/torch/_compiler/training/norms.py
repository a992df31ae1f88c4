"""Batch, instance and group norms: their statistics, their tables and their running statistics."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from faltung.torch._compiler.nodes import (
    are_equal,
    arguments_of,
    aten,
    is_empty,
    is_taken,
    is_weight_for,
    shape_of,
    type_of,
)
from faltung.torch._compiler.steps import LEAST_CHANNELS_LAST
from faltung.torch._compiler.training.copies import exact_lineage, origin, readers
from faltung.torch._compiler.training.editor import Editor, results_of
from faltung.torch._compiler.training.tasks import TABLE_ROWS, Task
from faltung.torch._describe import refusal_of_device
from faltung.torch._engine import engine

_TRACKING = aten._native_batch_norm_legit_functional.default
_UNTRACKED = aten._native_batch_norm_legit.no_stats
_FROZEN = aten._native_batch_norm_legit_no_training.default
FORWARD = (_TRACKING, _UNTRACKED, _FROZEN, aten.native_group_norm.default)
BACKWARD = (aten.native_batch_norm_backward.default, aten.native_group_norm_backward.default)
OPERATORS = (*FORWARD, *BACKWARD)


def has_one_pixel(node: Node) -> bool:
    return are_equal(shape_of(node)[2:], [1] * len(shape_of(node)[2:]))


def is_streamed(node: Node) -> bool:
    """Whether it is an image with channels to fill a vector, or with one pixel and so no layout."""
    if not is_taken(node) or not 3 <= len(shape := shape_of(node)) <= 5 or is_empty(node):
        return False
    is_wide = isinstance(shape[1], int) and (shape[1] >= LEAST_CHANNELS_LAST or has_one_pixel(node))
    return is_wide and not refusal_of_device(*type_of(node), engine())


@dataclass(frozen=True)
class Norm:
    """z = (x - mean) * scale + shift. Those are floats by channel, or by sample and channel."""

    kind: str
    x: Node
    groups: int
    """In each sample, or 0 for a batch norm."""
    is_frozen: bool
    table: Node
    mean: Node
    scale: Node
    shift: Node

    def row(self, editor: Editor, name: str) -> Node:
        return _row_of(editor, self.table, name)


def _row_of(editor: Editor, table: Node, name: str) -> Node:
    return editor.call(aten.select.int, table, 0, TABLE_ROWS.index(name))


def _parameter(editor: Editor, node: Node | None, x: Node, is_flat: bool) -> Node | None:
    """An instance norm has them for each sample, as a rule by repeating them."""
    if node is None or not is_flat:
        return node
    if node.target is aten.repeat.default and are_equal(shape_of(node.args[0]), shape_of(x)[1:2]):
        source: Node = node.args[0]
        return source
    return editor.call(
        aten.view.default, editor.inline(Tensor.contiguous, node), [-1, shape_of(x)[1]]
    )


def _running(now: list[Tensor], before: list[Tensor], momentum: float) -> list[Tensor]:
    pairs = zip(now, before, strict=True)
    return [
        torch.add(old.float() * (1 - momentum), new.flatten(), alpha=momentum) for new, old in pairs
    ]


def normalized(x: Tensor, mean: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    def spread(values: Tensor) -> Tensor:
        return values.reshape(*values.shape, *[1] * (x.dim() - 2))

    return (x.float() - spread(mean)) * spread(scale) + spread(shift)


def _image_under(node: Node) -> tuple[Node, bool]:
    """Also says whether the node is flat: an instance norm is a batch norm of one sample, which has
    the channels of all."""
    shape = shape_of(node)
    for one in reversed(exact_lineage(node)):
        own = shape_of(one)
        if are_equal(own, shape):
            return one, False
        if len(own) > 2 and are_equal([1, own[0] * own[1], *own[2:]], shape):
            return one, True
    return node, False


def _is_beside_a_convolution(node: Node, x: Node) -> bool:
    near, nodes = {origin(x)}, set(results_of(node).values())
    for _ in range(3):
        nodes = {reader for one in nodes for reader in readers(one)}
        near |= nodes
    return any(one.target is aten.convolution.default for one in near)


def reshaped_like(editor: Editor, node: Node, other: Node) -> Node:
    shape = shape_of(other)
    if are_equal(shape_of(node), shape):
        return node
    # At most one size is unknown here, or else it is an image of which only the first two change.
    fixed = [size if isinstance(size, int) else -1 for size in shape]
    if len(shape) < 3:
        reshaped: Node = editor.inline(torch.reshape, node, fixed)
    else:
        reshaped = editor.inline(lambda image: image.flatten(0, 1).unsqueeze(0), node)
    return reshaped


def take_forward(editor: Editor, node: Node) -> tuple[Norm, Node] | None:
    """Replaces a norm's results. Gives it with the new node that has its values."""
    given, weight, bias, *rest, eps = arguments_of(node)
    is_group = node.target is aten.native_group_norm.default
    is_frozen = node.target is _FROZEN or (not is_group and not rest[-2])
    running = rest[:2] if node.target in (_TRACKING, _FROZEN) else []
    x, is_flat = _image_under(given) if is_taken(given) else (given, False)
    groups = rest[-1] if is_group else shape_of(x)[1] if is_flat else 0
    tensors = [one for one in (weight, bias, *running) if one is not None]
    if not is_streamed(x) or not all(is_weight_for(one, x) for one in tensors):
        return None
    if (
        not all(isinstance(one, int | float) for one in (eps, rest[-1]))
        or (is_group and is_flat)
        or eps < 0
    ):
        return None
    if (is_frozen and node.target is not _FROZEN) or not _is_beside_a_convolution(node, x):
        return None
    if is_frozen:
        mean, variance = (editor.cast(one, torch.float32) for one in running)
    else:
        mean, variance = editor.task(
            Task("statistics", results=("mean", "variance"), groups=groups), {"x": x}
        ).values()
    weight, bias = (_parameter(editor, one, x, is_flat) for one in (weight, bias))
    operands = {"mean": mean, "variance": variance, "weight": weight, "bias": bias}
    table = editor.task(
        Task("table", results=("table",), groups=groups, number=eps), operands, editor.sizes_of(x)
    )["table"]
    kind = "group norm" if is_group else "instance norm" if is_flat else "batch norm"
    norm = Norm(
        kind,
        x,
        groups,
        is_frozen,
        table,
        *(_row_of(editor, table, name) for name in TABLE_ROWS[:3]),
    )
    values = editor.inline(normalized, x, norm.mean, norm.scale, norm.shift)
    inverse = editor.inline(lambda variances: torch.rsqrt(variances + eps), variance)
    results = [editor.cast(values, type_of(given)[1]), mean, inverse]
    if node.target is _TRACKING:
        now = [norm.mean, norm.row(editor, "unbiased_variance")]
        results += editor.inline(_running, now, running, rest[-1])
    for place, old in results_of(node).items():
        # A frozen norm saves nothing. Its gradient is found by the first of its empty results.
        if place == 0 or not is_frozen:
            editor.replace(old, reshaped_like(editor, results[place], old))
    return norm, values


def saved_mean_of(node: Node) -> Any:
    """Of a norm's gradient."""
    return node.args[5 if node.target is aten.native_batch_norm_backward.default else 2]
