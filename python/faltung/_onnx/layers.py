"""Turns Conv and ConvTranspose nodes into lines of the text form."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import onnx

from faltung._onnx.graphs import Origins
from faltung._onnx.shapes import Shape, describe_open_inputs, known_tensors

PASSES = ("forward", "backward_data", "backward_filter")

# A float32 model names no type, so that --dtype can.
_TYPES = {
    onnx.TensorProto.FLOAT: "",
    onnx.TensorProto.DOUBLE: " dtype=f64",
    onnx.TensorProto.FLOAT16: " dtype=f16",
    onnx.TensorProto.BFLOAT16: " dtype=bf16",
}
_UNKNOWN = "the shapes depend on the data or on unknown operators, expected --example"
_UNREACHED = "the shapes depend on the data, expected an --example that reaches them"
# A transposed convolution is the backward-data pass of the one from its output to its input.
_WHEN_TRANSPOSED = {"forward": "backward_data", "backward_data": "forward"}


def _joined(values: Sequence[object]) -> str:
    return "x".join(map(str, values))


def _geometry(node: Any, x: Shape, w: Shape) -> tuple[str, Shape]:
    """The fields of the node's convolution, or of the one that it transposes, and its x."""
    given = {field.name: onnx.helper.get_attribute_value(field) for field in node.attribute}
    axes = len(x) - 2
    strides, dilations = (given.get(name, [1] * axes) for name in ("strides", "dilations"))
    pads, extras = given.get("pads", [0] * 2 * axes), given.get("output_padding", [0] * axes)
    groups, auto_pad = given.get("group", 1), given.get("auto_pad", b"NOTSET").decode()
    is_transposed = node.op_type == "ConvTranspose"
    image, padding = [x[0], w[1] * groups if is_transposed else x[1]], []
    for axis, (size, taps) in enumerate(zip(x[2:], w[2:], strict=True)):
        stride, span = strides[axis], (taps - 1) * dilations[axis] + 1
        before, after = pads[axis], pads[axes + axis]
        unpadded = (size - 1) * stride + span + extras[axis]
        total = None
        if is_transposed and "output_shape" in given:
            total = unpadded - given["output_shape"][axis - axes]
        elif auto_pad.startswith("SAME"):
            total = (
                unpadded - size * stride
                if is_transposed
                else max(span - 1 - (size - 1) % stride, 0)
            )
        if total is not None:
            before = total // 2 if auto_pad == "SAME_UPPER" else math.ceil(total / 2)
            after = total - before
        image.append(unpadded - before - after if is_transposed else size)
        # A whole stride of extra output would otherwise call for one more input position.
        padding.append(f"{before}:{after - extras[axis] if extras[axis] >= stride else after}")
    fields = (
        f"x={_joined(image)} w={_joined(w)} stride={_joined(strides)} pad={_joined(padding)} "
        f"dilation={_joined(dilations)} groups={groups}"
    )
    return fields, tuple(image)


def _lines_of(
    node: Any, name: str, kind: int, x: Shape, w: Shape, passes: Sequence[str]
) -> Iterator[str]:
    fields, image = _geometry(node, x, w)
    has_bias = any(node.input[2:])
    is_transposed = node.op_type == "ConvTranspose"
    for wanted in dict.fromkeys(passes):
        own = _WHEN_TRANSPOSED.get(wanted, wanted) if is_transposed else wanted
        start = f"{own} name={name}{_TYPES[kind]}"
        if wanted != "backward_bias":
            meets_bias = wanted == "forward" or (wanted == "backward_filter" and not is_transposed)
            yield f"{start} {fields}{' bias=1' if has_bias and meets_bias else ''}"
        elif has_bias:
            yield f"{start} y={_joined(image)}" if is_transposed else f"{start} {fields}"


def layers_of(
    model: Any, origins: Origins, runs: dict[str, list[list[Shape]]] | None, passes: Sequence[str]
) -> tuple[list[str], list[dict[str, str]]]:
    """The lines, and the layers that are left out. `runs` are those of an example."""
    tensors = known_tensors(model)
    kinds = {one.name: one.type.tensor_type.elem_type for one in model.graph.value_info}
    kinds |= {name: kind for name, (kind, _) in tensors.items()}
    lines: list[str] = []
    left_out = []
    for node in (node for node in model.graph.node if "Conv" in node.op_type):
        name = origins.names[node.name]
        if node.op_type not in ("Conv", "ConvTranspose") or node.domain not in ("", "ai.onnx"):
            left_out.append(
                {"name": name, "reason": f"got {node.op_type}, expected Conv or ConvTranspose"}
            )
            continue
        inferred = [tensors[one][1] for one in node.input[:2] if one in tensors]
        found = (runs or {}).get(node.name) or (
            [inferred] if len(inferred) == len(node.input[:2]) else []
        )
        if not found:
            if inputs := describe_open_inputs(model):
                raise ValueError(
                    f"{inputs}, expected --axis NAME=SIZE for each dynamic axis, or --example"
                )
            left_out.append({"name": name, "reason": _UNKNOWN if runs is None else _UNREACHED})
        try:
            for x, w, *_ in found:
                kind = (
                    kinds.get(node.input[1]) or kinds.get(node.input[0]) or onnx.TensorProto.FLOAT
                )
                lines += _lines_of(node, name, kind, x, w, passes)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{name!r} is damaged, expected a valid {node.op_type}") from error
    return lines, left_out
