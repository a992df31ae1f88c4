"""Gives a model's dynamic axes their sizes, and works out every shape that follows from them."""

import copy
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy
import onnx
import onnx.reference

from faltung._onnx.graphs import Origins, flatten, graphs_in

# Larger constants are weights, whose values decide no shape.
_MOST_FOLDED = 256

Shape = tuple[int, ...]


def known_tensors(model: Any) -> dict[str, tuple[int, Shape]]:
    """The element type and shape of each tensor of the main graph whose sizes are all known."""
    graph, tensors = model.graph, {}
    for value in (*graph.input, *graph.value_info, *graph.output):
        kind = value.type.tensor_type
        sizes = kind.shape.dim
        if kind.HasField("shape") and not any(_is_open(size) for size in sizes):
            tensors[value.name] = kind.elem_type, tuple(size.dim_value for size in sizes)
    return tensors | {one.name: (one.data_type, tuple(one.dims)) for one in graph.initializer}


def _is_open(size: Any) -> bool:
    return not size.HasField("dim_value") or size.dim_value < 0


def read_axes(words: Sequence[str]) -> dict[str, Shape]:
    axes = {}
    for word in words:
        name, _, sizes = word.rpartition("=")
        if not name or not re.fullmatch(r"[0-9]{1,18}(x[0-9]{1,18})*", sizes):
            raise ValueError(f"--axis is {word!r}, expected AXIS=8 or INPUT=8x3x224x224")
        axes[name] = tuple(map(int, sizes.split("x")))
    return axes


def _set_shape(value: Any, shape: Shape) -> None:
    kind = value.type.tensor_type
    if not kind.HasField("shape"):
        kind.shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in shape)
    sizes = kind.shape.dim
    if len(sizes) != len(shape) or any(
        not _is_open(size) and size.dim_value != wanted
        for size, wanted in zip(sizes, shape, strict=True)
    ):
        given = "x".join(map(str, shape))
        raise ValueError(f"--axis gives {value.name} the shape {given}, expected {_text_of(value)}")
    for size, wanted in zip(sizes, shape, strict=True):
        size.dim_value = wanted


def _text_of(value: Any) -> str:
    sizes = value.type.tensor_type.shape.dim
    return " x ".join((s.dim_param or "?") if _is_open(s) else str(s.dim_value) for s in sizes)


def inputs_of(model: Any) -> list[Any]:
    weights = {one.name for one in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def _fix_inputs(model: Any, axes: dict[str, Shape], batch: int | None) -> None:
    inputs = inputs_of(model)
    sizes = [size for value in inputs for size in value.type.tensor_type.shape.dim]
    names = {size.dim_param for size in sizes} - {""}
    for name, shape in axes.items():
        if name in names and len(shape) == 1 and all(value.name != name for value in inputs):
            for size in sizes:
                if size.dim_param == name:
                    size.dim_value = shape[0]
        elif named := [value for value in inputs if value.name == name]:
            _set_shape(named[0], shape)
        else:
            known = ", ".join([*sorted(names), *(value.name for value in inputs)])
            raise ValueError(f"--axis names {name!r}, expected one size or shape for {known}")
    for value in inputs if batch is not None else []:
        for size in value.type.tensor_type.shape.dim[:1]:
            if _is_open(size):
                size.dim_value = max(batch or 0, 1)


def describe_open_inputs(model: Any) -> str:
    known = known_tensors(model)
    return ", ".join(
        f"{v.name} is {_text_of(v) or '?'}" for v in inputs_of(model) if v.name not in known
    )


def _strip(graph: Any) -> None:
    """Drops the values of the weights, which every round of inference would copy."""
    constants = [one.t for node in graph.node for one in node.attribute if one.HasField("t")]
    for tensor in (*graph.initializer, *constants):
        if math.prod(tensor.dims) > _MOST_FOLDED:
            tensor.CopyFrom(
                onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
            )


def _fold_constants(
    model: Any, tensors: dict[str, tuple[int, Shape]], values: dict[str, Any]
) -> bool:
    """Exporters compute sizes with operators that shape inference does not evaluate."""
    opsets = {one.domain: one.version for one in model.opset_import}
    has_changed = False
    for node in model.graph.node:
        if not node.output or node.output[0] in values:
            continue
        results = _evaluate(node, values, tensors, opsets)
        if results is None:
            continue
        values[node.output[0]] = results
        if node.op_type != "Constant":
            constant = onnx.numpy_helper.from_array(results)
            node.CopyFrom(onnx.helper.make_node("Constant", [], node.output, value=constant))
            has_changed = True
    return has_changed


def _settle_branches(
    model: Any, origins: Origins, tensors: dict[str, tuple[int, Shape]], values: dict[str, Any]
) -> bool:
    """Drops branches that never run, and gives an If the shapes that it has either way."""
    nodes, has_changed = [], False
    for node in model.graph.node:
        conditions = origins.conditions.get(node.name, ())
        if any(
            name in values and bool(values[name].any()) != wanted for name, wanted in conditions
        ):
            continue
        if node.op_type != "If":
            nodes.append(node)
            continue
        branches = origins.branches[node.name]
        shapes = [[tensors.get(name) for name in branch] for branch in branches]
        if node.input[0] in values:
            pairs = zip(branches[bool(values[node.input[0]].any())], node.output, strict=True)
            nodes += [onnx.helper.make_node("Identity", [taken], [out]) for taken, out in pairs]
            has_changed = True
            continue
        nodes.append(node)
        for out, first, second in zip(node.output, *shapes, strict=True):
            if first is not None and first == second and out not in tensors:
                known = onnx.helper.make_tensor_value_info(out, *first)
                old = [
                    one for one in (*model.graph.value_info, *model.graph.output) if one.name == out
                ]
                (old[0] if old else model.graph.value_info.add()).CopyFrom(known)
                has_changed = True
    kept = [copy.deepcopy(node) for node in nodes]
    del model.graph.node[:]
    model.graph.node.extend(kept)
    return has_changed


def _evaluate(
    node: Any, values: dict[str, Any], tensors: dict[str, tuple[int, Shape]], opsets: dict[str, int]
) -> Any:
    """The node's small result, or None."""
    names = [name for name in node.input if name]
    if len(node.output) != 1 or node.op_type.startswith(("Conv", "Random", "If", "Loop", "Scan")):
        return None
    feeds = {name: values[name] for name in names if name in values}
    if node.op_type in ("Shape", "Size") and names and names[0] in tensors:
        feeds[names[0]] = numpy.broadcast_to(numpy.float32(0), tensors[names[0]][1])
    _, shape = tensors.get(node.output[0], (0, (_MOST_FOLDED + 1,)))
    if len(feeds) < len(set(names)) or math.prod(shape) > _MOST_FOLDED:
        return None
    try:
        (result,) = onnx.reference.ReferenceEvaluator(node, opsets=opsets).run(None, feeds)
    except Exception:
        # It is then left to shape inference, like any other node.
        return None
    return numpy.asarray(result)


def infer_shapes(model: Any, origins: Origins, axes: dict[str, Shape], batch: int | None) -> Any:
    """Takes the model apart, and returns it flat and without weights."""
    for graph in graphs_in(model.graph):
        _strip(graph)
    _fix_inputs(model, axes, batch)
    try:
        flatten(model, origins)
        # Before version 4 a weight had to be an input too, which those of branches are not.
        model.ir_version = max(model.ir_version, 4)
        values = {
            one.name: onnx.numpy_helper.to_array(one)
            for one in model.graph.initializer
            if math.prod(one.dims) <= _MOST_FOLDED
            and not onnx.external_data_helper.uses_external_data(one)
        }
        while True:
            model = onnx.shape_inference.infer_shapes(model)
            tensors = known_tensors(model)
            has_folded = _fold_constants(model, tensors, values)
            if not _settle_branches(model, origins, tensors, values) and not has_folded:
                return model
    except Exception as error:
        raise ValueError(
            f"ONNX cannot infer its shapes ({error}), expected a valid model"
        ) from error
