"""`faltung tune MODEL.onnx`."""

import json
import os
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
    onnx.save(
        onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", 17)]),
        path,
    )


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
        f"backward_filter {fields} bias=1",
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


@pytest.fixture
def data_dependent_model(tmp_path):
    nodes = [
        node("Conv", ["image", "w"], ["fixed"]),
        node("Unique", ["fixed"], ["some"], axis=2),
        node("Conv", ["some", "w"], ["open"]),
    ]
    save(tmp_path / "model.onnx", nodes, [1, 1, 9], {"w": ones(1, 1, 2)})


@pytest.mark.usefixtures("data_dependent_model")
def test_a_layer_whose_shape_depends_on_the_data_is_left_out_aloud(run):
    done = run(sys.executable, "-m", "faltung", "tune", "model.onnx", "--device=cpu", "--json")
    assert [one["name"] for one in json.loads(done.stdout)["left_out"]] == ["open"]
    assert "left out open: the shapes depend on the data" in done.stderr


@pytest.mark.usefixtures("data_dependent_model")
def test_an_example_finds_it(tune, tmp_path):
    image = np.array([[[0, 0, 0, 1, 1, 1, 2, 2, 2]]], np.float64)
    np.save(tmp_path / "image.npy", image)
    np.savez(tmp_path / "all.npz", image=image)
    np.savez(tmp_path / "other.npz", picture=image)
    for example in ("image.npy", "image=image.npy", "all.npz"):
        assert tune("--pass=forward", "--example", example)[1] == (
            "open",
            "forward x=1x1x5 w=1x1x2",
        )
    assert "has picture, expected image" in tune("--example=other.npz", status=2)


def save_text(tmp_path, text):
    header = '<ir_version: 9, opset_import: ["": 17, "own": 1]>\n'
    onnx.save(onnx.parser.parse_model(header + text), tmp_path / "model.onnx")


def branch(name, taps):
    weights = f"float[1,2,{taps}] w = {{{','.join('0' * 2 * taps)}}}"
    return f"""{name}_branch = {name} () => (float[] out) <{weights}> {{
        length = Shape <start = 2> (image)
        half = Div (length, two)
        shape = Concat <axis = 0> (lead, half)
        folded = Reshape (image, shape)
        ["{name}"] out = Conv <auto_pad = "SAME_UPPER"> (folded, w)
    }}"""


@pytest.mark.parametrize(
    ("condition", "names"),
    [
        ("c = Identity (flag)", ["then", "else"]),
        ("s = Shape <start = 2> (image)\nc = Less (s, two)", ["else"]),
    ],
)
def test_branches_have_their_own_tensors_and_computed_shapes(tune, tmp_path, condition, names):
    save_text(
        tmp_path,
        f"""g (float[1,1,T] image, bool flag) => (float[] y)
        <int64[1] two = {{2}}, int64[2] lead = {{1, 2}}, float[1,1,1] v = {{0}}> {{
            {condition}
            chosen = If (c) <{branch("then", 3)}, {branch("else", 1)}>
            ["after"] y = Conv (chosen, v)
        }}""",
    )
    layers = {"then": "forward x=1x2x8 w=1x2x3 pad=1", "else": "forward x=1x2x8 w=1x2x1"}
    assert tune("--pass=forward", "--axis=T=16") == [
        *((name, layers[name]) for name in names),
        ("after", "forward x=1x1x8 w=1x1x1"),
    ]


def test_functions_and_loops(tune, tmp_path):
    save_text(
        tmp_path,
        """g (float[1,1,9] image) => (float[] y)
        <float[1,1,2] w = {0, 0}, int64 rounds = {2}, bool go = {1}> {
            once = own.Shorten (image, w)
            y = Loop (rounds, go, once)
            <body = body (int64 i, bool on, float[] h) => (bool still, float[] next) {
                still = Identity (on)
                next = own.Shorten (h, w)
            }>
        }
        <domain: "own", opset_import: ["": 17]>
        Shorten (a, b) => (c) { c = Conv (a, b) }""",
    )
    np.save(tmp_path / "image.npy", ones(1, 1, 9))
    for flags, lengths in [((), (9, 8)), (("--example=image.npy",), (9, 8, 7))]:
        found = [problem for _, problem in tune("--pass=forward", *flags)]
        assert found == [f"forward x=1x1x{length} w=1x1x2" for length in lengths]


@pytest.mark.skipif("FALTUNG_DOWNLOAD_MODELS" not in os.environ, reason="it downloads a model")
def test_a_piper_voice_loses_no_layer(tune, tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    path = hub.hf_hub_download(
        "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    )
    (tmp_path / "model.onnx").symlink_to(path)
    np.savez(
        tmp_path / "text.npz", input=[range(1, 13)], input_lengths=[12], scales=[0.667, 1, 0.8]
    )
    layers = [one for one in onnx.load(path).graph.node if one.op_type.startswith("Conv")]
    found = tune("--pass=forward", "--select=heuristic", "--example=text.npz")
    assert [name for name, _ in found] == [one.name for one in layers]


def test_files_that_are_no_model(tune, tmp_path):
    assert "cannot read it: No such file" in tune(status=2)
    (tmp_path / "model.onnx").write_text("batch,in_channels")
    assert "expected an ONNX model" in tune(status=2)
    save(tmp_path / "model.onnx", [node("Relu", ["image"], ["out"])], [1], {})
    assert "no layer" in tune(status=2)


def test_without_the_reader_it_says_what_is_missing(tune, monkeypatch):
    monkeypatch.setenv("FALTUNG_PYTHON", "no-such-python")
    assert "cannot start no-such-python" in tune(status=2)
