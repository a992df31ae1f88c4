"""Masks, silence, no-data values and NaN under default settings, whichever algorithm wins."""

import faltung.torch
import numpy as np
import pytest
import torch
import torch.nn.functional as functional


@pytest.fixture(autouse=True, params=["tune", "deferred"])
def engine(request):
    """The default runs the cost model's pick at first, and later the winner of a race."""
    faltung.torch.configure(select=request.param, race_pytorch=False)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def by_definition(convolve, x, w, **options):
    """The float64 result, and the sum of the magnitudes of each output's terms."""
    x, w = x.cpu().double(), w.cpu().double()
    return convolve(x, w, **options), convolve(x.abs(), w.abs(), **options)


def assert_within_window_bound(y, expected, magnitudes):
    is_tf32 = y.is_cuda and torch.backends.cudnn.allow_tf32
    bound = (2e-3 if is_tf32 else 1e-5) * magnitudes + torch.finfo(y.dtype).tiny
    assert int((~((y.cpu() - expected).abs() <= bound)).sum()) == 0


def test_a_nan_reaches_only_the_later_outputs_of_a_long_causal_filter(device):
    x = torch.randn(1, 1, 32768, device=device)
    x[..., 30000] = torch.nan
    y = faltung.torch.conv1d(functional.pad(x, (1023, 0)), torch.randn(1, 1, 1024, device=device))
    assert y.isnan().flatten().nonzero().flatten().tolist() == list(range(30000, 31024))


def test_counts_under_a_mask_are_exact(device):
    mask = torch.ones(1, 64, 64, 64)
    mask[..., 17:46, 17:46] = 0
    ones = torch.ones(64, 64, 3, 3)
    counts = faltung.torch.conv2d(mask.to(device), ones.to(device), padding=1)
    expected, _ = by_definition(functional.conv2d, mask, ones, padding=1)
    assert torch.equal(counts.cpu().double(), expected)


def test_the_mean_square_of_silence_is_zero(device):
    x = torch.randn(1, 1, 48000, device=device)
    x[..., 16000:32000] = 0
    level = faltung.torch.conv1d(x * x, torch.full((1, 1, 4096), 1 / 4096, device=device)).sqrt()
    assert not level.isnan().any()
    assert (level == 0).flatten().nonzero().flatten().tolist() == list(range(16000, 32000 - 4095))


def test_a_no_data_pixel_spoils_only_its_windows(device):
    image = torch.rand(1, 1, 512, 512)
    image[..., 200, 300] = -3.4e38
    mean = torch.full((1, 1, 41, 41), 1 / 41**2)
    y = faltung.torch.conv2d(image.to(device), mean.to(device))
    # Two passes, since PyTorch would unfold 3 GB for one.
    expected = image.double()
    for shape in (41, 1), (1, 41):
        expected = functional.avg_pool2d(expected, shape, stride=1)
    assert_within_window_bound(y, expected, expected.abs())


def test_infinities_of_one_sign_sum_to_infinity(device):
    x = torch.full((1, 32, 16, 16), torch.inf, device=device)
    assert faltung.torch.conv2d(x, torch.ones(32, 32, 3, 3, device=device)).isposinf().all()


def test_rows_that_a_filters_mask_hides_do_not_leak(device):
    x = torch.randn(2, 64, 32, 32)
    x[:, :, 16:] *= 1e4
    w = torch.randn(64, 64, 9)
    w[..., 5:] = 0
    w = w.view(64, 64, 3, 3)
    y = faltung.torch.conv2d(x.to(device), w.to(device), padding=1)
    assert_within_window_bound(y, *by_definition(functional.conv2d, x, w, padding=1))


def test_a_causal_layer_has_no_gradient_for_future_samples(device):
    x = torch.randn(1, 128, 2000, device=device, requires_grad=True)
    w = torch.randn(128, 128, 7, device=device)
    y = faltung.torch.conv1d(functional.pad(x, (54, 0)), w, dilation=9)
    y[..., :1000].square().sum().backward()
    assert x.grad[..., :1000].all()
    assert not x.grad[..., 1000:].any()


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options", "reached"),
    [
        ((8, 96, 56, 56), (96, 1, 7, 7), {"padding": 3, "groups": 96}, 49),
        ((8, 256, 1, 1030), (256, 1, 1, 31), {"groups": 256}, 31),
        ((8, 3, 224, 224), (64, 3, 7, 7), {"padding": 3, "stride": 2}, 576),
    ],
    ids=["depthwise", "causal", "stem"],
)
def test_one_nan_in_bf16(device, channels_last, x_shape, w_shape, options, reached):
    order = torch.channels_last if channels_last else torch.contiguous_format
    x, w = (
        torch.randn(shape).to(device, torch.bfloat16, memory_format=order)
        for shape in (x_shape, w_shape)
    )
    x[3, 1, min(30, x_shape[2] - 1), 40] = torch.nan
    assert int(faltung.torch.conv2d(x, w, **options).isnan().sum()) == reached


@pytest.mark.parametrize(
    ("algorithm", "device"),
    [("fft", "cpu"), ("whole_fft", "cpu"), ("fft", "cuda")],
    indirect=["device"],
)
def test_a_loud_tone_leaves_its_quiet_neighbours_within_the_bound_of_f64(algorithm, device):
    """The tone's rounding errors reach other frequencies, where this filter's gain is large."""
    taps, random = 16384, np.random.default_rng(1)
    engine = faltung.torch.engine().with_selection(algorithm=algorithm, strict=True)
    w = random.random(taps)
    times = np.arange(100_000)
    for level in (1e-6, 1e-5, 1e-4):
        quiet = level * (1 + random.random(times.size))
        x = np.where(times // (taps * 3 // 2) % 2 == 0, 0.3 * np.cos(np.pi * times), quiet)
        operands = (torch.tensor(one[None, None], device=device) for one in (x, w))
        y = faltung.forward(*operands, engine=engine)[0, 0].cpu().numpy()
        for start in range(taps * 3 // 2, taps * 2, 128):
            exact = (x[start : start + taps].astype(np.longdouble) * w).sum()
            assert abs(y[start] - exact) <= 1e-12 * exact
