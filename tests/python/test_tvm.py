"""The cuDNN functions, called through TVM's own registry."""

import ctypes

import faltung
import faltung.tvm
import numpy as np
import pytest
import torch

tvm_ffi = pytest.importorskip("tvm_ffi")

CROSS_CORRELATION = 1
# Padding, stride and dilation, each different on the two axes.
GEOMETRY = (1, 0, 2, 1, 1, 2)


@pytest.fixture(autouse=True)
def engine():
    engine = faltung.Engine()
    faltung.tvm.register(engine)
    return engine


def call(name, *arguments):
    wrapped = (tvm_ffi.from_dlpack(one) if torch.is_tensor(one) else one for one in arguments)
    return tvm_ffi.get_global_func(f"tvm.contrib.cudnn.{name}")(*wrapped)


@pytest.fixture
def layer(whole):
    x, w = (
        torch.tensor(whole(*shape), requires_grad=True) for shape in [(2, 4, 7, 8), (6, 2, 3, 2)]
    )
    y = torch.conv2d(x, w, None, (2, 1), (1, 0), (1, 2), 2)
    dy = torch.tensor(whole(*y.shape))
    return [one.detach() for one in (x, w, y, dy, *torch.autograd.grad(y, (x, w), dy))]


def in_format(tensors, tensor_format):
    return [one.movedim(1, -1).contiguous() if tensor_format else one for one in tensors]


@pytest.mark.parametrize("tensor_format", [0, 1])
def test_the_three_passes(layer, tensor_format, device):
    x, w, y, dy, dx, dw = (one.to(device) for one in in_format(layer, tensor_format))
    for name, first, second, expected in [
        ("forward", x, w, y),
        ("backward_data", dy, w, dx),
        ("backward_filter", dy, x, dw),
    ]:
        out = torch.full_like(expected, torch.nan)
        call(
            f"conv2d.{name}",
            CROSS_CORRELATION,
            tensor_format,
            0,
            *GEOMETRY,
            first,
            second,
            out,
            "float32",
            2,
        )
        torch.testing.assert_close(out, expected)


def test_true_convolution_in_three_dimensions(whole):
    x, w = torch.tensor(whole(1, 2, 5, 6, 7)), torch.tensor(whole(3, 2, 2, 3, 2))
    y = torch.conv3d(x, w.flip(2, 3, 4), None, (1, 2, 3), (0, 1, 2), (2, 1, 1))
    out = torch.empty_like(y)
    call("conv3d.forward", 0, 0, -1, 0, 1, 2, 1, 2, 3, 2, 1, 1, x, w, out, "float32", 1)
    assert torch.equal(out, y)


@pytest.mark.parametrize("tensor_format", [0, 1])
def test_find_algo_tunes_the_problem_that_the_call_meets(layer, tensor_format, engine):
    device = "cuda" if "cuda:0" in engine.devices() else "cpu"
    x, w, y = (one.to(device) for one in in_format(layer[:3], tensor_format))
    for name, tensors in [
        ("forward", (x, w, y)),
        ("backward_data", (y, w, x)),
        ("backward_filter", (y, x, w)),
    ]:
        arrays = [*np.int32(GEOMETRY).reshape(3, 2), *(np.int32(one.shape) for one in tensors)]
        pointers = [array.ctypes.data_as(ctypes.c_void_p) for array in arrays]
        algo = call(
            f"conv.{name}_find_algo", tensor_format, 2, *pointers, "float32", "float32", 2, False
        )
        hits = engine.statistics().cache_hits
        call(
            f"conv2d.{name}",
            CROSS_CORRELATION,
            tensor_format,
            algo,
            *GEOMETRY,
            *tensors,
            "float32",
            2,
        )
        assert engine.statistics().cache_hits == hits + 1


def test_bad_arguments_are_named(layer):
    with pytest.raises(ValueError, match="format is 2"):
        call("conv2d.forward", 1, 2, 0, *GEOMETRY, *layer[:3], "float32", 2)
    with pytest.raises(ValueError, match="conv_dtype is int32"):
        call("conv2d.forward", 1, 0, 0, *GEOMETRY, *layer[:3], "int32", 2)
    with pytest.raises(TypeError, match="13 arguments, expected 14"):
        call("conv2d.forward", 1, 0, 0, *GEOMETRY, *layer[:3], "float32")


@pytest.mark.parametrize("tensor_format", [0, 1])
def test_modules_that_tvm_has_compiled(whole, tensor_format):
    tvm = pytest.importorskip("tvm")
    cudnn = pytest.importorskip("tvm.contrib.cudnn")
    x, w = (
        torch.tensor(whole(*shape), requires_grad=True) for shape in [(2, 4, 7, 8), (6, 4, 3, 3)]
    )
    y = torch.conv2d(x, w, None, 1, 1)
    dy = torch.tensor(whole(*y.shape))
    tensors = [one.detach() for one in (x, w, y, dy, *torch.autograd.grad(y, (x, w), dy))]
    x, w, y, dy, dx, dw = in_format(tensors, tensor_format)
    layer = ((1, 1), (1, 1), (1, 1), CROSS_CORRELATION, tensor_format)
    for describe, first, second, expected in [
        (lambda a, b: cudnn.conv_forward(a, b, *layer, -1, "float32"), x, w, y),
        (lambda a, b: cudnn.conv_backward_data(a, b, *layer, "float32"), dy, w, dx),
        (lambda a, b: cudnn.conv_backward_filter(a, b, (3, 3), *layer, "float32"), dy, x, dw),
    ]:
        inputs = [tvm.te.placeholder(tuple(one.shape), "float32") for one in (first, second)]
        module = tvm.compile(tvm.te.create_prim_func([*inputs, describe(*inputs)]), "llvm")
        out = torch.empty_like(expected)
        module(*map(tvm_ffi.from_dlpack, (first.clone(), second.clone(), out)))
        assert torch.equal(out, expected)
