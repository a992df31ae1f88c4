"""A call on a CPU that is like an earlier one skips its checks, and must not differ otherwise."""

import faltung
import numpy as np
import pytest
import torch
from faltung import _known, _passes


@pytest.fixture
def engine():
    return faltung.Engine(select="heuristic")


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_each_pass_is_repeated_on_the_new_arrays(engine, whole, kind, monkeypatch):
    def results(x, w, dy, bias, **keywords):
        keywords |= {"stride": [2, 1], "data_format": "channels_last", "filter_format": "hwio"}
        return [
            faltung.forward(x, w, bias, **keywords),
            faltung.transposed(dy, w, bias[:3], [1, 0], **keywords),
            faltung.backward_data(dy, w, x.shape, **keywords),
            faltung.backward_filter(x, dy, w.shape, **keywords),
        ]

    shapes = (2, 8, 6, 3), (3, 2, 3, 4), (2, 3, 5, 4), (4,)
    first, second = ([kind(whole(*shape)) for shape in shapes] for _ in range(2))
    expected = results(*second, engine=engine.with_selection())
    earlier = results(*first, engine=engine)
    monkeypatch.setattr(_passes, "Call", None)
    for actual, right, old in zip(results(*second, engine=engine), expected, earlier, strict=True):
        assert type(actual) is type(right)
        assert np.asarray(actual).strides == np.asarray(right).strides
        np.testing.assert_array_equal(actual, right)
        assert not np.array_equal(actual, old)


def test_other_layouts_and_settings_are_other_calls(engine, whole):
    x, w = whole(1, 2, 6, 6), whole(2, 2, 3, 3)
    cases = [
        (x, w, {}),
        (x.swapaxes(2, 3), w, {}),
        (x, w[:, :, ::-1], {}),
        (x[:0], w, {}),
        (x.astype(np.float64), w.astype(np.float64), {}),
        (x, w, {"padding": np.int64(1)}),
        (x, w, {"padding": np.array([1, 0], np.int32)}),
        (x, w, {"flip": True}),
        (x, w, {"alpha": 2}),
    ]
    for image, weights, keywords in cases * 2:
        expected = faltung.forward(image, weights, engine=engine.with_selection(), **keywords)
        actual = faltung.forward(image, weights, engine=engine, **keywords)
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_what_a_first_call_refuses_a_later_one_refuses(engine, whole):
    x, w = torch.tensor(whole(1, 2, 6)), torch.nn.Parameter(torch.tensor(whole(2, 2, 3)))
    with torch.no_grad():
        expected = faltung.forward(x, w, None, 1, engine=engine)
        negated = faltung.forward(x._neg_view(), w, None, 1, engine=engine)
        torch.testing.assert_close(negated, -expected)
        with pytest.raises(TypeError, match="stride"):
            faltung.forward(x, w, None, 1.0, engine=engine)
    with pytest.raises(ValueError, match="requires a gradient"):
        faltung.forward(x, w, None, 1, engine=engine)


def test_few_calls_are_kept(engine, whole, monkeypatch):
    monkeypatch.setattr(_known, "_MOST_CALLS", 4)
    for length in range(3, 13):
        faltung.forward(whole(1, 1, length), whole(1, 1, 3), engine=engine)
        assert 1 <= len(engine._known_calls) <= 4
