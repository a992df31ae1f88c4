"""Batch, instance and group norms. The engine sums over the image, and Inductor does what is left,
which is arithmetic on a few numbers for each channel."""

import math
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
from faltung.torch._compiler.training.tasks import Task
from faltung.torch._describe import refusal_of_device
from faltung.torch._engine import engine

_TRACKING = aten._native_batch_norm_legit_functional.default
_UNTRACKED = aten._native_batch_norm_legit.no_stats
_FROZEN = aten._native_batch_norm_legit_no_training.default
FORWARD = (_TRACKING, _UNTRACKED, _FROZEN, aten.native_group_norm.default)
BACKWARD = (aten.native_batch_norm_backward.default, aten.native_group_norm_backward.default)
OPERATORS = (*FORWARD, *BACKWARD)


def is_wide_image(node: Node) -> bool:
    """With channels to fill a vector, and more than one pixel."""
    if not is_taken(node) or not 3 <= len(shape := shape_of(node)) <= 5 or is_empty(node):
        return False
    if not isinstance(shape[1], int) or are_equal(shape[2:], [1] * len(shape[2:])):
        return False
    return shape[1] >= LEAST_CHANNELS_LAST and not refusal_of_device(*type_of(node), engine())


@dataclass(frozen=True)
class Norm:
    """z = (x - mean) * scale + shift. Those are floats for each channel, or each sample and channel."""

    kind: str
    x: Node
    groups: int
    """In each sample, or 0 for a batch norm."""
    is_frozen: bool
    mean: Node
    inverse_deviation: Node
    scale: Node
    shift: Node | None


def _terms_behind_a_mean(x: Tensor, groups: int) -> Any:
    return math.prod(x.shape[2:]) * (x.shape[1] // groups if groups else x.shape[0])


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    if values.dim() == 1:
        return values
    return values[:, :, None].expand(-1, -1, x.shape[1] // values.shape[1]).flatten(1).contiguous()


def _coefficients(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    is_flat: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """The inverse deviations of the groups, and then the fields of a Norm."""

    def floats(values: Tensor) -> Tensor:
        return (values.reshape(x.shape[:2]) if is_flat else values).float().contiguous()

    if is_flat:
        mean, variance = floats(mean), floats(variance)
    of_groups = torch.rsqrt(variance.float() + eps)
    inverse = _by_channel(of_groups, x)
    scale = inverse if weight is None else inverse * floats(weight)
    centre = _by_channel(mean.float().contiguous(), x)
    return of_groups, centre, inverse, scale, None if bias is None else floats(bias)


def _running(
    x: Tensor, groups: int, now: list[Tensor], before: list[Tensor], momentum: float
) -> list[Tensor]:
    # In a tensor, since a symbolic size would else be fixed.
    count = torch.scalar_tensor(_terms_behind_a_mean(x, groups), device=x.device)
    unbiased = [now[0], now[1] * (count / (count - 1))]
    pairs = zip(unbiased, before, strict=True)
    return [momentum * new.flatten() + (1 - momentum) * old.float() for new, old in pairs]


def _normalized(x: Tensor, mean: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    def spread(values: Tensor) -> Tensor:
        return values.reshape(*values.shape, *[1] * (x.dim() - 2))

    scaled = (x.float() - spread(mean)) * spread(scale)
    return scaled if shift is None else scaled + spread(shift)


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
    if not is_wide_image(x) or not all(is_weight_for(one, x) for one in tensors):
        return None
    if not all(isinstance(one, int | float) for one in (eps, rest[-1])) or (is_group and is_flat):
        return None
    if (is_frozen and node.target is not _FROZEN) or not _is_beside_a_convolution(node, x):
        return None
    task = Task("statistics", results=("mean", "variance"), groups=groups)
    statistics = running if is_frozen else list(editor.task(task, {"x": x}).values())
    inverse, *fields = editor.inline(_coefficients, x, *statistics, weight, bias, eps, is_flat)
    kind = "group norm" if is_group else "instance norm" if is_flat else "batch norm"
    norm = Norm(kind, x, groups, is_frozen, *fields)
    values = editor.inline(_normalized, x, norm.mean, norm.scale, norm.shift)
    results = [editor.cast(values, type_of(given)[1]), statistics[0], inverse]
    if node.target is _TRACKING:
        results += editor.inline(_running, x, groups, statistics, running, rest[-1])
    for place, old in results_of(node).items():
        # A frozen norm saves nothing. Its gradient is found by the first of its empty results.
        if place == 0 or not is_frozen:
            editor.replace(old, reshaped_like(editor, results[place], old))
    return norm, values


def saved_mean_of(node: Node) -> Any:
    """Of a norm's gradient."""
    return node.args[5 if node.target is aten.native_batch_norm_backward.default else 2]


def gradient_terms(
    x: Tensor,
    sums: Tensor,
    products: Tensor,
    inverse: Tensor,
    scale: Tensor,
    groups: int,
    adds_samples: bool,
) -> list[Tensor]:
    """The gradients of the weight and the bias, and the x_factor and the constant of that of x."""

    def of_group(values: Tensor) -> Tensor:
        if groups not in (0, x.shape[1]):
            values = _by_channel(values.unflatten(1, (groups, -1)).sum(2), x)
        return values / -_terms_behind_a_mean(x, groups)

    parameters = [
        one.sum(0) if adds_samples else one.flatten() for one in (products * inverse, sums)
    ]
    return [*parameters, of_group(scale * products) * inverse * inverse, of_group(scale * sums)]
