"""Recognises `F.pad`, whose circular mode PyTorch spells as copies between slices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from faltung.torch import _pytorch
from faltung.torch._compiler.nodes import arguments_of, aten, shape_of
from faltung.torch._compiler.upsampling import value_on_example

_MODES = {
    getattr(aten, f"{name}_pad{axes}d").default: mode
    for name, mode in (("reflection", "reflect"), ("replication", "replicate"))
    for axes in (1, 2, 3)
}
PADDINGS = (aten.constant_pad_nd.default, *_MODES)
_SLICE_COPIES = (aten.slice.Tensor, aten.slice_scatter.default, aten.copy.default)
_EMPTIES = (aten.new_empty.default, aten.empty.memory_format)


class Padding(NamedTuple):
    mode: str
    image: Node
    amounts: Sequence[Any]
    """As `F.pad` takes them."""
    nodes: list[Node]


def _circular_padding_of(node: Node) -> Padding | None:
    """It runs the copies on an image of distinct numbers."""
    nodes, sources, waiting = {node}, set(), [node]
    while waiting:
        one = waiting.pop()
        if one.target in _EMPTIES:
            continue
        for source in one.all_input_nodes:
            is_own = source.target in (*_SLICE_COPIES, *_EMPTIES)
            # The image may be a slice too, but of no memory that is made here.
            if is_own and not (one.target is aten.copy.default and _is_given(source)):
                waiting += [] if source in nodes else [source]
                nodes.add(source)
            else:
                sources.add(source)
    if len(sources) != 1 or not all(nodes.issuperset(one.users) for one in nodes - {node}):
        return None
    (image,) = sources
    inner, outer = (tuple(getattr(one.meta.get("val"), "shape", ())) for one in (image, node))
    if not all(isinstance(size, int) and size > 0 for size in (*inner, *outer)):
        return None
    if len(inner) != len(outer) or inner[:2] != outer[:2]:
        return None
    amounts = _circular_amounts(node, image, nodes)
    return None if amounts is None else Padding("circular", image, amounts, sorted(nodes))


def _is_given(node: Node) -> bool:
    while node.target in _SLICE_COPIES:
        node = node.args[0]
    return node.target not in _EMPTIES


def _circular_amounts(node: Node, image: Node, nodes: set[Node]) -> list[int] | None:
    inner, outer = shape_of(image)[2:], shape_of(node)[2:]
    cuts = (one for one in nodes if one.target in _SLICE_COPIES[:2])
    if any(arguments_of(one)[-4] % len(shape_of(node)) < 2 for one in cuts):
        return None
    with _pytorch.with_real_tensors():
        numbers = torch.arange(inner.numel(), device="cpu").view(1, 1, *inner)
        known = {
            one: numbers.new_full((1, 1, *shape_of(one)[2:]), -1)
            for one in nodes
            if one.target in _EMPTIES
        }
        found = value_on_example(node, {**known, image: numbers})[0, 0]
        # The first number tells where the image starts, but for a whole turn.
        corner = torch.unravel_index(found.flatten()[0].clamp(min=0), inner)
        amounts: list[int] = []
        for size, padded, first in zip(inner, outer, map(int, corner), strict=True):
            before = max(-first % size, padded - 2 * size)
            amounts[:0] = [before, padded - size - before]
        if min(amounts) < 0 or any(one > inner[-1 - at // 2] for at, one in enumerate(amounts)):
            return None
        expected = torch.nn.functional.pad(numbers, amounts, "circular")[0, 0]
        return amounts if torch.equal(found, expected) else None


def padding_of(node: Node) -> Padding | None:
    if node.target in _MODES:
        return Padding(_MODES[node.target], node.args[0], node.args[1], [node])
    if node.target is aten.constant_pad_nd.default:
        image, amounts, value = arguments_of(node)
        return Padding("zeros", image, amounts, [node]) if value == 0 else None
    return _circular_padding_of(node) if node.target is aten.slice_scatter.default else None
