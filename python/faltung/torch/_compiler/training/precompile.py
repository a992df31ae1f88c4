"""Compiles the first kernels of a graph's tasks side by side, while Inductor compiles the rest."""

import contextlib
import threading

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


def _problem_of(node: Node) -> str:
    tensors, sizes, _ = value_of(node.args)
    given = [
        (
            Operand(0, *(tuple(map(example_of, one)) for one in (value.shape, value.stride()))),
            value.dtype,
        )
        for value in tensors
    ]
    table = table_of(task_of(node), given, list(map(example_of, sizes)))
    # A size that depends on data has no example.
    has_sizes = all(all(one.shape) for one, _ in table.values())
    return problem_of(task_of(node), table, tensors[0])[0] if has_sizes else ""


def _compile(problems: list[str], device: torch.device) -> None:
    # Any fault shows in the first call too.
    with contextlib.suppress(ValueError, RuntimeError, MemoryError):
        for first in range(0, len(problems), _PROBLEMS_AT_ONCE):
            if threading.main_thread().is_alive():
                stateless.compile_first_kernels(problems[first : first + _PROBLEMS_AT_ONCE], device)


def start_compiling(editor: Editor) -> None:
    """The first task waits for them. It also starts them, where Inductor's cache has the graph."""
    nodes = [node for node in editor.tasks() if task_of(node).kind in PASSES]
    device = type_of(nodes[0].args[0][0])[0] if nodes else None
    if device is None or device.type == "cpu":
        return
    own = (node for node in nodes if type_of(node.args[0][0])[0] == device)
    problems = list(filter(None, dict.fromkeys(map(_problem_of, own))))
    nodes[0].update_arg(2, task_of(nodes[0])._replace(all_problems=tuple(problems)).text())
    threading.Thread(target=_compile, args=(problems, device)).start()
