"""The operator faltung::chain, which keeps prepared filters for as long as their weights live."""

import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung import _native
from faltung.torch._compiler.folding import folded_bias, folded_filter
from faltung.torch._compiler.program import Program
from faltung.torch._compiler.steps import Recipe, parse
from faltung.torch._dispatch import after_waits
from faltung.torch._engine import EXCHANGE, engine
from faltung.torch._geometry import Operand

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
    addresses: list[int]


class _Planned(NamedTuple):
    program: Program
    chain: _native.Chain
    filter_keys: list[bytes]


def _checksums_of(numbers: set[int], checksums: bytes) -> bytes:
    return b"".join(checksums[8 * number : 8 * number + 8] for number in sorted(numbers))


class _Runner:
    """Threads may share it, since each call replaces whole records and changes none."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        nothing: list[Tensor | None] = [None] * len(recipe.steps)
        self._folded = _Folded(b"", [], [b""] * len(nothing), nothing, nothing, [])
        self._planned: dict[tuple[Any, ...], _Planned] = {}

    def note_picks(self) -> None:
        for planned in list(self._planned.values()):
            planned.chain.note_picks()

    def run(self, inputs: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
        folded = self._folded
        constant = torch.nn.Parameter if self._recipe.is_frozen else None
        checksums = _native.checksums(EXCHANGE, weights, constant)
        if checksums != folded.checksums:
            folded = self._fold(folded, weights, checksums, False)
        layouts = ((one.shape, one.stride(), one.data_ptr() % 16) for one in inputs)
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        key = (engine(), torch.get_num_threads(), is_deterministic, *layouts, *folded.shapes)
        planned = self._planned.get(key)
        if planned is None or not planned.program.prepares:
            # A size that comes just once is not worth preparing for.
            prepares = planned is not None or not self._planned or is_deterministic
            program = Program(self._recipe, inputs, weights, engine(), prepares)
            planned = _Planned(program, program.unplanned, folded.filter_keys)
            if not prepares:
                folded = self._fold(folded, weights, folded.checksums, True)
        planned = self._with_picks(planned, folded, weights)
        if self._planned.get(key) is not planned or len(self._planned) > 1:
            others = [item for item in list(self._planned.items()) if item[0] != key]
            self._planned = dict([*others, (key, planned)][-_MOST_PROGRAMS:])
        return planned.program.run(planned.chain, inputs, folded.addresses)

    def _fold(
        self, old: _Folded, weights: list[Tensor], checksums: bytes, needs_filters: bool
    ) -> _Folded:
        keys, biases, filters = list(old.filter_keys), list(old.biases), list(old.filters)
        for at, step in enumerate(self._recipe.steps):
            if step.kind != "convolution":
                continue
            numbers = step.weights()
            if _checksums_of(numbers, checksums) != _checksums_of(numbers, old.checksums):
                biases[at] = folded_bias(step, weights)
                keys[at] = _checksums_of(step.weights_of_filter(), checksums)
            if keys[at] != old.filter_keys[at]:
                filters[at] = None
            if needs_filters and filters[at] is None:
                filters[at] = folded_filter(step, weights)
        addresses = [0 if one is None else one.data_ptr() for one in (*biases, *filters)]
        shapes = [weights[step.filter].shape for step in self._recipe.steps if step.weights()]
        self._folded = folded = _Folded(checksums, shapes, keys, biases, filters, addresses)
        return folded

    def _with_picks(self, planned: _Planned, folded: _Folded, weights: list[Tensor]) -> _Planned:
        program, chain, keys = planned
        outdated = []
        if keys is not folded.filter_keys:
            outdated = [at for at, key in enumerate(keys) if key != folded.filter_keys[at]]
        for at, pick in chain.new_picks(outdated):
            step, w = self._recipe.steps[at], folded.filters[at]
            if not program.prepares or step.kind != "convolution":
                chain = chain.with_pick(at, pick, 0)
                continue
            w = folded_filter(step, weights) if w is None else w
            chain = chain.with_pick(at, pick, w.data_ptr())
        is_same = chain is planned.chain and keys is folded.filter_keys
        return planned if is_same else _Planned(program, chain, folded.filter_keys)


# One compiled graph serves all models of a class, so runners go by the memory of a parameter.
_runners: weakref.WeakKeyDictionary[Any, dict[tuple[int, str], _Runner]] = (
    weakref.WeakKeyDictionary()
)


_arguments: ContextVar[Sequence[Any]] = ContextVar("arguments")


def with_arguments(arguments: Sequence[Any], run: Callable[..., Any], *used: Any) -> Any:
    """Chains take their weights from all of a graph's `arguments`, which `run` need not get.

    Inductor's checks and the dispatcher would take some microseconds for each.
    """
    token = _arguments.set(arguments)
    try:
        return run(*used)
    finally:
        _arguments.reset(token)


def _note_picks() -> None:
    for runners in list(_runners.values()):
        for runner in list(runners.values()):
            runner.note_picks()


def _run(
    inputs: list[Tensor], computed: list[Tensor], owner: Tensor | None, text: str
) -> list[Tensor]:
    recipe = parse(text)
    weights = [*map(_arguments.get().__getitem__, recipe.arguments), *computed]
    owner = weights[0] if recipe.arguments else owner
    # Without an owner, the graph makes all its filters from constants.
    runners = _runners.setdefault(_library if owner is None else owner.untyped_storage(), {})
    key = 0 if owner is None else owner.storage_offset(), text
    runner = runners.get(key) or runners.setdefault(key, _Runner(recipe))
    if any(one.data_ptr() % one.element_size() for one in inputs):
        inputs = [one.clone() for one in inputs]
    return runner.run(inputs, weights)


def _shapes_only(
    inputs: Sequence[Tensor], computed: Sequence[Tensor], owner: Tensor | None, text: str
) -> list[Tensor]:
    recipe = parse(text)
    shapes = recipe.shapes(inputs, computed)
    results = (
        Operand.packed(0, shapes[value], recipe.steps[value - len(inputs)].has_channels_last)
        for value in recipe.outputs
    )
    return [inputs[0].new_empty_strided(one.shape, one.strides) for one in results]


_library = torch.library.Library("faltung", "FRAGMENT")
_library.define("chain(Tensor[] inputs, Tensor[] computed, Tensor? owner, str recipe) -> Tensor[]")
_library.impl("chain", _run, "CPU")
torch.library.register_fake("faltung::chain", _shapes_only, lib=_library)
after_waits.append(_note_picks)
chain = torch.ops.faltung.chain.default
