"""Turns Conv and ConvTranspose nodes into lines of the text form."""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import onnx

from faltung._onnx.shapes import Shape, describe_open_inputs, graphs_in, known_tensors

PASSES = ("forward", "backward_data", "backward_filter")

# A float32 model names no type, so that --dtype can.
_TYPES = {
    onnx.TensorProto.FLOAT: "",
    onnx.TensorProto.DOUBLE: " dtype=f64",
    onnx.TensorProto.FLOAT16: " dtype=f16",
    onnx.TensorProto.BFLOAT16: " dtype=bf16",
}
_UNSUPPORTED = ("ConvInteger", "QLinearConv", "DeformConv", "FusedConv", "NhwcConv")
# A transposed convolution is the backward-data pass of the one from its output to its input.
_WHEN_TRANSPOSED = {"forward": "backward_data", "backward_data": "forward"}


def _joined(values: Sequence[object]) -> str:
    return "x".join(map(str, values))


def _geometry(node: Any, x: Shape, w: Shape) -> str:
    """The fields of the node's convolution, or of the one that it transposes."""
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
    return (
        f"x={_joined(image)} w={_joined(w)} stride={_joined(strides)} pad={_joined(padding)} "
        f"dilation={_joined(dilations)} groups={groups}"
    )


def _lines_of(
    node: Any, name: str, tensors: dict[str, tuple[int, Shape]], passes: Sequence[str]
) -> Iterator[str]:
    (kind, x), (_, w) = tensors[node.input[0]], tensors[node.input[1]]
    fields = f"name={name} {_geometry(node, x, w)}{_TYPES[kind]}"
    has_bias = any(node.input[2:])
    is_transposed = node.op_type == "ConvTranspose"
    for wanted in dict.fromkeys(passes):
        own = _WHEN_TRANSPOSED.get(wanted, wanted) if is_transposed else wanted
        if wanted != "backward_bias":
            yield f"{own} {fields}{' bias=1' if has_bias and wanted == 'forward' else ''}"
        elif has_bias:
            yield f"{own} name={name} y={_joined(tensors[node.output[0]][1])}{_TYPES[kind]}"


def layers_of(model: Any, passes: Sequence[str]) -> Iterator[str]:
    tensors = known_tensors(model)
    for node in (node for graph in graphs_in(model.graph) for node in graph.node):
        name = "_".join(str(node.name or "".join(node.output)).split())
        if node.op_type in _UNSUPPORTED:
            print(f"faltung: skipped {name!r}, which is a {node.op_type}", file=sys.stderr)
        if node.op_type not in ("Conv", "ConvTranspose") or node.domain not in ("", "ai.onnx"):
            continue
        if any(operand not in tensors for operand in node.input[:2]):
            if inputs := describe_open_inputs(model):
                raise ValueError(f"{inputs}, expected --axis NAME=SIZE for each dynamic axis")
            print(f"faltung: skipped {name!r}, whose shapes ONNX cannot infer", file=sys.stderr)
            continue
        try:
            yield from _lines_of(node, name, tensors, passes)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{name!r} is damaged, expected a valid {node.op_type}") from error
