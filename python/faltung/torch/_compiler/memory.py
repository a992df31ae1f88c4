"""Gives each value of a chain its memory, for one set of input shapes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from faltung.torch._compiler.steps import Recipe

_ALIGNMENT = 256
# What a step's tensors may take of the cache that the cores share.
_BYTES_PER_THREAD = 4 << 20


class Place(NamedTuple):
    base: int
    """The inputs, then the outputs, and then the one buffer that all other values share."""
    offset: int = 0
    slice_step: int = 0
    """The bytes to the next slice of the batch."""


class Slicing(NamedTuple):
    """The steps that take the batch in slices, so that their tensors stay in the cache."""

    steps: range
    slices: int

    def of(self, step: int) -> int:
        return self.slices if step in self.steps else 1


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def choose_slicing(
    recipe: Recipe, shapes: Sequence[Sequence[int]], element_bytes: int, threads: int
) -> Slicing:
    batch, room = shapes[0][0], threads * _BYTES_PER_THREAD
    sizes = [
        sum(math.prod(shapes[value]) for value in (step.inputs[0], result)) * element_bytes
        for result, step in enumerate(recipe.steps, len(shapes) - len(recipe.steps))
    ]
    large = [at for at, size in enumerate(sizes) if size > 2 * room]
    if len(large) < 2 or any(shape[0] != batch for shape in shapes):
        return Slicing(range(0), 1)
    most_samples = max(1, room * batch // max(sizes))
    samples = next(count for count in range(most_samples, 0, -1) if batch % count == 0)
    return Slicing(range(large[0], large[-1] + 1), batch // samples)


def _owners(
    recipe: Recipe, input_count: int, last_uses: dict[int, int], fused: set[int]
) -> list[int]:
    """For each value, the first one that lies in its memory.

    A convolution overwrites its first residual, and a norm or a gate its image, at their last use.
    """
    owners = list(range(input_count))
    for at, step in enumerate(recipe.steps):
        old = (*step.residuals(), step.inputs[0])[0]
        is_in_place = (
            step.kind not in ("mean", "frames")
            and (step.kind != "convolution" or bool(step.betas))
            and input_count <= old
            and step.inputs.count(old) == 1
            and last_uses[old] == at
            and at not in fused
            and recipe.steps[old - input_count].has_channels_last == step.has_channels_last
        )
        owners.append(owners[old] if is_in_place else len(owners))
    return owners


def _lowest_gap(taken: Sequence[tuple[int, int]], size: int) -> int:
    start = 0
    for begin, end in sorted(taken):
        if begin - start >= size:
            break
        start = max(start, end)
    return start


def lay_out(
    recipe: Recipe,
    shapes: Sequence[Sequence[int]],
    element_bytes: int,
    slicing: Slicing,
    sequences: Sequence[range],
) -> tuple[list[Place], set[int], list[int]]:
    """Each value's place, the values that hold just one slice, and each step's shared bytes."""
    input_count = len(shapes) - len(recipe.steps)
    last_uses = {value: at for at, step in enumerate(recipe.steps) for value in step.inputs}
    for steps in sequences:
        # They all run at once.
        image = recipe.steps[steps[0]].inputs[0]
        last_uses[image] = max(last_uses[image], steps[-1])
    last_uses.update(dict.fromkeys(recipe.outputs, len(recipe.steps)))
    owners = _owners(recipe, input_count, last_uses, {at for steps in sequences for at in steps})
    places = {value: Place(value) for value in range(input_count)}
    # Nothing reads or writes their places.
    places.update({input_count + at: Place(0) for steps in sequences for at in steps[:-1]})
    for at, value in enumerate(recipe.outputs):
        places[owners[value]] = Place(input_count + at)
    # The steps from the one that writes an owner's memory first to the one that reads it last.
    lives = {
        owner: (owner - input_count, last_uses.get(value, value - input_count))
        for value, owner in enumerate(owners)
        if owner not in places
    }
    sliced = slicing.steps
    short = {owner for owner, (first, last) in lives.items() if first in sliced and last in sliced}
    for owner, (first, last) in lives.items():
        if owner not in short:
            # Other slices need it while the one before goes through all those steps.
            first = sliced[0] if first in sliced else first
            lives[owner] = first, sliced[-1] if last in sliced else last
    ranges: dict[int, tuple[int, int]] = {}
    sizes = {
        one: math.prod(shapes[one]) * element_bytes // (slicing.slices if one in short else 1)
        for one in lives
    }
    # Small values would else leave gaps that no large one fits.
    for owner in sorted(lives, key=lambda one: -sizes[one]):
        (first, last), size = lives[owner], sizes[owner]
        beside = (one for one in ranges if lives[one][0] <= last and first <= lives[one][1])
        start = _lowest_gap([ranges[one] for one in beside], size)
        ranges[owner] = start, start + aligned(size)
        places[owner] = Place(input_count + len(recipe.outputs), start)
    ends = [0] * len(recipe.steps)
    for owner, (first, last) in lives.items():
        for at in range(first, last + 1):
            ends[at] = max(ends[at], ranges[owner][1])
    return (
        [places[owner] for owner in owners],
        {value for value, owner in enumerate(owners) if owner in short},
        ends,
    )
