"""Joins tasks that follow each other into one call. The host would else be slower than the GPU."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from faltung.torch._compiler.nodes import aten, example_bytes, type_of
from faltung.torch._compiler.training.editor import Editor, results_of, task_of, value_of
from faltung.torch._compiler.training.operator import RUN_TASKS, TASK
from faltung.torch._compiler.training.tasks import Recipe, Step, text_of

# A call holds its inputs to its end. This much is worth the host's time for a further call.
_MOST_IDLE_BYTES = 32 << 20
# Other nodes wait for the end of a call only if they then hold no more than this.
_MOST_WAITING_BYTES = 4 << 20
_TAGS = ("partitioner_tag", "recompute", "ac_graph_id")


def _is_result(node: Node) -> bool:
    return node.target is operator.getitem and node.args[0].target is TASK


def _table_behind(node: Node) -> tuple[Node, int | None]:
    """For one of its rows. Else it is the node itself."""
    is_row = (
        node.target is aten.select.int
        and _is_result(node.args[0])
        and task_of(node.args[0].args[0]).kind == "table"
    )
    return (node.args[0], node.args[2]) if is_row else (node, None)


def _bytes_of(node: Node) -> int:
    return example_bytes(node) if isinstance(node.meta.get("val"), Tensor) else 0


def _may_wait(node: Node) -> bool:
    if node.target is operator.getitem or getattr(node.target, "is_view", False):
        return True
    if getattr(node.target, "namespace", "") not in ("aten", "prims") or node.is_impure():
        return False
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags
    return not is_random and sum(map(_bytes_of, node.all_input_nodes)) <= _MOST_WAITING_BYTES


class _Run:
    def __init__(self, kind: tuple[Any, ...] = ()) -> None:
        self.kind = kind
        self.tasks: list[Node] = []
        self.own: set[Node] = set()
        """The tasks, their results and the rows of those."""
        self.waiting: dict[Node, None] = {}
        """The other nodes that need them."""
        self.idle_bytes = 0


def _find_runs(editor: Editor) -> list[_Run]:
    runs = [_Run()]
    backward = editor.backward_nodes()
    last_readers = {one: node for node in editor.graph.nodes for one in node.all_input_nodes}
    # Once the backward pass has freed some of what was saved, it can afford longer calls.
    freed_bytes = 0
    for node in editor.graph.nodes:
        run, inputs = runs[-1], node.all_input_nodes
        follows_waiting = not run.waiting.keys().isdisjoint(inputs)
        if node.target is TASK:
            device = type_of(node.args[0][0])[0]
            kind = node in backward, device, *map(node.meta.get, _TAGS)
            if (
                follows_waiting
                or kind != run.kind
                or run.idle_bytes > max(_MOST_IDLE_BYTES, freed_bytes / 2)
            ):
                freed_bytes += run.idle_bytes * (node in backward and run.kind[:1] == (True,))
                runs.append(run := _Run(kind))
            run.tasks.append(node)
            run.own.add(node)
            idle = (one for one in inputs if last_readers[one] is node and one not in run.own)
            run.idle_bytes += sum(_bytes_of(one) for one in idle if one.op != "placeholder")
        elif not run.own.isdisjoint(inputs) and (
            _is_result(node) or _table_behind(node)[1] is not None
        ):
            run.own.add(node)
        elif follows_waiting or not run.own.isdisjoint(inputs):
            if _may_wait(node):
                run.waiting[node] = None
            else:
                runs.append(_Run(run.kind))
    return [run for run in runs if run.tasks]


def _in_running_order(run: _Run) -> list[Node]:
    """Casts that depend on no other task come first, and those that none needs last."""

    def rank(node: Node) -> int:
        if task_of(node).kind != "cast":
            return 1
        if run.own.isdisjoint(node.all_input_nodes):
            return 0
        return 2 if all(run.own.isdisjoint(one.users) for one in node.users) else 1

    return sorted(run.tasks, key=rank)


def _recipe_of(
    tasks: Sequence[Node], own: set[Node]
) -> tuple[Recipe, list[Node], list[Node], list[Node]]:
    """Also gives the nodes of its inputs, its symbolic sizes and its outputs."""
    operands = [_table_behind(one)[0] for node in tasks for one in node.args[0]]
    inputs = [one for one in dict.fromkeys(operands) if one not in own]
    symbols = list(
        dict.fromkeys(one for node in tasks for one in node.args[1] if isinstance(one, Node))
    )
    values, count = {node: at for at, node in enumerate(inputs)}, len(inputs)
    steps, outputs = [], []
    for node in tasks:
        given = tuple((values[base], row) for base, row in map(_table_behind, node.args[0]))
        shape = tuple(
            symbols.index(one) - len(symbols) if isinstance(one, Node) else one
            for one in node.args[1]
        )
        steps.append(Step(task_of(node), given, shape))
        for place, result in sorted(results_of(node).items()):
            values[result] = count + place
            rows = (user for user in result.users if user.target is not TASK)
            if not all(own.issuperset(one.users) for one in (result, *rows)):
                outputs.append(result)
        count += len(task_of(node).results)
    return Recipe(tuple(steps), tuple(map(values.__getitem__, outputs))), inputs, symbols, outputs


def _replace(editor: Editor, run: _Run, all_problems: tuple[str, ...]) -> None:
    recipe, inputs, symbols, outputs = _recipe_of(_in_running_order(run), run.own)
    last = run.tasks[-1]
    with editor.at(last):
        call = editor.call(
            RUN_TASKS, inputs, symbols, text_of(recipe._replace(all_problems=all_problems))
        )
        for old, new in zip(outputs, editor.items(call), strict=True):
            old.replace_all_uses_with(new)
    # Inductor gives an operator these strides.
    call.meta["eager_input_vals"] = value_of(call.args), {}
    rows = (one for one in run.own if one.target is aten.select.int)
    for node in sorted(one for one in (*rows, *run.waiting) if one < last):
        last.prepend(node)


def join_tasks(editor: Editor, all_problems: tuple[str, ...]) -> None:
    _remove_twin_results(editor)
    runs = _find_runs(editor)
    # From the end, so that each still finds the tasks behind its tables.
    for run in reversed(runs):
        _replace(editor, run, all_problems if run is runs[0] else ())
    # The graph is in order again only once these are gone.
    replaced = {node for run in runs for node in run.own}
    for node in reversed(editor.graph.nodes):
        if not node.users and node in replaced:
            editor.graph.erase_node(node)


def _remove_twin_results(editor: Editor) -> None:
    for node in editor.tasks():
        first: dict[int, Node] = {}
        for user in sorted(node.users):
            if first.setdefault(user.args[1], user) is not user:
                user.replace_all_uses_with(first[user.args[1]])
                editor.graph.erase_node(user)
