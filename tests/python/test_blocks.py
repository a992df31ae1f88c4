"""The keywords that make a convolution a block, held against PyTorch's layers in float64."""

import faltung
import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812


def draw(device, *shapes):
    torch.manual_seed(0)
    return [torch.rand(shape, device=device) * 2 - 0.5 for shape in shapes]


def expect_near(result, expected):
    torch.testing.assert_close(result.double(), expected, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_a_prologue(device, mode):
    x, x2, w, scale, shift = draw(device, (2, 3, 4, 5), (2, 5, 4, 5), (6, 8, 3, 3), (2, 8), (8,))
    image = torch.cat([x, x2], 1).double() * scale[..., None, None] + shift[:, None, None]
    image = F.pad(F.interpolate(F.silu(image), scale_factor=(2, 3)), (1, 1, 2, 0), mode)
    block = {"x2": x2, "input_scale": scale, "input_shift": shift, "input_activation": "silu"}
    block |= {"upsample": (2, 3), "padding": [(2, 0), 1], "padding_mode": mode}
    y = faltung.forward(x, w, **block)
    expect_near(y, F.conv2d(image, w.double()))
    dy = torch.rand_like(y) / 100
    expected = torch.nn.grad.conv2d_weight(image, w.shape, dy.double())
    expect_near(faltung.backward_filter(x, dy, w.shape, **block), expected)


def test_an_epilogue_and_its_statistics_with_channels_last(device):
    x, x2, w, addend, old = draw(device, (2, 2, 4), (2, 7, 4), (6, 4, 3), (2, 7, 6), (2, 7, 6))
    bias, scale, gain, offset = draw(device, 6, 6, 6, 6)
    sums = F.conv1d(torch.cat([x, x2], 1).double().mT, w.double()).mT
    sums = sums * scale + 0.5 * old - 2 * addend + bias
    expected = F.gelu(F.layer_norm(sums, (6,), gain.double(), offset.double(), 1e-3))
    mean, variance = torch.empty(2, 2, 3, device=device)
    block = {"x2": x2, "join": "time", "scale": scale, "addend": addend, "gamma": -2, "beta": 0.5}
    block |= {"norm": "layer", "epsilon": 1e-3, "norm_scale": gain, "norm_shift": offset}
    block |= {"activation": "gelu", "mean": mean, "variance": variance}
    expect_near(
        faltung.forward(x, w, bias, out=old, data_format="channels_last", **block), expected
    )
    groups = expected.view(2, 7, 3, 2)
    expect_near(mean, groups.mean((1, 3)))
    expect_near(variance, groups.var((1, 3), correction=0))


def test_the_gradient_through_an_activation_and_its_sums(device):
    saved, w, dy, mean, scale = draw(device, (2, 7, 4), (6, 4, 3), (2, 5, 6), 4, (2, 4))
    distances = saved.double() - mean
    z = (distances * scale[:, None]).requires_grad_()
    F.conv1d(F.silu(z).mT, w.double()).mT.backward(dy.double())
    sums, products = torch.empty(2, 4, device=device)
    block = {"saved": saved, "saved_mean": mean, "saved_scale": scale, "activation": "silu"}
    block |= {"sum": sums, "product_sum": products, "data_format": "channels_last"}
    expect_near(faltung.backward_data(dy, w, saved.shape, **block), z.grad)
    expect_near(sums, z.grad.sum((0, 1)))
    expect_near(products, (z.grad * distances).sum((0, 1)))


def test_a_transposed_convolution_with_a_norm_and_a_prepared_filter(device):
    x, w = draw(device, (1, 4, 3, 3), (4, 8, 2, 2))
    expected = F.normalize(F.conv_transpose2d(x.double(), w.double(), stride=2), dim=1) * 3
    prepared = faltung.PreparedFilter(w)
    expect_near(faltung.transposed(x, prepared, stride=2, norm="l2", norm_factor=3), expected)


def test_a_repeated_call_reads_its_own_arrays():
    x, w = np.ones((1, 1, 3), np.float32), np.ones((1, 1, 1), np.float32)
    for value in range(3):
        assert (faltung.forward(x, w, addend=np.full_like(x, value)) == 1 + value).all()


def test_bad_parts_are_named():
    x, w = np.ones((1, 2, 3), np.float32), np.ones((4, 2, 1), np.float32)
    for keywords, message in [
        ({"padding_mode": "mirror"}, "padding_mode is .*mirror"),
        ({"scale": np.ones(3, np.float32)}, "scale has shape 3, expected 4"),
        ({"mean": np.ones(4, np.float32)}, "expected both"),
        ({"x2": x[..., :2]}, "x2 has shape 1x2x2, expected 1x2x3"),
    ]:
        with pytest.raises(ValueError, match=message):
            faltung.forward(x, w, **keywords)
    dy = np.ones((1, 4, 3), np.float32)
    for keywords in ({"addend": x}, {"norm": "rms"}, {"padding_mode": "circular"}):
        with pytest.raises(ValueError, match="expected"):
            faltung.backward(x, w, dy, **keywords)
