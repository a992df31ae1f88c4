"""Compiles the first kernels of a graph's tasks side by side, while Inductor compiles the rest."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from faltung.torch._compiler import stateless
from faltung.torch._compiler.nodes import example_of, type_of
from faltung.torch._compiler.training.editor import Editor, task_of, value_of
from faltung.torch._compiler.training.plans import problem_of, table_of
from faltung.torch._compiler.training.tasks import PASSES
from faltung.torch._geometry import Operand

# An exit waits for these.
_PROBLEMS_AT_ONCE = 16


def _examples(sizes: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(example_of, sizes))


def _problem_of(node: Node) -> str:
    tensors, sizes, _ = value_of(node.args)
    given = [
        (Operand(0, _examples(one.shape), _examples(one.stride())), one.dtype) for one in tensors
    ]
    table = table_of(task_of(node), [*given, *task_of(node).layouts(_examples(sizes), given[0][1])])
    # A size that depends on data has no example.
    has_sizes = all(all(one.shape) for one, _ in table.values())
    return problem_of(task_of(node), table, tensors[0])[0] if has_sizes else ""


def _compile(problems: list[str], device: torch.device) -> None:
    # Any fault shows in the first call too.
    with contextlib.suppress(ValueError, RuntimeError, MemoryError):
        for first in range(0, len(problems), _PROBLEMS_AT_ONCE):
            if threading.main_thread().is_alive():
                stateless.compile_first_kernels(problems[first : first + _PROBLEMS_AT_ONCE], device)


def start_compiling(editor: Editor) -> tuple[str, ...]:
    """Gives their problems, for the first call to wait for, or to start if the graph was cached."""
    nodes = [node for node in editor.tasks() if task_of(node).kind in PASSES]
    device = type_of(nodes[0].args[0][0])[0] if nodes else None
    if device is None or device.type == "cpu":
        return ()
    own = (node for node in nodes if type_of(node.args[0][0])[0] == device)
    problems = list(filter(None, dict.fromkeys(map(_problem_of, own))))
    threading.Thread(target=_compile, args=(problems, device)).start()
    return tuple(problems)
