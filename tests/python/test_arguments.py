import faltung
import numpy as np
import pytest
import torch
from scipy import signal

X = np.array([[[1, 2, 3, 4]]], np.float32)
W = np.array([[[1, 10]]], np.float32)


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"padding": "valid"}, [21, 32, 43]),
        ({"padding": "same"}, [21, 32, 43, 4]),
        ({"padding": "causal"}, [10, 21, 32, 43]),
        ({"padding": "full"}, [10, 21, 32, 43, 4]),
        ({"padding": 1, "stride": np.int64(2)}, [10, 32, 4]),
        ({"padding": [(-1, 1)]}, [32, 43, 4]),
        ({"dilation": (2,)}, [31, 42]),
        ({"alpha": -1, "bias": np.float32([30]), "activation": "relu"}, [9, 0, 0]),
        ({"alpha": -1, "activation": "leaky_relu", "slope": 0.5}, [-10.5, -16, -21.5]),
        ({"bias": np.float32([-30]), "activation": "relu6"}, [0, 2, 6]),
        ({"beta": 2, "out": np.ones((1, 1, 3), np.float32)}, [23, 34, 45]),
    ],
)
def test_options(keywords, expected):
    assert faltung.forward(X, W, **keywords).tolist() == [[expected]]


def test_an_input_activation_comes_before_the_padding():
    y = faltung.forward(0 * X, W, padding=1, input_activation="sigmoid")
    assert y.tolist() == [[[5, 5.5, 5.5, 5.5, 0.5]]]


@pytest.mark.parametrize("taps", [4, 301])
def test_the_equivalents_of_scipys_functions(whole, taps):
    x, w = whole(1000), whole(taps)
    full = {"padding": "full", "flip": True}
    for expected, keywords in [
        (signal.convolve(x, w), full),
        (signal.convolve(x, w, "same"), {"padding": [(taps // 2, (taps - 1) // 2)], "flip": True}),
        (signal.convolve(x, w, "valid"), {"flip": True}),
        (signal.correlate(x, w), {"padding": "full"}),
        (signal.lfilter(w, 1, x), {"padding": "causal", "flip": True}),
        (signal.upfirdn(w, x, down=3), {**full, "stride": 3}),
    ]:
        result = faltung.forward(x[None, None], w[None, None], **keywords)
        assert result[0, 0].tolist() == expected.round().tolist()
    upsampled = faltung.transposed(x[None, None], w[None, None], stride=20)
    assert upsampled[0, 0].tolist() == signal.upfirdn(w, x, up=20).tolist()


def test_backward_adds_to_the_arrays_that_it_is_given():
    out = (np.ones_like(X), np.ones_like(W), np.ones(1, np.float32))
    results = faltung.backward(X, W, X[..., :3], out=out, beta=1)
    assert all(result is given for result, given in zip(results, out, strict=True))
    assert [one.ravel().tolist() for one in out] == [[2, 13, 24, 31], [15, 21], [7]]


def test_the_math_flags_reach_the_engine():
    lines = []
    engine = faltung.Engine(log=lines.append)
    for dtype, flag, value in [
        ("f4", "allow_tf32", True),
        ("f2", "allow_half_accumulation", True),
        ("f4", "deterministic", True),
        ("f4", "allow_transforms", False),
    ]:
        faltung.forward(X.astype(dtype), W.astype(dtype), engine=engine, **{flag: value})
        assert lines[-1].partition(" #")[0].endswith(f" {flag}={value:d}")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": [[[1.0]]]}, TypeError, "x is a list"),
        ({"w": None}, TypeError, "w is a NoneType"),
        ({"x": X.astype(int)}, TypeError, "x has type int64"),
        ({"x": X.astype(complex)}, TypeError, "x has type complex128"),
        ({"x": X.astype(object)}, TypeError, "x has type object"),
        ({"x": X.astype(">f4")}, TypeError, "x has type >f4"),
        ({"x": np.zeros((1, 1, 4), "f4,i1")["f0"]}, TypeError, "aligned"),
        ({"x": np.zeros(17, "u1")[1:].view("f4")[None, None]}, ValueError, "x is aligned to 1 "),
        ({"x": torch.empty(1, 1, 4, device="meta")}, TypeError, "x cannot be shared"),
        ({"w": torch.tensor(W).to_sparse()}, TypeError, "w cannot be shared"),
        ({"w": W.astype(float)}, ValueError, "w has type f64, expected f32"),
        ({"x": X[0]}, ValueError, "x has 2 axes"),
        ({"x": np.array(1, "f4")}, ValueError, "x has 0 axes"),
        ({"x": X[None, None, None]}, ValueError, "x has 6 axes"),
        ({"bias": np.zeros(2, "f4")}, ValueError, "bias has shape 2, expected 1"),
        ({"stride": 0}, ValueError, "stride is 0"),
        ({"stride": 1.5}, TypeError, "stride is 1.5"),
        ({"groups": 2**64}, ValueError, "63 bits"),
        ({"padding": "wide"}, ValueError, "padding is 'wide'"),
        ({"padding": (1, 0)}, ValueError, "padding has 2 values"),
        ({"padding": [(1, 0, 1)]}, ValueError, r"expected \(before, after\)"),
        ({"activation": "tanh"}, ValueError, "activation is 'tanh'"),
        ({"activation": "leaky_relu", "slope": 2}, ValueError, "activation is 2, expected -1 to 1"),
        ({"input_activation": "tanh"}, ValueError, "input_activation is 'tanh'"),
        ({"input_activation": "leaky_relu", "input_slope": 2}, ValueError, "expected -1 to 1"),
        ({"data_format": "NHWC"}, ValueError, "data_format is 'NHWC'"),
        ({"alpha": "1"}, TypeError, "alpha is '1'"),
        ({"flip": "no"}, TypeError, "flip is 'no'"),
        ({"engine": "cpu"}, TypeError, "engine is 'cpu'"),
        ({"strides": 2}, TypeError, "keyword 'strides'"),
        ({"out": None, "beta": 1}, ValueError, "no out to add to"),
        ({"out": np.zeros((1, 3, 1), "f4")}, ValueError, r"\(1, 3, 1\), expected \(1, 1, 3\)"),
        ({"out": np.broadcast_to(np.float32(0), (1, 1, 3))}, ValueError, "out is read-only"),
        ({"out": X[..., :3]}, ValueError, "overlaps"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(changes, error, message):
    out = np.full((1, 1, 3), 7, np.float32)
    with pytest.raises(error, match=message):
        faltung.forward(**{"x": X, "w": W, "out": out, **changes})
    assert (out == 7).all()


def test_a_wrong_shape_is_refused_before_it_is_allocated():
    with pytest.raises(ValueError, match="dy has shape 1x1x3"):
        faltung.backward_data(X[..., :3], W, (1, 1, 2**45))
    with pytest.raises(ValueError, match="dy has shape 1x1x3"):
        faltung.backward_filter(X, X[..., :3], (2**45, 1, 2))
