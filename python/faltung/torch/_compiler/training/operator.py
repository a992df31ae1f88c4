"""The operator faltung::task."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from faltung import _native
from faltung.torch._compiler import stateless
from faltung.torch._compiler.training.plans import plan_call
from faltung.torch._compiler.training.tasks import Task, parse
from faltung.torch._describe import rehearsals
from faltung.torch._dispatch import after_waits
from faltung.torch._engine import Engine, engine

# A stream of new sizes must not take ever more memory.
_MOST_KEYS = 8192
_MOST_CALLS_OF_A_KEY = 4


class _Calls:
    """Threads may share them, since each change is one step of a dictionary or a set."""

    def __init__(self) -> None:
        self.by_key: dict[tuple[Any, ...], list[_native.ChainCall]] = {}
        self.compiled: set[tuple[str, ...]] = set()


_calls: weakref.WeakKeyDictionary[Engine, _Calls] = weakref.WeakKeyDictionary()


def _compile_graph(task: Task, like: Tensor, calls: _Calls) -> None:
    if not task.all_problems or task.all_problems in calls.compiled:
        return
    if not torch.cuda.is_current_stream_capturing():
        calls.compiled.add(task.all_problems)
        stateless.compile_first_kernels(list(task.all_problems), like.device)
        stateless.check_first_kernels(list(task.all_problems), like.device)


def problems_so_far() -> list[str]:
    """Those of a GPU's graphs, whose kernels can then be compiled side by side."""
    return [one for problems in list(_calls.get(engine(), _Calls()).compiled) for one in problems]


def _run(operands: list[Tensor], shape: list[int], text: str) -> list[Tensor]:
    runner = rehearsals[-1].engine if rehearsals else engine()
    calls = _calls.get(runner) or _calls.setdefault(runner, _Calls())
    key = text, operands[0].shape, *shape
    known = calls.by_key.get(key, ())
    for call in known:
        if (results := call.run(operands)) is not None:
            return results
    _compile_graph(parse(text), operands[0], calls)
    call = plan_call(parse(text), operands, shape, runner)
    if len(calls.by_key) >= _MOST_KEYS:
        calls.by_key = {}
    calls.by_key[key] = [call, *known][:_MOST_CALLS_OF_A_KEY]
    # Another thread may have changed a setting of PyTorch's meanwhile.
    return call.run(operands) or _run(operands, shape, text)


def _shapes_only(operands: Sequence[Tensor], shape: Sequence[Any], text: str) -> list[Tensor]:
    like = operands[0]
    layouts = parse(text).layouts(shape, like.dtype)
    return [like.new_empty_strided(one.shape, one.strides, dtype=dtype) for one, dtype in layouts]


def _note_picks() -> None:
    for known in list(_calls.get(engine(), _Calls()).by_key.values()):
        for call in known:
            call.note_picks()


_library = torch.library.Library("faltung", "FRAGMENT")
_library.define("task(Tensor[] operands, SymInt[] shape, str task) -> Tensor[]")
_library.impl("task", _run, "CPU")
_library.impl("task", _run, "CUDA")
torch.library.register_fake("faltung::task", _shapes_only, lib=_library)
after_waits.append(_note_picks)
run_task = torch.ops.faltung.task.default
