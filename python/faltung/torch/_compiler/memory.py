"""Gives each value of a chain its memory, for one set of input shapes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from faltung.torch._compiler.steps import Recipe

_ALIGNMENT = 256


class Place(NamedTuple):
    base: int
    """The inputs, then the outputs, and then the one buffer that all other values share."""
    offset: int = 0
    step: int = 0
    """The bytes from one sample to the next, in a step that takes them one by one."""


def _owners(recipe: Recipe, input_count: int, last_uses: dict[int, int]) -> list[int]:
    """For each value, the first one that lies in its memory. A residual is added in place."""
    owners = list(range(input_count))
    for at, step in enumerate(recipe.steps):
        image, residual = step.inputs[0], step.inputs[-1]
        is_in_place = (
            step.kind == "convolution"
            and input_count <= residual != image
            and last_uses[residual] == at
            and recipe.steps[residual - input_count].has_channels_last == step.has_channels_last
        )
        owners.append(owners[residual] if is_in_place else len(owners))
    return owners


def _lowest_gap(taken: Sequence[tuple[int, int]], size: int) -> int:
    start = 0
    for begin, end in sorted(taken):
        if begin - start >= size:
            break
        start = max(start, end)
    return start


def lay_out(
    recipe: Recipe, shapes: Sequence[Sequence[int]], element_bytes: int
) -> tuple[list[Place], int]:
    """The place of each value, and the bytes of the shared buffer."""
    input_count = len(shapes) - len(recipe.steps)
    last_uses = {value: at for at, step in enumerate(recipe.steps) for value in step.inputs}
    last_uses.update(dict.fromkeys(recipe.outputs, len(recipe.steps)))
    owners = _owners(recipe, input_count, last_uses)
    places = {value: Place(value) for value in range(input_count)}
    for at, value in enumerate(recipe.outputs):
        places[owners[value]] = Place(input_count + at)
    # The steps from the one that writes an owner's memory first to the one that reads it last.
    lives = {
        owner: (owner - input_count, last_uses.get(value, value - input_count))
        for value, owner in enumerate(owners)
        if owner not in places
    }
    ranges: dict[int, tuple[int, int]] = {}
    for owner, (first, _) in lives.items():
        size = -(-math.prod(shapes[owner]) * element_bytes // _ALIGNMENT) * _ALIGNMENT
        start = _lowest_gap([ranges[other] for other in ranges if lives[other][1] >= first], size)
        ranges[owner] = start, start + size
        places[owner] = Place(input_count + len(recipe.outputs), start)
    return [places[owner] for owner in owners], max((end for _, end in ranges.values()), default=0)
