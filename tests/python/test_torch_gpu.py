"""Streams, memory and CUDA graphs, as PyTorch manages them."""

import copy

import faltung.torch
import pytest
import torch
from torch import nn

pytestmark = pytest.mark.usefixtures("gpu")


def test_a_call_waits_its_turn_on_the_current_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        x, w = torch.zeros(2, 2, 5, 5, device="cuda"), torch.ones(2, 2, 3, 3, device="cuda")
        faltung.torch.conv2d(x, w)
        torch.cuda._sleep(10**8)
        assert faltung.torch.conv2d(x.fill_(1), w).min() == 18


def test_the_memory_that_tuning_frees_serves_the_model():
    faltung.torch.configure(store="none", race_pytorch=False)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    x, w = torch.ones(16, 16, 256, 256, device="cuda"), torch.ones(16, 16, 1, 1, device="cuda")
    y = faltung.torch.conv2d(x, w)
    reserved = torch.cuda.memory_reserved()
    assert reserved - before >= 2 * (x.nbytes + y.nbytes)
    torch.empty_like(x)
    assert torch.cuda.memory_reserved() == reserved


def needing_workspace():
    """Few outputs, whose long sums every quick algorithm splits. Each is 9,216."""
    x = torch.ones(4, 1024, 6, 6, device="cuda").to(memory_format=torch.channels_last)
    return x, torch.ones(32, 1024, 3, 3, device="cuda")


def test_workspace_goes_back_to_pytorch_after_each_call(torch_engine):
    x, w = needing_workspace()
    before = torch.cuda.memory_allocated()
    faltung.torch.conv2d(x, w)
    torch.cuda.reset_peak_memory_stats()
    y = faltung.torch.conv2d(x, w)
    assert torch.cuda.memory_allocated() == before + y.nbytes
    assert torch.cuda.max_memory_allocated() > before + y.nbytes
    assert torch_engine.statistics().workspace_bytes == 0


def test_workspace_on_another_librarys_stream_is_not_reused_early(torch_engine):
    cupy = pytest.importorskip("cupy")
    x, w = map(cupy.from_dlpack, needing_workspace())
    faltung.forward(x, w, engine=torch_engine)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(10**8)
        y = faltung.forward(x, w, engine=torch_engine)
        assert stream.done
        assert cupy.allclose(y, 9216)


def test_a_leaner_algorithm_runs_when_pytorch_is_out_of_memory():
    # cuDNN needs a copy of this view.
    torch_engine = faltung.torch.configure(algorithm="cudnn")
    x = torch.ones(64, 32, 64, 128, device="cuda")[..., ::2]
    w = torch.ones(32, 32, 3, 3, device="cuda")
    y = faltung.forward(x, w, engine=torch_engine)
    torch.cuda.empty_cache()
    # Blocks that the cache cannot give up would serve as workspace.
    cached = []
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            cached.extend(torch.empty_like(y) for _ in range(1000))
        faltung.forward(x, w, out=y.zero_(), engine=torch_engine)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (y == 288).all()
    assert torch_engine.statistics().fallbacks > 0


@pytest.fixture
def models():
    """A plain one and its converted copy. Its first filter needs workspace to change layout."""
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Tanh(), nn.ConvTranspose2d(8, 4, 2, 2, groups=2))
    plain.to("cuda", torch.float64)
    return plain, faltung.torch.accelerate(copy.deepcopy(plain))


def images():
    return torch.randn(2, 9, 9, 8, device="cuda", dtype=torch.float64).movedim(-1, 1)


def gradients(model, x):
    return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))


@pytest.mark.parametrize("has_run", [True, False])
def test_a_cuda_graph_replays_both_directions(torch_engine, models, has_run):
    plain, converted = models
    x = images()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        gradients(converted if has_run else plain, x)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = gradients(converted, x)
    assert (torch_engine.statistics().unchecked == 0) == has_run
    torch_engine.reset()
    x.copy_(images())
    graph.replay()
    torch.testing.assert_close(replayed, gradients(plain, x))


def test_memory_that_pytorch_has_cached_counts_as_free():
    x, w = needing_workspace()
    lines = []
    faltung.torch.configure(
        store="none", log=lines.append, workspace_limit="25%-1000G", race_pytorch=False
    )
    torch.empty(2 << 30, dtype=torch.uint8, device="cuda")
    faltung.torch.conv2d(x, w)
    assert not any(word in line for line in lines for word in ("picked simple", "the limit is"))
    assert faltung.torch.engine().statistics().peak_workspace_bytes > 0


def test_compiled_cuda_graphs(torch_engine, models):
    plain, converted = models
    compiled = torch.compile(converted, mode="reduce-overhead", fullgraph=True)
    calls = []
    for _ in range(4):
        x = images()
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(gradients(compiled, x), gradients(plain, x))
        calls.append(torch_engine.statistics().cache_hits)
    assert calls[0] < calls[-2] == calls[-1]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("algorithm", "groups"), [("depthwise", 32), ("toeplitz", 32), ("grouped", 4), ("cudnn", 1)]
)
def test_our_filter_gradients_bring_the_bias_gradient(algorithm, groups, memory_format):
    faltung.torch.configure(
        store="none", select="heuristic", algorithm={"backward_filter": algorithm}, strict=True
    )
    kind = {"device": "cuda", "dtype": torch.float16}
    x = torch.ones(4, 32, 16, 16, **kind).to(memory_format=memory_format)
    w = torch.ones(32, 32 // groups, 3, 3, **kind, requires_grad=True)
    bias = torch.ones(32, **kind, requires_grad=True)
    y = faltung.torch.conv2d(x, w, bias, groups=groups)
    dy = torch.empty_like(y).random_(-1, 2)
    y.backward(dy)
    sums = dy.sum((0, 2, 3))
    assert torch.equal(bias.grad, sums)
    assert torch.equal(w.grad, sums.view(-1, 1, 1, 1).expand_as(w))
    pick = faltung.torch.summary().rows[-1].pick
    assert pick.startswith("split_bias(" if algorithm == "cudnn" else algorithm)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("algorithm", "groups"), [("depthwise", 16), ("grouped", 4)])
def test_without_transforms_an_infinity_stays_in_its_field(algorithm, groups, memory_format):
    x = torch.ones(2, 16, 12, 16, device="cuda", dtype=torch.float16)
    x = x.to(memory_format=memory_format)
    dy, w = torch.ones_like(x), x.new_ones(16, 16 // groups, 3, 3)
    x[1, 0, -1, -1] = torch.inf
    options = {"padding": 1, "groups": groups, "algorithm": algorithm, "allow_transforms": False}
    y = faltung.forward(x, w, **options)
    dw = faltung.backward_filter(x, dy, w.shape, **options)
    # The corner meets four outputs and four taps, of each output channel in its group.
    for result in (y, dw):
        assert result.isinf().sum() == 4 * 16 // groups
        assert not result.isnan().any()


def test_a_forward_call_compiles_the_kernels_of_the_gradients_that_it_needs():
    def compilations(*, x_needs_gradient):
        engine = faltung.torch.configure(store="none", algorithm="depthwise", select="heuristic")
        x = torch.ones(2, 8, 9, 9, device="cuda", requires_grad=x_needs_gradient)
        w = torch.ones(8, 1, 3, 3, device="cuda", requires_grad=True)
        y = faltung.torch.conv2d(x, w, stride=2, groups=8)
        ahead = engine.statistics().compilations
        y.backward(torch.ones_like(y))
        assert engine.statistics().compilations == ahead
        return ahead

    assert compilations(x_needs_gradient=False) < compilations(x_needs_gradient=True)


def test_without_cudnn_pytorch_runs_it(torch_engine):
    x, w = needing_workspace()
    with torch.backends.cudnn.flags(enabled=False):
        assert (faltung.torch.conv2d(x, w) == 9216).all()
    assert "cudnn.enabled is False" in faltung.torch.summary().rows[0].note


@pytest.mark.parametrize("is_default", [False, True])
def test_pytorchs_kernel_races_on_the_callers_stream(is_default):
    faltung.torch.configure(store="none")
    stream = torch.cuda.default_stream() if is_default else torch.cuda.Stream()
    with torch.cuda.stream(stream), faltung.torch.enable():
        x = torch.ones(8, 32, 20, 20, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        model = nn.Conv2d(32, 32, 3, groups=32).to("cuda", torch.bfloat16)
        model(x).square().sum().backward()
    rows = faltung.torch.summary().rows
    assert [row.direction for row in rows] == ["forward", "backward_data", "backward_filter"]
    assert all(row.seconds and row.pytorch_seconds for row in rows)
