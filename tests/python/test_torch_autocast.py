"""Under autocast, results and gradients are PyTorch's, bit for bit on whole numbers."""

from functools import partial

import faltung.torch
import pytest
import torch
import torch.nn.functional as functional
from strategies import whole_tensor
from torch.nn import Parameter
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("torch_engine")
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
