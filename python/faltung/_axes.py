"""The orders of axes: the caller's, the engine's, and the one in memory."""

from collections.abc import Sequence
from itertools import pairwise

DATA_FORMATS = ("channels_first", "channels_last")
FILTER_FORMATS = ("oihw", "ohwi", "hwio")


def engine_axes(array_format: str, rank: int) -> list[int]:
    """For each of the engine's axes, the caller's. A bad rank is left for the engine to refuse."""
    if rank >= 3 and array_format in ("channels_last", "ohwi"):
        return [0, rank - 1, *range(1, rank - 1)]
    if rank >= 3 and array_format == "hwio":
        return [rank - 1, rank - 2, *range(rank - 2)]
    return list(range(rank))


def to_engine(shape: Sequence[int], array_format: str) -> list[int]:
    return [shape[axis] for axis in engine_axes(array_format, len(shape))]


def to_caller(shape: Sequence[int], array_format: str) -> list[int]:
    axes = engine_axes(array_format, len(shape))
    return [shape[axes.index(axis)] for axis in range(len(shape))]


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The axes from the slowest to the fastest.

    Axes of size 1 and broadcast ones have no place of their own, so the usual orders go first.
    """
    rank = len(shape)
    steps = [abs(stride) if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
    in_turn = list(range(rank))
    if rank < 3 or 0 in shape:
        return in_turn
    for order in (in_turn, [0, *in_turn[2:], 1], [0, rank - 1, *in_turn[1:-1]]):
        if all(
            slow >= fast for slow, fast in pairwise(steps[axis] for axis in order if steps[axis])
        ):
            return order
    return sorted(in_turn, key=lambda axis: (steps[axis] != 0, -steps[axis]))
