"""Adds nodes to the graph of both passes, with all that Inductor needs to know of them."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from faltung.torch import _pytorch
from faltung.torch._compiler.nodes import aten, shape_of, type_of
from faltung.torch._compiler.training.copies import CAST
from faltung.torch._compiler.training.operator import TASK
from faltung.torch._compiler.training.tasks import Task, parse_task, text_of

# The others say where a node comes from, in which pass it runs, and whether it is computed again.
_OF_VALUES = (
    "val",
    "tensor_meta",
    "eager_input_vals",
    "unbacked_bindings",
    "example_value",
    "desc",
)


def value_of(argument: Any) -> Any:
    return map_arg(argument, lambda node: node.meta.get("val"))


def task_of(node: Node) -> Task:
    return parse_task(node.args[2])


def operands_of(node: Node) -> dict[str, Node]:
    return dict(zip(task_of(node).operands, node.args[0], strict=True))


def results_of(node: Node) -> dict[int, Node]:
    """Of an operator with several, those that are used."""
    return {user.args[1]: user for user in node.users if user.target is operator.getitem}


class Editor:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.added: set[Node] = set()
        self.kept: set[Node] = set()
        """They stay although nothing reads them yet."""
        self.read_whole: set[Node] = set()
        """The origins of tensors that are best written out although no task reads them."""
        self.recomputed: set[Node] = set()
        """The tasks that the backward pass repeats from the forward pass."""
        self._meta: dict[str, Any] = {}
        self._inputs = value_of(graph.find_nodes(op="placeholder"))

    @contextlib.contextmanager
    def at(self, anchor: Node, is_after: bool = False) -> Iterator[None]:
        """New nodes go beside the anchor, and belong to its module and its pass."""
        outer = self._meta
        self._meta = {key: value for key, value in anchor.meta.items() if key not in _OF_VALUES}
        with self.graph.inserting_before(anchor.next if is_after else anchor):
            yield
        self._meta = outer

    def evaluate(self, node: Node) -> Any:
        with _pytorch.on_fake_tensors(self._inputs):
            return node.target(*value_of(node.args), **value_of(node.kwargs))

    def call(self, target: Callable[..., Any], *arguments: Any, **named: Any) -> Node:
        node = self.graph.call_function(target, arguments, named)
        node.meta = {**self._meta, "val": self.evaluate(node)}
        self.added.add(node)
        return node

    def inline(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Adds what the function does to tensors in the place of the nodes among its arguments."""
        found: list[Node] = []
        map_arg(arguments, found.append)
        nodes = list(dict.fromkeys(found))

        def on_values(*values: Any) -> Any:
            return function(*map_arg(arguments, dict(zip(nodes, values, strict=True)).__getitem__))

        with _pytorch.on_fake_tensors(self._inputs):
            traced = make_fx(on_values, _pytorch.decompositions())(*value_of(nodes)).graph
        traced.eliminate_dead_code()
        copies = dict(zip(traced.find_nodes(op="placeholder"), nodes, strict=True))
        results = self.graph.graph_copy(traced, copies)
        for node in set(copies.values()).difference(nodes):
            node.meta = {**self._meta, "val": node.meta.get("val")}
            self.added.add(node)
        return results

    def decompose(self, node: Node) -> None:
        """As Inductor would have."""
        results = self.inline_at(
            node, lambda given, named: node.target(*given, **named), node.args, node.kwargs
        )
        if isinstance(results, Node):
            node.replace_all_uses_with(results)
            return
        for user in list(node.users):
            user.replace_all_uses_with(results[user.args[1]])

    def inline_at(self, anchor: Node, function: Callable[..., Any], *arguments: Any) -> Any:
        with self.at(anchor):
            return self.inline(function, *arguments)

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if type_of(node)[1] == dtype else self.call(CAST, node, dtype)

    def sizes_of(self, node: Node) -> list[Any]:
        return [
            size if isinstance(size, int) else self.call(aten.sym_size.int, node, axis)
            for axis, size in enumerate(shape_of(node))
        ]

    def task(
        self, task: Task, operands: Mapping[str, Node | None], sizes: list[Any] | None = None
    ) -> dict[str, Node]:
        """Gives its results by name. Without `sizes`, the main one is like the first operand."""
        given = {name: node for name, node in operands.items() if node is not None}
        nodes, text = list(given.values()), text_of(task._replace(operands=tuple(given)))
        node = self.call(TASK, nodes, sizes or self.sizes_of(nodes[0]), text)
        return dict(zip(task.results, self.items(node), strict=True))

    def items(self, node: Node) -> list[Node]:
        return [self.call(operator.getitem, node, at) for at in range(len(node.meta["val"]))]

    def cast_task(
        self,
        node: Node,
        dtype: torch.dtype,
        sizes: list[Any],
        factor: float = 1.0,
        order: tuple[int, ...] = (),
    ) -> Node:
        """For a parameter or a value for each channel. Axes of one element may come or go."""
        task = Task("cast", order=order, number=factor, dtype=str(dtype).removeprefix("torch."))
        return self.task(task, {"x": node}, sizes)["y"]

    def tasks(self) -> list[Node]:
        return list(self.graph.find_nodes(op="call_function", target=TASK))

    def backward_nodes(self) -> set[Node]:
        nodes = set(self.recomputed)
        for node in self.graph.nodes:
            if "tangents" in node.name or not nodes.isdisjoint(node.all_input_nodes):
                nodes.add(node)
        return nodes

    def replace(self, old: Node, new: Node) -> None:
        """The new node may have another type. Casts of the old one to that type are dropped."""
        dtype = type_of(new)[1]
        for user in list(old.users):
            if user.target is CAST and type_of(user)[1] == dtype:
                user.replace_all_uses_with(new)
        old.replace_all_uses_with(self.cast(new, type_of(old)[1]))

    def erase(self, node: Node) -> None:
        """An operator with several results, none of which is used."""
        for one in (*node.users, node):
            self.graph.erase_node(one)

    def remove_unused(self) -> None:
        self.graph.eliminate_dead_code(lambda node: node in self.kept or node.is_impure())

    def remove_if_unused(self, node: Node) -> None:
        """With all that only it has read."""
        waiting = {node: None}
        while waiting:
            one, _ = waiting.popitem()
            if not one.users and one not in self.kept and not one.is_impure():
                waiting.update(dict.fromkeys(one.all_input_nodes))
                self.graph.erase_node(one)
