"""Finds the steps of a chain that run a few rows at a time: a depthwise one and its neighbours."""

from collections import Counter
from collections.abc import Callable

from faltung.torch._compiler.steps import Recipe


def find_sequences(recipe: Recipe, input_count: int, gains: Callable[[range], bool]) -> list[range]:
    """`gains` is asked about convolutions whose results only the next one reads, as its image."""
    steps = recipe.steps
    uses = Counter([*recipe.outputs, *(value for step in steps for value in step.inputs)])

    def feeds_next(at: int) -> bool:
        if at + 1 == len(steps) or {steps[at].kind, steps[at + 1].kind} != {"convolution"}:
            return False
        if steps[at].reads_filter or steps[at + 1].reads_filter:
            return False
        return steps[at + 1].inputs[0] == input_count + at and uses[input_count + at] == 1

    found: list[range] = []
    for at, step in enumerate(steps):
        free = found[-1].stop if found else 0
        if step.geometry.groups == 1 or at < free:
            continue
        first = at - 1 if at > free and feeds_next(at - 1) else at
        stop = at + 2 if feeds_next(at) else at + 1
        choices = dict.fromkeys([range(first, stop), range(first, at + 1), range(at, stop)])
        if best := next((one for one in choices if len(one) > 1 and gains(one)), None):
            found.append(best)
    return found
