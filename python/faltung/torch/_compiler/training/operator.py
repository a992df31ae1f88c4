"""The operator faltung::run_tasks, and faltung::task, which only the rewrite of a graph holds."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from faltung import _native
from faltung.torch._compiler import stateless
from faltung.torch._compiler.training.plans import plan_call
from faltung.torch._compiler.training.tasks import Layout, Recipe, parse_recipe, parse_task
from faltung.torch._describe import rehearsals
from faltung.torch._dispatch import after_waits
from faltung.torch._engine import Engine, engine
from faltung.torch._geometry import Operand

# A stream of new sizes must not take ever more memory.
_MOST_KEYS = 1024
_MOST_CALLS_OF_A_KEY = 4


class _Calls:
    """Threads may share them, since each change is one step of a dictionary or a set."""

    def __init__(self) -> None:
        self.by_key: dict[tuple[Any, ...], list[_native.ChainCall]] = {}
        self.compiled: set[tuple[str, ...]] = set()


_calls: weakref.WeakKeyDictionary[Engine, _Calls] = weakref.WeakKeyDictionary()


def _compile_graph(recipe: Recipe, like: Tensor, calls: _Calls) -> None:
    if not recipe.all_problems or recipe.all_problems in calls.compiled:
        return
    if not torch.cuda.is_current_stream_capturing():
        calls.compiled.add(recipe.all_problems)
        stateless.compile_first_kernels(list(recipe.all_problems), like.device)
        stateless.check_first_kernels(list(recipe.all_problems), like.device)


def problems_so_far() -> list[str]:
    """Those of a GPU's graphs, whose kernels can then be compiled side by side."""
    return [one for problems in list(_calls.get(engine(), _Calls()).compiled) for one in problems]


def _run(inputs: list[Tensor], symbols: list[int], text: str) -> list[Tensor]:
    runner = rehearsals[-1].engine if rehearsals else engine()
    calls = _calls.get(runner) or _calls.setdefault(runner, _Calls())
    key = text, inputs[0].shape, *symbols
    known = calls.by_key.get(key, ())
    for call in known:
        if (results := call.run(inputs)) is not None:
            return results
    _compile_graph(parse_recipe(text), inputs[0], calls)
    call = plan_call(parse_recipe(text), inputs, symbols, runner)
    if len(calls.by_key) >= _MOST_KEYS:
        calls.by_key = {}
    calls.by_key[key] = [call, *known][:_MOST_CALLS_OF_A_KEY]
    # Another thread may have changed a setting of PyTorch's meanwhile.
    return call.run(inputs) or _run(inputs, symbols, text)


def _empty(like: Tensor, layouts: Sequence[Layout]) -> list[Tensor]:
    return [like.new_empty_strided(one.shape, one.strides, dtype=dtype) for one, dtype in layouts]


def _shapes_of_task(operands: Sequence[Tensor], shape: Sequence[Any], text: str) -> list[Tensor]:
    return _empty(operands[0], parse_task(text).layouts(shape, operands[0].dtype))


def _shapes_of_recipe(inputs: Sequence[Tensor], symbols: Sequence[Any], text: str) -> list[Tensor]:
    recipe = parse_recipe(text)
    layouts = recipe.layouts([(Operand(0, (), ()), one.dtype) for one in inputs], symbols)
    return _empty(inputs[0], [layouts[value] for value in recipe.outputs])


def _note_picks() -> None:
    for known in list(_calls.get(engine(), _Calls()).by_key.values()):
        for call in known:
            call.note_picks()


_library = torch.library.Library("faltung", "FRAGMENT")
_library.define("task(Tensor[] operands, SymInt[] shape, str task) -> Tensor[]")
_library.define("run_tasks(Tensor[] inputs, SymInt[] symbols, str recipe) -> Tensor[]")
_library.impl("run_tasks", _run, "CPU")
_library.impl("run_tasks", _run, "CUDA")
torch.library.register_fake("faltung::task", _shapes_of_task, lib=_library)
torch.library.register_fake("faltung::run_tasks", _shapes_of_recipe, lib=_library)
after_waits.append(_note_picks)
TASK = torch.ops.faltung.task.default
RUN_TASKS = torch.ops.faltung.run_tasks.default
