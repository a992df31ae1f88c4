"""Recognises nearest upsampling, which PyTorch may already have turned into indexing."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from faltung.torch import _pytorch
from faltung.torch._compiler.nodes import are_equal, arguments_of, aten, example_of, shape_of

_MOST_FACTOR = 4


def value_on_example(node: Node, known: dict[Node, Any]) -> Any:
    """On a CPU, at the sizes of the example. Raises LookupError if it depends on another tensor."""
    if node not in known:
        example = node.meta.get("val")
        if isinstance(example, torch.SymInt | torch.SymFloat) and example.node.hint is not None:
            return example.node.hint
        if node.op != "call_function" or isinstance(example, torch.SymInt | torch.SymFloat):
            raise LookupError(node.name)
        arguments, named = map_arg(
            (node.args, node.kwargs), lambda one: value_on_example(one, known)
        )
        named = {name: "cpu" if name == "device" else one for name, one in named.items()}
        known[node] = node.target(*arguments, **named)
    return known[node]


def _repeats_pixels(index: Node, factors: Sequence[int]) -> bool:
    image = index.args[0]
    sizes = list(map(example_of, shape_of(image)[2:]))
    if 0 in sizes or list(index.args[1][:2]) != [None, None]:
        return False
    with _pytorch.with_real_tensors():
        expected = torch.arange(math.prod(sizes), device="cpu").view(1, 1, *sizes)
        try:
            found = value_on_example(index, {image: expected})
        except LookupError:
            return False
        for axis, factor in enumerate(factors, 2):
            expected = expected.repeat_interleave(factor, axis)
        return bool(torch.equal(found, expected))


def upsampling_of(node: Node) -> tuple[int, ...] | None:
    """The factor of each axis, if the node does no more than repeat its first argument's pixels."""
    is_index = node.target is aten._unsafe_index.Tensor
    if not is_index and not re.match(r"aten\._?upsample_nearest(_exact)?\dd\.", str(node.target)):
        return None
    before, after = shape_of(node.args[0])[2:], shape_of(node)[2:]
    factors = tuple(
        next((one for one in range(1, _MOST_FACTOR + 1) if are_equal([one * a], [b])), 0)
        for a, b in zip(before, after, strict=False)
    )
    if len(before) != len(after) or 0 in factors:
        return None
    # The sizes do not tell: a scale of 2.05 may give twice as many pixels, and other ones.
    if is_index:
        return factors if _repeats_pixels(node, factors) else None
    given = arguments_of(node)[2:]
    scales = tuple(given[0] if isinstance(given[0], list) else given)
    return factors if not any(scales) or scales == factors else None
