"""Runs a chain on a CPU, and keeps its prepared filters until their weights change."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung import _native
from faltung.torch._compiler.folding import fold_on_cpu, readable
from faltung.torch._compiler.program import Program
from faltung.torch._compiler.steps import Recipe
from faltung.torch._engine import EXCHANGE, engine

# Each may hold a prepared copy of all filters.
_MOST_PROGRAMS = 4


class _Folded(NamedTuple):
    """For each step, and None where there is none."""

    checksums: bytes
    shapes: list[torch.Size]
    filter_keys: list[bytes]
    biases: list[Tensor | None]
    filters: list[Tensor | None]
    """They are kept only once a program has run on them unprepared."""
    scales: list[Tensor | None]
    addresses: list[int]


class _Planned(NamedTuple):
    program: Program
    chain: _native.Chain
    filter_keys: list[bytes]


def _checksums_of(numbers: Sequence[int], checksums: bytes) -> bytes:
    return b"".join(checksums[8 * number : 8 * number + 8] for number in numbers)


class PreparingRunner:
    """Threads may share it, since each call replaces whole records and changes none."""

    def __init__(self, recipe: Recipe, dtype: torch.dtype) -> None:
        self._recipe, self._dtype = recipe, dtype
        nothing: list[Tensor | None] = [None] * len(recipe.steps)
        self._folded = _Folded(b"", [], [b""] * len(nothing), nothing, nothing, nothing, [])
        self._read_weights = {number for step in recipe.steps for number in step.read_weights()}
        self._folded_steps = {
            at: step
            for at, step in enumerate(recipe.steps)
            if step.kind == "convolution" and not step.reads_filter
        }
        folded = {number for step in self._folded_steps.values() for number in step.weights()}
        self._unchecked = self._read_weights - folded
        self._planned: dict[tuple[Any, ...], _Planned] = {}

    def note_picks(self) -> None:
        for planned in list(self._planned.values()):
            planned.chain.note_picks()

    def run(self, inputs: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
        folded = self._folded
        constant = torch.nn.Parameter if self._recipe.is_frozen else None
        checked: list[Tensor | None] = list(weights)
        for number in self._unchecked:
            checked[number] = None
        checksums = _native.checksums(EXCHANGE, checked, constant)
        if checksums != folded.checksums:
            folded = self._fold(folded, weights, checksums, False)
        layouts = ((one.shape, one.stride(), one.data_ptr() % 16) for one in inputs)
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        key = (engine(), torch.get_num_threads(), is_deterministic, *layouts, *folded.shapes)
        planned = self._planned.get(key)
        if planned is None or not planned.program.prepares:
            # A size that comes just once is not worth preparing for.
            prepares = planned is not None or not self._planned or is_deterministic
            program = Program(
                self._recipe, inputs, weights, engine(), "prepared" if prepares else "kept"
            )
            planned = _Planned(program, program.unplanned, folded.filter_keys)
            if not prepares:
                folded = self._fold(folded, weights, folded.checksums, True)
        planned = self._with_picks(planned, folded, weights)
        if self._planned.get(key) is not planned or len(self._planned) > 1:
            others = [item for item in list(self._planned.items()) if item[0] != key]
            self._planned = dict([*others, (key, planned)][-_MOST_PROGRAMS:])
        read = {number: readable(weights[number], False) for number in self._read_weights}
        addresses = [0] * len(weights)
        for number, weight in read.items():
            addresses[number] = weight.data_ptr()
        return planned.program.run(planned.chain, inputs, addresses + folded.addresses)

    def _fold(
        self, old: _Folded, weights: list[Tensor], checksums: bytes, needs_filters: bool
    ) -> _Folded:
        keys, biases, filters = list(old.filter_keys), list(old.biases), list(old.filters)
        scales = list(old.scales)
        for at, step in self._folded_steps.items():
            numbers = step.weights()
            has_changed = _checksums_of(numbers, checksums) != _checksums_of(numbers, old.checksums)
            if has_changed or (needs_filters and filters[at] is None):
                w, biases[at], scales[at] = fold_on_cpu(step, weights, self._dtype)
                keys[at] = _checksums_of(step.weights_of_filter(), checksums)
                if needs_filters or keys[at] != old.filter_keys[at]:
                    filters[at] = w if needs_filters else None
        addresses = [0 if one is None else one.data_ptr() for one in (*biases, *filters, *scales)]
        shapes = [weights[step.weights()[0]].shape for step in self._recipe.steps if step.weights()]
        self._folded = folded = _Folded(checksums, shapes, keys, biases, filters, scales, addresses)
        return folded

    def _with_picks(self, planned: _Planned, folded: _Folded, weights: list[Tensor]) -> _Planned:
        program, chain, keys = planned
        outdated = []
        if keys is not folded.filter_keys:
            outdated = [at for at, key in enumerate(keys) if key != folded.filter_keys[at]]
        for at, pick in chain.new_picks(outdated):
            step, w = self._recipe.steps[at], folded.filters[at]
            if not program.prepares or step.reads_filter:
                chain = chain.with_pick(at, pick, 0)
                continue
            w = fold_on_cpu(step, weights, self._dtype)[0] if w is None else w
            chain = chain.with_pick(at, pick, w.data_ptr())
        is_same = chain is planned.chain and keys is folded.filter_keys
        return planned if is_same else _Planned(program, chain, folded.filter_keys)
