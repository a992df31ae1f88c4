"""A call that is like an earlier one takes a shortcut. Any difference must leave it."""

import re
from functools import partial
from pathlib import Path

import faltung.torch
import numpy as np
import pytest
import torch
import torch.nn.functional as functional
from faltung.torch import _describe
from strategies import calls_on, whole_tensor
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(prototype|beta|torch.jit|invariant)"),
    pytest.mark.usefixtures("torch_engine"),
]


@pytest.fixture
def operands(device, torch_engine):
    """Of a call that has been made before."""
    x, w = whole_tensor(2, 2, 5, 5).to(device), whole_tensor(2, 2, 3, 3).to(device)
    faltung.torch.conv2d(x, w)
    return x, w


def outcome(module, *arguments):
    try:
        return module.conv2d(*arguments)
    except (RuntimeError, TypeError, ValueError) as error:
        return type(error)


def assert_like_pytorch(*arguments):
    actual, expected = outcome(faltung.torch, *arguments), outcome(functional, *arguments)
    if isinstance(expected, type):
        assert actual is expected
    else:
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("stride", [2, (2, 1), [1, 2], np.int64(2), (np.int32(1), 2)])
def test_a_repeated_call_is_not_read_again(monkeypatch, operands, stride):
    faltung.torch.conv2d(*operands, None, stride)
    monkeypatch.setattr(_describe, "Formats", None)
    assert_like_pytorch(*(one + 1 for one in operands), None, stride)


def test_arguments_that_only_compare_equal(operands):
    endless = []
    endless.append(endless)
    for stride in (1, (1, 1), 1.0, (1.0, 1), True, "1", (1, (1,)), 2**64 + 1, None, endless):
        assert_like_pytorch(*operands, None, stride)


def test_a_list_that_changes_between_calls(operands):
    padding = [0, 0]
    for padding[1] in range(3):
        assert_like_pytorch(*operands, None, 1, padding)


def test_each_property_of_each_tensor_counts(operands):
    tensors = [*operands, operands[0].new_tensor([1, 2])]
    changes = [
        lambda one: one,
        lambda one: one.transpose(-1, 0).contiguous().transpose(-1, 0),
        lambda one: torch.stack([one, one + 1], -1)[..., 1],
        lambda one: torch.cat([one + 1, one])[2:],
        lambda one: one[..., :1],
        lambda one: one.double(),
        lambda one: one.int(),
        lambda one: one.cpu(),
        lambda one: one.tolist(),
        torch._neg_view,
    ]
    for place, tensor in enumerate(tensors):
        for change in changes:
            assert_like_pytorch(*tensors[:place], change(tensor), *tensors[place + 1 :])
    assert_like_pytorch(None, tensors[1])
    assert_like_pytorch(tensors[0], None, tensors[1])


def test_tensors_without_strided_memory(operands):
    x, w = (one.float() for one in operands)
    for odd in (x.to_sparse(), x.cpu().to_mkldnn(), torch.nested.nested_tensor(list(x))):
        ours, theirs = outcome(faltung.torch, odd, w), outcome(functional, odd, w)
        assert ours is theirs or torch.equal(ours.to_dense(), theirs.to_dense())


def test_a_subclass_keeps_its_type_and_sees_no_other_call(torch_engine, operands):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, *rest, **keywords):
            seen.append(function.__name__)
            return super().__torch_function__(function, *rest, **keywords)

    x, w = operands
    x, before = x[:1].as_subclass(Watched), calls_on(torch_engine)
    y = faltung.torch.conv2d(x, w)
    assert seen == ["conv2d"]
    assert type(y) is Watched
    assert calls_on(torch_engine) == before + 1


def test_weights_at_any_address(torch_engine):
    w = torch.frombuffer(bytearray(2 + 4 * 6), dtype=torch.float32, offset=2).view(1, 2, 3)
    w.numpy()[...] = 2
    x = torch.ones(1, 2, 5, requires_grad=True)
    y = faltung.torch.conv1d(x, w)
    y.sum().backward()
    assert y.tolist() == [[[12] * 3]]
    assert x.grad.tolist() == [[[2, 4, 6, 4, 2]] * 2]
    assert calls_on(torch_engine) == 2


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_a_tracer_sees_pytorchs_own(operands):
    x, w = operands
    traced = torch.jit.trace(lambda one: faltung.torch.conv2d(one, w), x)
    torch.testing.assert_close(traced(x + 1), functional.conv2d(x + 1, w))


def test_a_tangent_survives_the_call(operands):
    x, w = operands
    with forward_ad.dual_level():
        y = faltung.torch.conv2d(forward_ad.make_dual(x, x + 1), w)
        torch.testing.assert_close(forward_ad.unpack_dual(y).tangent, functional.conv2d(x + 1, w))


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_a_tangent_survives_the_backward_pass_of_an_earlier_call(operands, name):
    tensors = [one.requires_grad_() for one in (*operands, operands[0].new_ones(2))]
    tangents = []
    for module in (faltung.torch, functional):
        y = getattr(module, name)(*tensors)
        dy = y.detach()
        with forward_ad.dual_level():
            duals = torch.autograd.grad(y, tensors, forward_ad.make_dual(dy, dy + 1))
            tangents.append([forward_ad.unpack_dual(dual).tangent for dual in duals])
    torch.testing.assert_close(*tangents)


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
@pytest.mark.parametrize("frozen", range(4))
@pytest.mark.parametrize("way", ["plain", "negated", "broadcast", "reentrant", "recomputed"])
def test_backward(operands, name, frozen, way):
    gradients = []
    for module in (faltung.torch, functional):
        tensors = [one.clone() for one in (*operands, operands[0].new_ones(2))]
        for place, tensor in enumerate(tensors):
            tensor.requires_grad_(place != frozen)
        layer = getattr(module, name)
        if way in ("reentrant", "recomputed"):
            layer = partial(checkpoint, layer, use_reentrant=way == "reentrant")
        y = layer(*tensors)
        dy = y.detach()[:1].expand_as(y) if way == "broadcast" else y.detach()
        y.backward(torch._neg_view(dy) if way == "negated" else dy)
        gradients.append([one.grad for one in tensors])
    torch.testing.assert_close(*gradients)


def test_compiled_autograd_traces_the_backward_pass_of_an_eager_call():
    gradients = []
    for module in (faltung.torch, functional):
        torch.compiler.reset()
        tensors = [torch.ones(shape, requires_grad=True) for shape in [(1, 2, 5), (2, 2, 3), (2,)]]
        loss = module.conv1d(*tensors).square().sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            loss.backward()
        gradients.append([one.grad for one in tensors])
    torch.testing.assert_close(*gradients)


def test_an_input_that_has_changed_since_the_call_is_refused(operands):
    x, w = operands
    y = faltung.torch.conv2d(x, w.requires_grad_())
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_more_kinds_of_call_than_are_remembered():
    faltung.torch.configure(select="deferred", store="none")
    x, w = torch.arange(4200.0).view(1, 1, -1), torch.full((1, 1, 1), 2.0)
    for length in (*range(1, 4200), 1, 2):
        assert torch.equal(faltung.torch.conv1d(x[..., :length], w), 2 * x[..., :length])


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no transparent huge pages"
)
@pytest.mark.parametrize("convolve", [faltung.forward, faltung.torch.conv1d])
def test_a_large_new_result_asks_for_huge_pages(convolve):
    y = convolve(torch.ones(1, 1, 2**16), torch.ones(256, 1, 1))
    middle = y.data_ptr() + y.nbytes // 2
    mappings = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    (flags,) = [flags for start, end, flags in mappings if int(start, 16) <= middle < int(end, 16)]
    assert "hg" in flags.split()
    assert (y == 1).all()
