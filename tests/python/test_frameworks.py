"""Each framework's arrays go in without a copy, and come out as its own."""

import faltung
import numpy as np
import pytest
import torch

SIGNAL = np.array([[[1, 2, 3, 4]]], np.float32)
TAPS = np.array([[[1, 10]]], np.float32)
FILTERED = [[[21, 32, 43]]]


class Plain:
    """Knows DLPack before version 1, and nothing else."""

    def __init__(self, array):
        self.array = np.array(array)

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def jax_on(platform):
    jax = pytest.importorskip("jax")
    return lambda array: jax.device_put(array, jax.devices(platform)[0])


MAKERS = {
    "numpy": lambda: np.array,
    "torch": lambda: torch.tensor,
    "jax": lambda: jax_on("cpu"),
    "torch-gpu": lambda: lambda array: torch.tensor(array, device="cuda"),
    "cupy-gpu": lambda: pytest.importorskip("cupy").array,
    "jax-gpu": lambda: jax_on("gpu"),
}


@pytest.fixture(params=MAKERS)
def make(request):
    if request.param.endswith("gpu"):
        request.getfixturevalue("gpu")
    return MAKERS[request.param]()


def test_results_are_of_the_first_arguments_kind(make):
    x, w = make(SIGNAL), make(TAPS)
    y = faltung.forward(x, w)
    gradients = faltung.backward(x, w, make(SIGNAL[..., :3]))
    assert y.tolist() == FILTERED
    assert [one.tolist() for one in gradients] == [[[[1, 12, 23, 30]]], [[[14, 20]]], [6]]
    for result in (y, *gradients):
        assert (type(result), result.dtype, result.device) == (type(x), x.dtype, x.device)


def test_an_empty_batch_gives_an_empty_result(make):
    assert tuple(faltung.forward(make(SIGNAL[:0]), make(TAPS)).shape) == (0, 1, 3)


def test_kinds_mix():
    y = faltung.forward(torch.tensor(SIGNAL), jax_on("cpu")(TAPS), Plain(np.float32([100])))
    assert torch.equal(y, torch.tensor(FILTERED) + 100.0)


def test_a_kind_that_cannot_be_made_needs_out():
    with pytest.raises(TypeError, match=r"is a Plain.*out="):
        faltung.forward(Plain(SIGNAL), TAPS)
    out = Plain(SIGNAL[..., :3])
    assert faltung.forward(Plain(SIGNAL), TAPS, out=out) is out
    assert out.array.tolist() == FILTERED


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_types(device, dtype):
    x, w, y = (
        torch.tensor(array, dtype=dtype, device=device) for array in (SIGNAL, TAPS, FILTERED)
    )
    torch.testing.assert_close(faltung.forward(x, w), y, rtol=0, atol=0)


def test_numpy_views_of_every_kind():
    backwards = SIGNAL[..., ::-1].copy()[..., ::-1]
    broadcast = np.broadcast_to(backwards, (2, 1, 4))
    assert not broadcast.flags.writeable
    assert faltung.forward(broadcast, TAPS).tolist() == FILTERED * 2
    canvas = np.zeros((1, 1, 7), np.float32)
    faltung.forward(SIGNAL, TAPS, out=canvas[..., 5::-2])
    assert canvas.tolist() == [[[0, 43, 0, 32, 0, 21, 0]]]


def test_the_memory_layout_is_kept(whole):
    x = torch.tensor(whole(2, 3, 5, 5)).to(memory_format=torch.channels_last)
    w = torch.tensor(whole(4, 3, 2, 2))
    y = faltung.forward(x, w)
    dx, dw, _ = faltung.backward(x, w, y)
    assert y.stride() == (64, 1, 16, 4)
    assert (dx.stride(), dw.stride()) == (x.stride(), w.stride())
    assert faltung.forward(x[..., 1::2], w).is_contiguous(memory_format=torch.channels_last)
    assert faltung.forward(np.asfortranarray(x), w).flags.f_contiguous


@pytest.mark.parametrize("data_format", ["channels_first", "channels_last"])
def test_one_channel_gives_a_contiguous_result(whole, data_format):
    x = whole(2, 1, 5, 5) if data_format == "channels_first" else whole(2, 5, 5, 1)
    assert faltung.forward(
        torch.tensor(x), whole(4, 1, 2, 2), data_format=data_format
    ).is_contiguous()


def test_pytorchs_lazy_sign_counts():
    negated = torch.complex(torch.tensor(SIGNAL), -torch.tensor(SIGNAL)).conj().imag
    assert negated.is_neg()
    assert faltung.forward(negated, TAPS).tolist() == FILTERED
    with pytest.raises(ValueError, match="out is a negated view"):
        faltung.forward(SIGNAL, TAPS, out=negated[..., :3])


def test_autograd_is_never_cut_silently():
    w = torch.nn.Parameter(torch.tensor(TAPS))
    with pytest.raises(ValueError, match="w requires a gradient"):
        faltung.forward(torch.tensor(SIGNAL), w)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert faltung.forward(torch.tensor(SIGNAL), w).tolist() == FILTERED
    saved = torch.ones(1, 1, 3)
    loss = (saved * w.sum()).sum()
    faltung.forward(SIGNAL, TAPS, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_jax_arrays_are_never_written_or_traced():
    jax = pytest.importorskip("jax")
    with pytest.raises(TypeError, match="out is a JAX array"):
        faltung.forward(SIGNAL, TAPS, out=jax.numpy.zeros((1, 1, 3)))
    with pytest.raises(TypeError, match=r"x .*DLPack"):
        jax.jit(lambda x: faltung.forward(x, TAPS))(SIGNAL)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("first", ["torch", "cupy"])
def test_a_call_waits_for_the_work_on_its_inputs_streams(first):
    cupy = pytest.importorskip("cupy")
    w = torch.zeros(1, 1, 2, device="cuda")
    taps = torch.tensor(TAPS, device="cuda")
    x = torch.tensor(SIGNAL, device="cuda") if first == "torch" else cupy.array(SIGNAL)
    faltung.forward(x, w)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        torch.cuda._sleep(200_000_000)
        w.copy_(taps)
        assert faltung.forward(x, w).tolist() == FILTERED
