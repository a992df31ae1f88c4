"""Under autocast, one autograd node casts a layer's parameters and convolves."""

from functools import partial

import faltung.torch
import pytest
import torch
import torch.nn.functional as functional
from strategies import whole_tensor
from torch.nn import Parameter
from torch.utils.checkpoint import checkpoint

both_kinds = pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])


def operands(device):
    """Of small whole numbers, so that every sum is exact in bf16."""
    x, w, bias = (
        whole_tensor(*shape).float().clamp(-1, 1).to(device)
        for shape in [(1, 2, 4, 3), (2, 2, 2, 1), (2,)]
    )
    return [x.requires_grad_(), Parameter(w), Parameter(bias)]


def assert_like_pytorch(name, device, work, dtype=torch.bfloat16):
    results = []
    for module in (faltung.torch, functional):
        layer = torch.autocast(device, dtype)(getattr(module, name))
        results.append(work(layer, *operands(device)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def step(layer, *tensors):
    y = layer(*tensors)
    y.backward(y.detach().sign())
    return [y, *(one.grad for one in tensors if one is not None)]


def test_the_parameters_have_no_nodes_of_their_own(device):
    x, w, bias = operands(device)
    with torch.autocast(device, torch.bfloat16):
        y = faltung.torch.conv2d(x, w, bias)
    _, (to_w, _), (to_bias, _) = y.grad_fn.next_functions
    assert to_w.variable is w
    assert to_bias.variable is bias


@both_kinds
@pytest.mark.parametrize("frozen", range(4))
@pytest.mark.parametrize("way", ["plain", "reentrant", "recomputed"])
def test_a_step(device, torch_engine, name, frozen, way):
    def work(layer, *tensors):
        for tensor in tensors[frozen:][:1]:
            tensor.requires_grad_(False)
        if way != "plain":
            layer = partial(checkpoint, layer, use_reentrant=way == "reentrant")
        return step(layer, *tensors)

    assert_like_pytorch(name, device, work)
    assert torch_engine.statistics().delegated == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda x, w, bias: (x, w, None),
        lambda x, w, bias: (x.detach()[0], w, bias),
        lambda x, w, bias: (x.detach().bfloat16(), w, bias),
        lambda x, w, bias: (x.detach().half(), w, bias),
        lambda x, w, bias: (x, Parameter(w.half()), Parameter(bias.bfloat16())),
        lambda x, w, bias: (x, Parameter(w.transpose(0, 1)), Parameter(bias.repeat(2)[::2])),
        lambda x, w, bias: (x, Parameter(w[:1].expand_as(w)), bias),
    ],
)
def test_each_kind_of_operand_under_one_type_after_the_other(device, change):
    for dtype in (torch.bfloat16, torch.float16, torch.bfloat16):
        assert_like_pytorch("conv2d", device, lambda f, *tensors: step(f, *change(*tensors)), dtype)


@pytest.mark.parametrize("place", [0, 2])
def test_float64_is_not_cast_and_so_is_refused(device, place):
    tensors = operands(device)
    with torch.autocast(device, torch.bfloat16):
        faltung.torch.conv2d(*tensors)
        tensors[place] = tensors[place].double()
        with pytest.raises(RuntimeError, match="type"):
            faltung.torch.conv2d(*tensors)


@both_kinds
@pytest.mark.parametrize("update", [0, 1])
def test_a_gradient_penalty_with_the_weights_of_the_forward_pass(device, name, update):
    def work(layer, x, w, bias):
        y = layer(x, w, bias)
        w.detach().add_(update)
        dx, dw = torch.autograd.grad(y, (x, w), y.detach().sign(), create_graph=True)
        return dx, dw, torch.autograd.grad(dx.abs().sum() + dw.abs().sum(), (x, w))

    assert_like_pytorch(name, device, work)


def test_a_hook_sees_the_parameters_type(device):
    def work(layer, x, w, bias):
        seen = []
        for parameter in (w, bias):
            parameter.register_hook(seen.append)
        step(layer, x, w, bias)
        return sorted(seen, key=torch.Tensor.dim)

    assert_like_pytorch("conv2d", device, work)


def test_compiled_autograd_traces_the_backward_pass():
    def work(layer, *tensors):
        torch.compiler.reset()
        loss = layer(*tensors).sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            loss.backward()
        return [one.grad for one in tensors]

    assert_like_pytorch("conv2d", "cpu", work)
