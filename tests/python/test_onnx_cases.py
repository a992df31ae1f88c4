"""ONNX's Conv and ConvTranspose cases, from the folder that FALTUNG_PUBLIC_DATA names."""

import json
import os
import sys
from pathlib import Path

import faltung
import numpy as np
import onnx
import pytest

ROOT = os.environ.get("FALTUNG_PUBLIC_DATA")
if ROOT is None:
    pytest.skip("FALTUNG_PUBLIC_DATA is not set", allow_module_level=True)
CASES = sorted(model.parent for model in Path(ROOT, "onnx").glob("*/*/model.onnx"))


def read_case(folder):
    def load(name):
        return onnx.numpy_helper.to_array(onnx.load_tensor(folder / "test_data_set_0" / name))

    graph = onnx.load(folder / "model.onnx").graph
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    inputs = [value.name for value in graph.input if value.name not in values]
    values |= {name: load(f"input_{number}.pb") for number, name in enumerate(inputs)}
    (node,) = graph.node
    attributes = {field.name: onnx.helper.get_attribute_value(field) for field in node.attribute}
    return node.op_type, [values[name] for name in node.input], attributes, load("output_0.pb")


def test_all_cases_are_there():
    assert len(CASES) == 45


@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
def test_case(folder):
    operator, operands, attributes, expected = read_case(folder)
    image, taps = (np.array(operand.shape[2:]) for operand in operands[:2])
    stride = np.array(attributes.get("strides", 1))
    dilation = np.array(attributes.get("dilations", 1))
    span = (taps - 1) * dilation + 1
    auto_pad = attributes.get("auto_pad", b"NOTSET").decode()
    keywords = {"stride": stride, "dilation": dilation, "groups": attributes.get("group", 1)}
    total = None
    if operator == "Conv":
        run = faltung.forward
        if auto_pad.startswith("SAME"):
            total = np.maximum(span - 1 - (image - 1) % stride, 0)
    else:
        run = faltung.transposed
        extra = keywords["output_padding"] = np.array(attributes.get("output_padding", 0))
        if "output_shape" in attributes or auto_pad.startswith("SAME"):
            wanted = attributes.get("output_shape", image * stride)
            total = (image - 1) * stride + span + extra - wanted
    if total is None:
        padding = np.reshape(attributes.get("pads", [0, 0]), (2, -1)).T
    else:
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        padding = np.stack([before, total - before], axis=1)
    np.testing.assert_allclose(
        run(*operands, padding=padding, **keywords), expected, 1e-5, 1e-6, strict=True
    )


@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
def test_the_layer_that_tune_reads_gives_the_same_output(folder, run, tmp_path):
    operator, (x, w, *bias), _, expected = read_case(folder)
    reader = "import sys, faltung._onnx as reader; reader.main(sys.argv[1:])"
    read = run(sys.executable, "-c", reader, f"--model={folder / 'model.onnx'}", "--pass=forward")
    (line,) = json.loads(read.stdout)["layers"].splitlines()
    files = {"x" if operator == "Conv" else "dy": x, "w": w} | dict(
        zip(["bias"], bias, strict=False)
    )
    for name, array in files.items():
        np.save(tmp_path / name, array)
    problem = " ".join(word for word in line.split() if not word.startswith("name="))
    flags = [f"--{name}={name}.npy" for name in files]
    run(sys.executable, "-m", "faltung", "run", problem, *flags, "--out=y.npy", "--device=cpu")
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, 1e-5, 1e-6, strict=True)
