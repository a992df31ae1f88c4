"""The operator faltung::chain, and the runners that serve it."""

import functools
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from faltung.torch._compiler.devices import TRAITS
from faltung.torch._compiler.prepared import PreparingRunner
from faltung.torch._compiler.stateless import StatelessRunner
from faltung.torch._compiler.steps import parse
from faltung.torch._dispatch import after_waits
from faltung.torch._geometry import Operand

# One compiled graph serves all models of a class, so these go by the memory of a parameter.
_runners: weakref.WeakKeyDictionary[Any, dict[tuple[int, str, torch.dtype], PreparingRunner]] = (
    weakref.WeakKeyDictionary()
)
_stateless: weakref.WeakSet[StatelessRunner] = weakref.WeakSet()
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
    preparing = [one for runners in list(_runners.values()) for one in list(runners.values())]
    for runner in preparing + list(_stateless):
        runner.note_picks()


def problems_so_far() -> list[str]:
    """Those of a GPU's chains, whose kernels can then be compiled side by side."""
    return [problem for runner in list(_stateless) for problem in runner.problems()]


@functools.lru_cache(4096)
def _stateless_runner(text: str) -> StatelessRunner:
    runner = StatelessRunner(parse(text))
    _stateless.add(runner)
    return runner


def _run(
    inputs: list[Tensor], computed: list[Tensor], owner: Tensor | None, text: str
) -> list[Tensor]:
    if any(one.data_ptr() % one.element_size() for one in inputs):
        inputs = [one.clone() for one in inputs]
    if not TRAITS[inputs[0].device.type].prepares_filters:
        return _stateless_runner(text).run(inputs, computed)
    recipe = parse(text)
    weights = [*map(_arguments.get().__getitem__, recipe.arguments), *computed]
    owner = weights[0] if recipe.arguments else owner
    # Without an owner, the graph makes all its filters from constants.
    runners = _runners.setdefault(_library if owner is None else owner.untyped_storage(), {})
    dtype = inputs[0].dtype
    key = 0 if owner is None else owner.storage_offset(), text, dtype
    runner = runners.get(key) or runners.setdefault(key, PreparingRunner(recipe, dtype))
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
_library.impl("chain", _run, "CUDA")
torch.library.register_fake("faltung::chain", _shapes_only, lib=_library)
after_waits.append(_note_picks)
chain = torch.ops.faltung.chain.default
