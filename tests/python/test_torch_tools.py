"""PyTorch's tools see its own operator, under `enable` and under `accelerate` alike."""

import copy
import sys

import faltung.torch
import pytest
import torch
from strategies import calls_on
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning"
)


@pytest.fixture(params=["enable", "accelerate"])
def check(request, torch_engine):
    """Holds what `work` gives for a model on Faltung against the same on PyTorch."""

    def check(work, runs_on_us=True, device="cpu"):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 2))
        model, x = model.eval().to(device), torch.randn(2, 1, 6, 6, device=device)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            expected = work(copy.deepcopy(model), x)
            faltung.torch.enable() if request.param == "enable" else faltung.torch.accelerate(model)
            before = calls_on(torch_engine)
            torch.testing.assert_close(work(model, x), expected, rtol=1e-4, atol=1e-4)
        assert calls_on(torch_engine) > before or not runs_on_us

    return check


def gradients(model, y):
    return torch.autograd.grad(y.square().sum(), list(model.parameters()))


def test_flops_are_counted(check):
    def work(model, x):
        with FlopCounterMode(display=False) as counter:
            model(x).sum().backward()
        assert counter.get_total_flops() > 0
        return counter.get_total_flops()

    check(work)


def test_the_profiler_shows_the_convolution_and_the_pick(torch_engine, device):
    x, w = torch.ones(1, 2, 9, device=device), torch.ones(2, 2, 3, device=device)
    with faltung.torch.enable(), torch.profiler.profile() as profile:
        torch.conv1d(x, w)
    parents = {one.name: one.cpu_parent.name for one in profile.events() if one.cpu_parent}
    pick = faltung.torch.summary().rows[0].pick
    assert parents[f"faltung::forward {pick}"] == "aten::convolution"


@pytest.mark.parametrize("strict", [False, True])
def test_export(check, strict):
    def work(model, x):
        program = torch.export.export(model, (x,), strict=strict)
        assert program.graph_module.code.count("aten.conv2d") == 2
        return program.module()(x + 1)

    check(work, runs_on_us=False)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_torchscript(check):
    check(lambda model, x: [torch.jit.script(model)(x), torch.jit.trace(model, x)(x + 1)])


def test_fx(check):
    check(lambda model, x: torch.fx.symbolic_trace(model)(x))


def test_fusing_modules_and_quantization(check):
    quantization = pytest.importorskip("torch.ao.quantization")

    def work(model, x):
        fused = quantization.fuse_modules(model, ["0", "1", "2"])
        whole = quantization.QuantWrapper(fused)
        whole.qconfig = quantization.default_qconfig
        observed = quantization.prepare(whole)
        observed(x)
        quantized = quantization.convert(observed)
        assert quantized.module[3].weight().dtype == torch.qint8
        return fused(x), bool((quantized(x) - fused(x)).abs().max() < 0.1)

    check(work)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(check, device, use_reentrant):
    def work(model, x):
        checkpoint(model, x.clone().requires_grad_(), use_reentrant=use_reentrant).sum().backward()
        return [one.grad for one in model.parameters()]

    check(work, device=device)


def test_torch_func(check, device):
    def work(model, x):
        def loss(parameters, one):
            return torch.func.functional_call(model, parameters, one[None]).square().sum()

        parameters = dict(model.named_parameters())
        per_sample = torch.vmap(torch.func.grad(loss), (None, 0))(parameters, x)
        return per_sample, torch.func.jvp(model, (x,), (x + 1,)), torch.func.jacrev(model)(x)

    check(work, device=device)


def test_data_loader_workers(check):
    def work(model, x):
        def collate(images):
            with torch.no_grad():
                return model(torch.stack(images))

        loader = torch.utils.data.DataLoader(
            x, collate_fn=collate, num_workers=2, multiprocessing_context="fork", timeout=60
        )
        return model(x), list(loader)

    check(work)


def test_inductor_keeps_pytorchs_strides(check, device):
    def work(model, x):
        x = (
            x.contiguous()
            .movedim(1, -1)
            .clone(memory_format=torch.contiguous_format)
            .movedim(-1, 1)
        )
        y = torch.compile(model, fullgraph=True)(x)
        return y, y.stride(), gradients(model, y)

    torch.compiler.reset()
    check(work, device=device)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_function_that_calls_the_model(check, backend):
    def work(model, x):
        torch.compiler.reset()
        return gradients(model, torch.compile(lambda: model(x), fullgraph=True, backend=backend)())

    check(work)


def test_the_compiler_does_not_trace_our_python(torch_engine):
    graphs = []

    @torch.compiler.disable(recursive=False)
    def untraced(x):
        return torch.conv1d(x, torch.ones(1, 1, 2))

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    with faltung.torch.enable():
        assert (
            torch.compile(lambda x: untraced(x + 1), backend=backend)(torch.ones(1, 1, 3)).sum()
            == 8
        )
    assert len(graphs) == 1
    assert calls_on(torch_engine) == 1


def test_a_compiled_twin_stays_on_pytorch_and_a_compiled_parent_does_not(run):
    # In a process of its own, since a compiled twin function claims all compiled code.
    code = """
import copy, faltung.torch, torch
plain = torch.nn.Conv1d(1, 1, 2)
marked = faltung.torch.accelerate(copy.deepcopy(plain))
for model in (torch.nn.Sequential(plain), torch.nn.Sequential(marked)):
    torch.compile(model, backend="aot_eager")(torch.ones(1, 1, 4)).sum().backward()
    print(sum(row.calls for row in faltung.torch.summary().rows))
"""
    assert run(sys.executable, "-c", code).stdout.split() == ["0", "2"]
