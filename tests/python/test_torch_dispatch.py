"""`enable`, the race with PyTorch's own kernel, and the summary."""

import re
import signal
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import faltung.torch
import pytest
import torch
from faltung.torch import _describe
from strategies import calls_on, whole_tensor
from torch import nn

pytestmark = pytest.mark.usefixtures("torch_engine")


def test_enable_and_disable_nest(torch_engine):
    def is_served():
        before = calls_on(torch_engine)
        torch.conv1d(torch.ones(1, 1, 3), torch.ones(1, 1, 2))
        return calls_on(torch_engine) > before

    assert not is_served()
    with faltung.torch.enable():
        with faltung.torch.enable():
            assert is_served()
        assert is_served()
    assert not is_served()
    faltung.torch.enable()
    assert is_served()
    faltung.torch.disable()
    assert not is_served()


def test_threads_convolve_while_another_turns_it_on_and_off():
    x, w = torch.ones(1, 4, 64), torch.ones(4, 4, 3, requires_grad=True)

    def sums(_):
        y = torch.conv1d(x, w)
        return y.sum().item(), torch.autograd.grad(y.sum(), w)[0].sum().item()

    with ThreadPoolExecutor(3) as pool:
        with faltung.torch.enable():
            pool.submit(sums, 0).result()
        results = pool.map(sums, range(500))
        for _ in range(500):
            with faltung.torch.enable():
                time.sleep(0)
        assert set(results) == {(12 * 4 * 62, 62 * 48)}


def step(layer, x):
    y = layer(x)
    return y, torch.autograd.grad(y, [x, *layer.parameters()], y.detach().sign())


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_pytorchs_kernel_runs_the_passes_that_it_wins(kind):
    layer, x = kind(32, 32, 3, 2).double(), whole_tensor(2, 32, 21, 21).requires_grad_()
    expected = step(layer, x)
    # Without workspace we have only plain loops, which take some thirty times as long.
    faltung.torch.configure(workspace_limit=0, algorithm={"backward_filter": "simple"})
    with faltung.torch.enable():
        actual = step(layer, x)
    torch.testing.assert_close(actual, expected)
    assert torch.equal(actual[0], expected[0])
    picks = [row.pick for row in faltung.torch.summary().rows]
    assert picks[:2] == ["PyTorch", "PyTorch"]
    assert "simple" in picks[2]


def test_a_faster_kernel_of_pytorchs_that_fails_the_check_loses_and_the_summary_says_so():
    faltung.torch.configure(workspace_limit=0)
    # It rounds each tap's sum to the type.
    x, w = torch.ones(2, 32, 30, 30, dtype=torch.half), torch.ones(32, 32, 3, 3, dtype=torch.half)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert (faltung.torch.conv_transpose2d(x, w)[..., 9, 9] == 288).all()
    (row,) = faltung.torch.summary().rows
    assert row.pick == "simple"
    assert "PyTorch's kernel is out: failed the check" in row.note
    assert "Faltung costs" in str(faltung.torch.summary())


@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError])
def test_a_signal_during_tuning_reaches_the_caller_as_its_own_exception(kind):
    def handle(*_):
        raise kind

    def call_while_tuning():
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
        faltung.torch.conv2d(x, w)
        time.sleep(0)

    # Tuning has to last far longer than a busy machine takes to deliver the signal.
    x, w = torch.ones(8, 64, 112, 112), torch.ones(64, 64, 3, 3)
    faltung.torch.configure(select="exhaustive")
    earlier = signal.signal(signal.SIGVTALRM, handle)
    try:
        with pytest.raises(kind):
            call_while_tuning()
    finally:
        signal.signal(signal.SIGVTALRM, earlier)
    assert faltung.torch.engine().statistics().tunings == 0


def test_pytorchs_errors_keep_their_types():
    faltung.torch.enable()
    with pytest.raises(NotImplementedError, match="Bool"):
        torch.conv1d(torch.ones(1, 1, 3, dtype=torch.bool), torch.ones(1, 1, 2, dtype=torch.bool))


def test_a_call_keeps_no_tensor_alive():
    faltung.torch.enable()
    for dtype in (torch.float32, torch.int64):
        tensors = [torch.ones(shape, dtype=dtype) for shape in [(1, 1, 3), (1, 1, 2), (1,)]]
        tensors += [torch.conv1d(*tensors) for _ in range(2)]
        storages = [weakref.ref(one.untyped_storage()) for one in tensors]
        del tensors
        assert [one() for one in storages] == [None] * 5


def test_the_summary_has_each_layers_calls_and_times(device):
    faltung.torch.configure()
    model = nn.Sequential(nn.Conv2d(3, 4, 3), *(nn.Conv2d(4, 4, 1) for _ in range(2))).to(device)
    with faltung.torch.enable():
        for _ in range(3):
            model(torch.ones(2, 3, 8, 8, device=device)).square().sum().backward()
    summary = faltung.torch.summary()
    assert [(row.name, row.direction, row.calls) for row in summary.rows] == [
        ("0", "forward", 3),
        ("0", "backward_filter", 3),
        ("1", "forward", 6),
        ("1", "backward_data", 6),
        ("1", "backward_filter", 6),
    ]
    ours = [row for row in summary.rows if row.pick != "PyTorch"]
    saved = sum(row.calls * (row.pytorch_seconds - row.seconds) for row in ours)
    assert summary.saved_seconds_per_step == pytest.approx(saved / 3)
    assert f"0: x=2x3x8x8 w=4x3x3x3 f32 {device}" in str(summary)
    assert re.search(rf"each of 3 steps, Faltung \w+ {abs(saved) / 3e-3:.3f} ms", str(summary))


def test_a_stream_of_sizes_shares_a_row():
    faltung.torch.configure(select="heuristic")
    for length in range(2, 50):
        faltung.torch.conv1d(torch.ones(1, 1, length), torch.ones(1, 1, 2))
    assert [row.calls for row in faltung.torch.summary().rows] == [1] * 8 + [40]


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("filter_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("channels", "taps", "groups"), [(1, 3, 1), (4, 1, 1), (4, 3, 4)])
def test_other_sizes_need_no_python(monkeypatch, batch, filter_format, channels, taps, groups):
    faltung.torch.configure(select="heuristic")
    layer = nn.Conv2d(channels, 4, taps, (2, 1), groups=groups).to(memory_format=filter_format)
    described, forward = [], _describe._Call.forward
    monkeypatch.setattr(
        _describe._Call, "forward", lambda *all: described.append(1) or forward(*all)
    )
    # PyTorch has other kernels for small images.
    for size in [*((3, 3 + more) for more in range(12)), (4, 3), (150, 149)]:
        for memory_format in (torch.contiguous_format, torch.channels_last):
            x = torch.rand(batch, channels, *size).to(memory_format=memory_format)
            expected = layer(x)
            with faltung.torch.enable():
                result = layer(x)
            torch.testing.assert_close(result, expected, check_stride=True)
    assert len(described) <= 2 * 9
    if taps > 2:
        with faltung.torch.enable(), pytest.raises(RuntimeError, match="Kernel size can't be"):
            layer(torch.rand(batch, channels, 2, 9))


def test_the_summary_says_why_pytorch_ran_a_layer():
    faltung.torch.conv1d(
        torch.ones(1, 1, 3, dtype=torch.int64), torch.ones(1, 1, 2, dtype=torch.int64)
    )
    faltung.torch.conv1d(torch.ones(0, 1, 3), torch.ones(1, 1, 2))
    faltung.torch.conv1d(torch.ones(1, 1, 4), torch.ones(1, 1, 2))
    torch.backends.mkldnn.conv.fp32_precision = "bf16"
    try:
        faltung.torch.conv1d(torch.ones(1, 1, 4), torch.ones(1, 1, 2))
    finally:
        torch.backends.mkldnn.conv.fp32_precision = "none"
    rows = faltung.torch.summary().rows
    assert [row.pick == "PyTorch" for row in rows] == [True, True, False]
    for row, cause in zip(rows, ["torch.int64", "empty", "bf16"], strict=True):
        assert cause in row.note


@pytest.mark.parametrize("cause", ["ROCm", "cannot use cuda:7"])
def test_a_gpu_that_is_not_for_us_is_left_to_pytorch(monkeypatch, torch_engine, cause):
    class OnOtherGpu:
        dtype, device = torch.float32, torch.device("cuda:7")
        numel = data_ptr = staticmethod(lambda: 16)

    monkeypatch.setattr(torch.version, "hip", "7.0" if cause == "ROCm" else None)
    assert cause in faltung.torch._describe._refusal([OnOtherGpu()], torch_engine)


def test_a_strict_pin_does_not_fall_back_on_pytorch():
    x, w = torch.ones(1, 4, 99), torch.ones(4, 4, 3)
    settings = {"algorithm": "implicit_gemm", "workspace_limit": 0}
    faltung.torch.configure(**settings)
    assert (faltung.torch.conv1d(x, w) == 12).all()
    faltung.torch.configure(**settings, strict=True)
    with pytest.raises(RuntimeError, match="workspace"):
        faltung.torch.conv1d(x, w)


def test_a_script_runs_enabled_and_ends_with_the_summary(run, tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/sizes.py").write_text("TAPS = 3")
    (tmp_path / "work/train.py").write_text(
        "import sys, sizes, torch\n"
        "torch.nn.Conv1d(1, 1, sizes.TAPS)(torch.ones(1, 1, 9))\n"
        "print(__name__, *sys.argv)\n"
        "sys.exit(3)"
    )
    done = run(
        sys.executable, "-m", "faltung.torch", "work/train.py", "-m", "--epochs", "3", status=3
    )
    assert done.stdout == "__main__ work/train.py -m --epochs 3\n"
    assert done.stderr.splitlines()[1] == "x=1x1x9 w=1x1x3 f32 cpu"


def test_nothing_is_left_in_the_dispatcher_and_an_old_pytorch_is_told(run):
    code = """
import torch
real, torch.__version__ = torch.__version__, "2.9.1+cu128"
try:
    import faltung.torch
except ImportError as error:
    print(error)
torch.__version__ = real
import faltung.torch
names = ["aten::convolution", "aten::convolution_backward"]
kernels = lambda: list(map(torch._C._dispatch_dump_table, names))
before = kernels()
with faltung.torch.enable():
    print(kernels() == before)
model = faltung.torch.accelerate(torch.nn.Conv1d(1, 1, 1))
faltung.torch.restore(model)
print(kernels() == before)
"""
    done = run(sys.executable, "-c", code)
    assert done.stdout.splitlines() == [
        "PyTorch is 2.9.1+cu128, expected 2.10 or later for faltung.torch",
        "False",
        "True",
    ]
    assert done.stderr == ""
