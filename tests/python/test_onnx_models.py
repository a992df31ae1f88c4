"""`faltung tune MODEL.onnx`."""

import json
import sys

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
node = onnx.helper.make_node


def save(path, nodes, shape, weights, kind=onnx.TensorProto.FLOAT):
    graph = onnx.helper.make_graph(
        nodes,
        "model",
        [onnx.helper.make_tensor_value_info("image", kind, shape)],
        [onnx.helper.make_tensor_value_info(nodes[-1].output[0], kind, None)],
        [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    onnx.save(onnx.helper.make_model(graph), path)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.fixture
def tune(run):
    def tune(*flags, status=0):
        command = ["tune", "model.onnx", "--device=cpu", "--json", *flags]
        done = run(sys.executable, "-m", "faltung", *command, status=status)
        if status != 0:
            return done.stderr
        return [(one["name"], one["problem"]) for one in json.loads(done.stdout)["results"]]

    return tune


@pytest.fixture
def dynamic_model(tmp_path):
    nodes = [
        node("Conv", ["image", "w", "b"], ["a"], "the stem", strides=[2, 2], auto_pad="SAME_LOWER"),
        node("ConvTranspose", ["a", "v"], ["up"], strides=[2, 1], pads=[1, 0, 0, 0], group=2),
    ]
    weights = {"w": ones(16, 3, 3, 3), "b": ones(16), "v": ones(16, 1, 2, 2)}
    save(tmp_path / "model.onnx", nodes, ["N", 3, "side", "side"], weights)


@pytest.mark.usefixtures("dynamic_model")
@pytest.mark.parametrize(
    "flags",
    [["--axis=N=2", "--axis=side=8"], ["--axis=image=2x3x8x8"], ["--batch=2", "--axis=side=8"]],
)
def test_dynamic_axes_get_their_sizes(tune, flags):
    assert tune("--pass=forward", *flags) == [
        ("the_stem", "forward x=2x3x8x8 w=16x3x3x3 stride=2 pad=1:0 bias=1"),
        ("up", "backward_data x=2x2x7x5 w=16x1x2x2 stride=2x1 pad=1:0x0 groups=2"),
    ]


@pytest.mark.usefixtures("dynamic_model")
def test_every_pass_is_tuned_in_the_type_and_layout_asked_for(tune):
    layers = tune("--axis=image=1x3x4x4", "--name=the_stem", "--dtype=bf16", "--layout=nhwc")
    fields = "x=1x3x4x4 w=16x3x3x3 stride=2 pad=1:0 dtype=bf16 layout=nhwc"
    assert [problem for _, problem in layers] == [
        f"forward {fields} bias=1",
        f"backward_data {fields}",
        f"backward_filter {fields}",
    ]


@pytest.mark.usefixtures("dynamic_model")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "image is N x 3 x side x side, expected --axis"),
        (["--axis=M=1"], "'M', expected one size or shape for N, side, image"),
        (["--axis=N=many"], "'N=many', expected AXIS=8"),
        (["--axis=image=1x4x8x8"], "1x4x8x8, expected N x 3 x side x side"),
    ],
)
def test_missing_and_wrong_axes_are_explained(tune, flags, message):
    assert message in tune(*flags, status=2)


def test_shapes_that_the_graph_computes(tune, tmp_path):
    nodes = [
        node("Shape", ["image"], ["sizes"]),
        node("Mul", ["sizes", "times"], ["more"]),
        node("Div", ["more", "parts"], ["shape"]),
        node("Reshape", ["image", "shape"], ["folded"]),
        node("Conv", ["folded", "w"], ["out"], dilations=[2]),
    ]
    weights = {"times": np.array([1, 2, 1]), "parts": np.array([1, 1, 2])}
    weights["w"] = ones(1, 4, 3, dtype=np.float16)
    save(tmp_path / "model.onnx", nodes, [1, 2, "T"], weights, onnx.TensorProto.FLOAT16)
    assert tune("--pass=forward", "--axis=T=20") == [
        ("out", "forward x=1x4x10 w=1x4x3 dilation=2 dtype=f16")
    ]


def test_a_layer_whose_shape_depends_on_the_data_is_skipped_aloud(run, tmp_path):
    nodes = [
        node("Conv", ["image", "w"], ["fixed"]),
        node("Unique", ["fixed"], ["some"], axis=2),
        node("Conv", ["some", "w"], ["open"]),
    ]
    save(tmp_path / "model.onnx", nodes, [1, 1, 9], {"w": ones(1, 1, 2)})
    done = run(sys.executable, "-m", "faltung", "tune", "model.onnx", "--device=cpu")
    assert "fixed forward" in done.stdout
    assert done.stderr == "faltung: skipped 'open', whose shapes ONNX cannot infer\n"


def test_files_that_are_no_model(tune, tmp_path):
    assert "cannot read it: No such file" in tune(status=2)
    (tmp_path / "model.onnx").write_text("batch,in_channels")
    assert "expected an ONNX model" in tune(status=2)
    save(tmp_path / "model.onnx", [node("Relu", ["image"], ["out"])], [1], {})
    assert "no layer" in tune(status=2)


def test_without_the_reader_it_says_what_is_missing(tune, monkeypatch):
    monkeypatch.setenv("FALTUNG_PYTHON", "no-such-python")
    assert "cannot start no-such-python" in tune(status=2)
