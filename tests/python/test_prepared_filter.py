import pickle

import faltung
import numpy as np
import pytest
import torch
import torch.nn.functional as functional


@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_it_is_a_copy_that_serves_every_shape_and_both_functions(device, whole, groups, layout):
    w = torch.nn.Parameter(torch.tensor(whole(16, 16 // groups, 3, 3), device=device))
    bias, original = torch.tensor(whole(16), device=device), w.detach().clone()
    prepared = faltung.PreparedFilter(w)
    w.data.zero_()
    for side in (9, 12, 9):
        x = torch.tensor(whole(2, 16, side, side), device=device).to(memory_format=layout)
        for ours, theirs in (
            (faltung.forward, functional.conv2d),
            (faltung.transposed, functional.conv_transpose2d),
        ):
            expected = theirs(x.double(), original.double(), bias.double(), groups=groups)
            actual = ours(x, prepared, bias, groups=groups)
            torch.testing.assert_close(actual, expected.float(), rtol=0, atol=1e-2)


def test_it_is_prepared_once_for_each_of_the_recent_shapes(whole):
    engine, prepared = faltung.Engine(select="heuristic"), faltung.PreparedFilter(whole(2, 2, 3))

    def plans_made(*lengths):
        before = engine.statistics()
        for length in lengths:
            faltung.forward(
                whole(1, 2, length), prepared, out=whole(1, 2, length - 2), engine=engine
            )
        after = engine.statistics()
        # Each takes two choices: the plain one, and the one for a prepared filter.
        return (after.selections + after.cache_hits - before.selections - before.cache_hits) / 2

    assert plans_made(*range(10, 18), *range(10, 18)) == 8
    assert plans_made(10, 18, 10) == 1
    assert plans_made(11) == 1


def test_pins_formats_and_pickles(whole):
    lines = []
    x, w = whole(1, 9, 9, 8), whole(3, 3, 8, 8)[::-1]
    keywords = {"data_format": "channels_last", "filter_format": "hwio"}
    expected = faltung.forward(x, w, **keywords)
    keywords["engine"] = faltung.Engine(strict=True, log=lines.append)
    prepared = faltung.PreparedFilter(w)
    for algorithm in ("direct", "winograd:tile=2", "implicit_gemm"):
        actual = faltung.forward(x, prepared, algorithm=algorithm, **keywords)
        np.testing.assert_allclose(actual, expected, atol=1e-3)
        assert f"picked {algorithm}" in lines[-1]
    actual = faltung.forward(x, pickle.loads(pickle.dumps(prepared)), **keywords)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_bad_input(whole):
    with pytest.raises(TypeError, match="w is a list"):
        faltung.PreparedFilter([1.0])
    prepared = faltung.PreparedFilter(whole(2, 2, 3))
    with pytest.raises(ValueError, match="has 2 input channels per group, expected 3"):
        faltung.forward(whole(1, 3, 9), prepared)
    with pytest.raises(TypeError, match="w is a PreparedFilter"):
        faltung.backward_data(whole(1, 2, 7), prepared, (1, 2, 9))


@pytest.mark.usefixtures("gpu")
def test_a_filter_on_another_device_is_refused(whole):
    with pytest.raises(ValueError, match="w is on cpu, expected cuda:0"):
        faltung.forward(torch.ones(1, 2, 9, device="cuda"), faltung.PreparedFilter(whole(2, 2, 3)))
