"""Brings the nodes of a model's functions, branches and loops into reach of shape inference."""

import copy
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import onnx
import onnx.inliner

Condition = tuple[str, bool]


@dataclass
class Origins:
    """What flattening would lose."""

    names: dict[str, str] = field(default_factory=dict)
    """The user's name for each node, by its unique one."""
    conditions: dict[str, tuple[Condition, ...]] = field(default_factory=dict)
    """For each node, the tensors that decide whether it runs, with the values that let it."""
    branches: dict[str, list[list[str]]] = field(default_factory=dict)
    """For each If, the outputs of its else branch and of its then branch."""


def _subgraphs_of(node: Any) -> dict[str, Any]:
    return {one.name: one.g for one in node.attribute if one.type == onnx.AttributeProto.GRAPH}


def graphs_in(graph: Any) -> Iterator[Any]:
    """The graph, and the branches and loop bodies in it."""
    yield graph
    for node in graph.node:
        for subgraph in _subgraphs_of(node).values():
            yield from graphs_in(subgraph)


def _rename_tensors(graph: Any, outer: dict[str, str], numbers: Iterator[int], suffix: str) -> None:
    own = [one.name for one in (*graph.input, *graph.initializer)]
    own += [name for node in graph.node for name in node.output if name]
    names = outer | {name: name + suffix for name in own}
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for subgraph in _subgraphs_of(node).values():
            _rename_tensors(subgraph, names, numbers, f"#{next(numbers)}")


def with_unique_names(model: Any) -> tuple[Any, Origins]:
    """Without functions. Sibling branches may share their names, and nodes need have none."""
    if model.functions:
        model = onnx.inliner.inline_local_functions(model, convert_version=True)
    origins = Origins()
    nodes = [node for graph in graphs_in(model.graph) for node in graph.node]
    for number, node in enumerate(nodes):
        origins.names[f"node{number}"] = "_".join(str(node.name or "".join(node.output)).split())
        node.name = f"node{number}"
    _rename_tensors(model.graph, {}, itertools.count(), "")
    return model, origins


def _bindings(node: Any, body: Any) -> Iterator[Any]:
    """Gives a loop's body the values of its first round."""
    pairs = list(zip(node.input, body.input, strict=False))
    scanned = next((one.i for one in node.attribute if one.name == "num_scan_inputs"), 0)
    axes = next(
        (one.ints for one in node.attribute if one.name == "scan_input_axes"), [0] * scanned
    )
    zero = onnx.helper.make_tensor("", onnx.TensorProto.INT64, [], [0])
    for number, (given, value) in enumerate(pairs):
        if node.op_type == "Loop" and number == 0:
            yield onnx.helper.make_node("Constant", [], [value.name], value=zero)
        elif number >= len(pairs) - scanned:
            first = f"{value.name}#first"
            yield onnx.helper.make_node("Constant", [], [first], value=zero)
            yield onnx.helper.make_node(
                "Gather", [given, first], [value.name], axis=axes[number - len(pairs)]
            )
        elif given and node.op_type in ("Loop", "Scan"):
            yield onnx.helper.make_node("Identity", [given], [value.name])


def _hoisted(
    graph: Any, top: Any, origins: Origins, conditions: tuple[Condition, ...]
) -> Iterator[Any]:
    for node in graph.node:
        subgraphs = _subgraphs_of(node)
        if node.op_type == "If":
            branches = (subgraphs[name] for name in ("else_branch", "then_branch"))
            origins.branches[node.name] = [
                [one.name for one in branch.output] for branch in branches
            ]
        for name, subgraph in subgraphs.items():
            top.initializer.extend(subgraph.initializer)
            yield from _bindings(node, subgraph)
            own = ((node.input[0], name == "then_branch"),) if node.op_type == "If" else ()
            yield from _hoisted(subgraph, top, origins, conditions + own)
        origins.conditions[node.name] = conditions
        kept = copy.deepcopy(node)
        # A loop keeps its body, from which ONNX infers its outputs.
        for subgraph in _subgraphs_of(kept).values():
            _rename_tensors(subgraph, {}, itertools.count(), "#kept")
        yield kept


def flatten(model: Any, origins: Origins) -> None:
    """Puts a copy of each nested node before the node that holds it."""
    nodes = list(_hoisted(model.graph, model.graph, origins, ()))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
