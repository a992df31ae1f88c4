"""Max pooling and its gradient, spelled out with slices. Inductor's own gradient gathers element by
element, and takes several times as long as the norm beside it.

A norm and a rising activation keep the order of a channel's values, or reverse it. So they can
follow the pooling, where they and their gradient's sums have fewer values to go through.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from faltung.torch._compiler.devices import TRAITS
from faltung.torch._compiler.nodes import arguments_of, aten, shape_of, type_of
from faltung.torch._compiler.training.activations import gradient_of, has_derivative_at_result
from faltung.torch._compiler.training.copies import earliest, is_like, origin, readers
from faltung.torch._compiler.training.editor import Editor, results_of
from faltung.torch._compiler.training.images import Image, Images
from faltung.torch._compiler.training.norms import is_streamed, normalized

OPERATORS = (aten.max_pool2d_with_indices.default,)
_GRADIENT = aten.max_pool2d_with_indices_backward.default
_MOST_TAPS = 9


class _Axis(NamedTuple):
    taps: int
    stride: int
    padding: int
    size: int
    outputs: int


def _padded(image: Tensor, amounts: Sequence[tuple[int, int]], value: float) -> Tensor:
    return F.pad(image, (0, 0, *amounts[1], *amounts[0]), value=value)


def _positions(count: int, axis: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device).view(-1, *[1] * (2 - axis))


def _by_channel(values: Tensor) -> Tensor:
    return values.reshape(-1, 1, 1, values.shape[-1])


def _pooled(x: Tensor, axes: Sequence[_Axis], scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """The values that are largest once scaled, and their taps. As in PyTorch, those are of the
    first among equals or of the last NaN."""
    image, sign = x.permute(0, 2, 3, 1), None
    if scale is not None:
        sign = torch.where(_by_channel(scale) < 0, -1, 1).to(x.dtype)
        image = image * sign
    ends = [
        (one.padding, (one.outputs - 1) * one.stride + one.taps - one.size - one.padding)
        for one in axes
    ]
    padded = _padded(image, ends, -math.inf)
    rows, columns = (
        [
            slice(tap, tap + (one.outputs - 1) * one.stride + 1, one.stride)
            for tap in range(one.taps)
        ]
        for one in axes
    )
    first = [
        (one.padding - _positions(one.outputs, at, x) * one.stride).clamp(min=0)
        for at, one in enumerate(axes)
    ]
    best, taps = None, first[0] * axes[1].taps + first[1]
    for tap, (row, column) in enumerate(itertools.product(rows, columns)):
        values = padded[:, row, column]
        wins = (values > (-math.inf if best is None else best)) | values.isnan()
        if scale is not None and best is not None:
            wins = wins & ((_by_channel(scale) != 0) | (best == -math.inf))
        best, taps = (
            values if best is None else torch.where(wins, values, best),
            torch.where(wins, tap, taps),
        )
    assert best is not None
    return (best if sign is None else best * sign).permute(0, 3, 1, 2), taps.to(torch.int8)


def _spread(pooled: Tensor, axes: Sequence[_Axis], steps: Sequence[int]) -> Tensor:
    """For each pixel, the value of the window that lies that many steps before its last."""
    counts = [(one.size + one.padding - 1) // one.stride + 1 for one in axes]
    ends = [
        (step, count - one.outputs - step)
        for one, step, count in zip(axes, steps, counts, strict=True)
    ]
    image = _padded(pooled, ends, 0)[:, :, None, :, None]
    image = image.expand(-1, -1, axes[0].stride, -1, axes[1].stride, -1).flatten(3, 4).flatten(1, 2)
    rows, columns = (slice(one.padding, one.padding + one.size) for one in axes)
    return image[:, rows, columns]


def _gradient(dy: Tensor, taps: Tensor, axes: Sequence[_Axis]) -> Tensor:
    """In f32, with the channels as the last axis."""
    terms = []
    for steps in itertools.product(*(range(-(-one.taps // one.stride)) for one in axes)):
        row, column = (
            (_positions(one.size, at, dy) + one.padding) % one.stride + step * one.stride
            for at, (one, step) in enumerate(zip(axes, steps, strict=True))
        )
        own = torch.where(column < axes[1].taps, row * axes[1].taps + column, -1)
        has_won = _spread(taps, axes, steps) == own
        terms.append(torch.where(has_won, _spread(dy.permute(0, 2, 3, 1), axes, steps).float(), 0))
    return sum(terms[1:], terms[0])


def _axes_of(node: Node) -> list[_Axis] | None:
    x, taps, stride, padding, dilation, _ = arguments_of(node)
    lists = [
        [one] if isinstance(one, int) else list(one)
        for one in (taps, stride or taps, padding, dilation)
    ]
    taps, stride, padding, dilation = (one * (2 // len(one)) for one in lists)
    sizes = shape_of(x)[2:], node.meta["val"][0].shape[2:]
    axes = [_Axis(*numbers) for numbers in zip(taps, stride, padding, *sizes, strict=False)]
    is_plain = len(axes) == 2 and all(isinstance(number, int) for one in axes for number in one)
    return axes if is_plain and dilation == [1, 1] and math.prod(taps) <= _MOST_TAPS else None


class Window(NamedTuple):
    axes: Sequence[_Axis]
    taps: Node
    image: Image | None
    """The result, where the norm before it has moved after it."""

    def gradient(self, editor: Editor, dy: Node, terms: Sequence[Node] = ()) -> Node:
        """Or that of the norm's input, given its x, mean, scale, x_factor and constant."""

        def formula(dy: Tensor, taps: Tensor, terms: Sequence[Tensor]) -> Tensor:
            dx = _gradient(dy, taps, self.axes)
            if terms:
                x = terms[0].permute(0, 2, 3, 1).float()
                mean, scale, x_factor, constant = map(_by_channel, terms[1:])
                dx = dx * scale + (x - mean) * x_factor + constant
            return dx.to(dy.dtype).permute(0, 3, 1, 2)

        dx: Node = editor.inline(formula, dy, self.taps, list(terms))
        return dx


class Pooling:
    def __init__(self, editor: Editor, images: Images) -> None:
        self._editor, self._images = editor, images
        self.windows: dict[Node, Window] = {}
        """By the nodes of their gradients."""

    def visit(self, node: Node) -> None:
        if node.target not in OPERATORS or not is_streamed(x := node.args[0]):
            return
        editor, results, axes = self._editor, results_of(node), _axes_of(node)
        is_spelled = TRAITS[type_of(x)[0].type].spells_out_pooling
        if axes is None or set(results) != {0, 1} or not is_spelled:
            return
        gradients = list(results[1].users)
        if any(one.target is not _GRADIENT for one in gradients):
            return
        image = self._movable_image(node, gradients)
        if image and image.norm:
            values, taps = editor.inline(_pooled, image.x, axes, image.norm.scale)
            y = self._activated(origin(x), image := image._replace(x=values))
        else:
            y, taps = editor.inline(_pooled, earliest(x), axes, None)
            # Inductor would else compute the image again under each tap, or save it.
            editor.read_whole.add(origin(x))
        taps.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        results[0].replace_all_uses_with(y)
        self.windows |= dict.fromkeys(gradients, Window(axes, taps, image))

    def _movable_image(self, node: Node, gradients: Sequence[Node]) -> Image | None:
        x = node.args[0]
        image = self._images.find(x)
        if not image or not image.norm or image.addend or image.gate or not is_like(x, image.x):
            return None
        # Its own statistics make a norm's whole channel NaN if any value is not finite.
        if image.norm.is_frozen or image.x is not image.norm.x:
            return None
        is_rising = image.is_linear() or has_derivative_at_result(image.function)
        others = readers(origin(x)) - {node, *gradients}
        return image if is_rising and all(map(gradient_of, others)) else None

    def _activated(self, former: Node, image: Image) -> Node:
        editor, norm = self._editor, image.norm
        assert norm is not None
        y = editor.inline(normalized, image.x, norm.mean, norm.scale, norm.shift)
        if not image.is_linear():
            y = editor.call(former.target, y, *former.args[1:], **former.kwargs)
        rounded = editor.cast(y, type_of(image.x)[1])
        self._images.describe(origin(y), image)
        return rounded

    def spell_out_gradients(self) -> None:
        """Those that no norm has taken in."""
        for node, window in self.windows.items():
            with self._editor.at(node):
                node.replace_all_uses_with(window.gradient(self._editor, node.args[0]))
