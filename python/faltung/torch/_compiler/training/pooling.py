"""Max pooling and its gradient, spelled out with slices. Inductor's own gradient gathers element by
element, and takes several times as long as the norm beside it."""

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
from faltung.torch._compiler.training.copies import earliest, origin
from faltung.torch._compiler.training.editor import Editor, results_of
from faltung.torch._compiler.training.norms import is_streamed

OPERATORS = (aten.max_pool2d_with_indices.default,)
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


def _pooled(x: Tensor, axes: Sequence[_Axis]) -> tuple[Tensor, Tensor]:
    """With each result's tap: as in PyTorch, that of the first largest value or the last NaN."""
    ends = [
        (one.padding, (one.outputs - 1) * one.stride + one.taps - one.size - one.padding)
        for one in axes
    ]
    padded = _padded(x.permute(0, 2, 3, 1), ends, -math.inf)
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
        best, taps = (
            values if best is None else torch.where(wins, values, best),
            torch.where(wins, tap, taps),
        )
    assert best is not None
    return best.permute(0, 3, 1, 2), taps.to(torch.int8)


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
    terms = []
    for steps in itertools.product(*(range(-(-one.taps // one.stride)) for one in axes)):
        row, column = (
            (_positions(one.size, at, dy) + one.padding) % one.stride + step * one.stride
            for at, (one, step) in enumerate(zip(axes, steps, strict=True))
        )
        own = torch.where(column < axes[1].taps, row * axes[1].taps + column, -1)
        has_won = _spread(taps, axes, steps) == own
        terms.append(torch.where(has_won, _spread(dy.permute(0, 2, 3, 1), axes, steps).float(), 0))
    return sum(terms[1:], terms[0]).to(dy.dtype).permute(0, 3, 1, 2)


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


def visit(editor: Editor, node: Node) -> None:
    if node.target not in OPERATORS or not is_streamed(x := node.args[0]):
        return
    results, axes = results_of(node), _axes_of(node)
    if axes is None or set(results) != {0, 1} or not TRAITS[type_of(x)[0].type].spells_out_pooling:
        return
    gradients = list(results[1].users)
    if any(one.target is not aten.max_pool2d_with_indices_backward.default for one in gradients):
        return
    y, taps = editor.inline(lambda one: _pooled(one, axes), earliest(x))
    # Inductor would else compute the image again under each tap, or save it and not the taps.
    editor.read_whole.add(origin(x))
    taps.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    results[0].replace_all_uses_with(y)
    for one in gradients:
        one.replace_all_uses_with(
            editor.inline_at(one, lambda dy, won: _gradient(dy, won, axes), one.args[0], taps)
        )
