"""The six twins, held against torch.nn.functional."""

import re

import faltung.torch
import numpy as np
import pytest
import torch
import torch.nn.functional as functional
from faltung.torch._dispatch import on_faltung
from hypothesis import strategies as st
from strategies import calls_on, check_examples, whole_tensor

pytestmark = [
    pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:.*torch.jit.script"),
    pytest.mark.usefixtures("torch_engine"),
]


@st.composite
def calls(draw):
    """Valid and invalid ones alike."""
    axes, transposed = draw(st.integers(1, 3)), draw(st.booleans())

    def sizes(least, most):
        return draw(st.tuples(*[st.integers(least, most)] * axes))

    def per_axis(least, most):
        values = sizes(least, most)
        return draw(st.sampled_from([values, list(values), values[0], values[:1]]))

    groups, inputs, outputs = (draw(st.integers(1, 3)) for _ in range(3))
    keywords = {
        "stride": per_axis(1, 3),
        "padding": per_axis(0, 2),
        "dilation": per_axis(1, 3),
        "groups": groups,
    }
    if transposed:
        keywords["output_padding"] = per_axis(0, 2)
    elif draw(st.booleans()):
        keywords |= {
            "padding": draw(st.sampled_from(["same", "valid"])),
            "stride": draw(st.sampled_from([1, 1, 2])),
        }
    batch = draw(st.sampled_from([(), (1,), (2,), (3,)]))
    filters = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    tensors = [
        whole_tensor(*batch, groups * inputs, *sizes(1, 8)),
        whole_tensor(*filters, *sizes(1, 3)),
    ]
    for place, tensor in enumerate(tensors):
        if tensor.dim() == axes + 2 and draw(st.booleans()):
            tensors[place] = tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    if draw(st.booleans()):
        tensors.append(whole_tensor(groups * outputs))
    dtype = draw(st.sampled_from([torch.float32, torch.float64]))
    return f"conv{'_transpose' * transposed}{axes}d", [one.to(dtype) for one in tensors], keywords


def strides_that_count(tensors):
    return [
        [step for size, step in zip(one.shape, one.stride(), strict=True) if size > 1]
        for one in tensors
    ]


def gradients(y, inputs):
    return torch.autograd.grad(y, inputs, whole_tensor(*y.shape).to(y))


def test_the_same_result_gradients_and_refusals(device, torch_engine):
    check_examples(check_the_same_result_gradients_and_refusals, calls(), device, torch_engine)


def check_the_same_result_gradients_and_refusals(device, torch_engine, call):
    name, tensors, keywords = call
    tensors = [one.to(device).requires_grad_() for one in tensors]
    twin, ours = getattr(functional, name), getattr(faltung.torch, name)
    try:
        expected = twin(*tensors, **keywords)
    except RuntimeError as error:
        with pytest.raises(type(error), match=re.escape(str(error))):
            ours(*tensors, **keywords)
        return
    peers = [expected, *gradients(expected, tensors)] if expected.numel() > 0 else []
    before = calls_on(torch_engine)
    actual = ours(*tensors, **keywords)
    assert calls_on(torch_engine) == before + (expected.numel() > 0)
    torch.testing.assert_close(actual, expected)
    if expected.numel() > 0:
        owns = gradients(actual, tensors)
        assert strides_that_count([actual, *owns]) == strides_that_count(peers)
        in_f64 = [one.detach().cpu().double().contiguous().requires_grad_() for one in tensors]
        torch.testing.assert_close(
            owns,
            gradients(twin(*in_f64, **keywords), in_f64),
            check_dtype=False,
            check_device=False,
        )


def operands(device, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = [(2, 4, 5, 4), (4, 2, 3, 2), (4,)]
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def strided(x, w, bias, module=faltung.torch):
    return module.conv2d(x, w, bias, (2, 1), (1, 0), (1, 2), 2)


def transposed(x, w, bias, module=faltung.torch):
    return module.conv_transpose2d(x, w, bias, (2, 1), (1, 0), 1, 2, (1, 2))


both_kinds = pytest.mark.parametrize("layer", [strided, transposed])


@both_kinds
def test_gradcheck_and_gradgradcheck(device, torch_engine, layer):
    tensors = operands(device, torch.float64)
    assert torch.autograd.gradcheck(layer, tensors, check_batched_grad=True, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(layer, tensors, nondet_tol=1e-12)
    assert torch_engine.statistics().delegated == 0


def test_a_filters_address_from_pytorchs_forward_pass_takes_no_call_away(torch_engine):
    x, w = torch.ones(1, 2, 5), torch.ones(2, 2, 3)
    faltung.torch.conv1d(x, w.clone())
    dy = functional.conv1d(x, w)
    geometry = ([1], [0], [1], False, [0], 1, [False, True, False])
    on_faltung(torch.ops.aten.convolution_backward, dy, x, w, None, *geometry)
    assert calls_on(torch_engine) == 2


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("which", range(3))
def test_the_operator_of_exported_programs(device, torch_engine, which, channels_last):
    x, w, bias = (one.detach() for one in operands(device, torch.float64))
    dy = torch.randn(2, 4, 3, 2, dtype=x.dtype, device=device)
    options = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2), "groups": 2}
    inputs, expected = [
        ((x, w, bias), faltung.forward(x, w, bias, **options)),
        ((dy, w, None), faltung.backward_data(dy, w, x.shape, **options)),
        ((x, dy, None), faltung.backward_filter(x, dy, w.shape, **options)),
    ][which]
    rest = (which, expected.shape, (2, 1), (1, 0), (1, 0), (1, 2), 2, channels_last)

    class Exported(torch.nn.Module):
        def forward(self, *tensors):
            return torch.ops.faltung.convolution(*tensors, *rest)

    program = torch.export.export(Exported(), inputs)
    assert "faltung.convolution" in program.graph_module.code
    actual = program.module()(*inputs)
    torch.testing.assert_close(actual, expected)
    assert actual.is_contiguous(memory_format=torch.channels_last) == channels_last
    assert calls_on(torch_engine) == 1


def test_the_operator_takes_uneven_padding():
    x, w = whole_tensor(1, 2, 6), whole_tensor(3, 2, 4)
    y = torch.ops.faltung.convolution(x, w, None, 0, (1, 3, 6), [1], [1], [2], [1], 1, False)
    assert torch.equal(y, functional.conv1d(x, w, padding="same"))


def passes_run(lines):
    return sorted({line.split()[0] for line in lines})


def test_only_the_gradients_that_are_needed_are_computed(device):
    lines = []
    x, w, bias = operands(device)
    faltung.torch.configure(log=lines.append)
    strided(x.detach(), w, bias).sum().backward()
    assert passes_run(lines) == ["backward_filter", "forward"]
    lines.clear()
    faltung.torch.configure(log=lines.append)
    for wanted in (x, x * 2):
        torch.autograd.grad(strided(wanted, w, bias).sum(), wanted)
    assert passes_run(lines) == ["backward_data", "forward"]


@both_kinds
def test_autocast(device, torch_engine, layer):
    tensors = operands(device)
    with torch.autocast(device, torch.bfloat16):
        actual, expected = layer(*tensors), layer(*tensors, functional)
        assert layer(*(one.double() for one in tensors)).dtype == torch.float64
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.05)
    torch.testing.assert_close(
        gradients(actual, tensors), gradients(expected, tensors), rtol=0.02, atol=0.2
    )
    assert torch_engine.statistics().delegated == 0


@both_kinds
@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_has_no_graph_break(device, torch_engine, layer, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *tensors: layer(*tensors).relu(),
        fullgraph=True,
        dynamic=dynamic,
        backend="aot_eager",
    )
    x, w, bias = operands(device, torch.float64)
    for tensors in ([x, w, bias], [torch.cat([x, x], 2).detach().requires_grad_(), w, bias]):
        before = torch_engine.statistics()
        twins = [one.clone() for one in tensors]
        actual, expected = compiled(*tensors), layer(*twins, functional).relu()
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(gradients(actual, tensors), gradients(expected, tensors))
        assert torch_engine.statistics().selections == before.selections + 3 + (layer is transposed)


def test_what_the_engine_lacks_goes_to_pytorch_and_is_counted(torch_engine):
    x, w, bias = (one.detach() for one in operands("cpu"))
    cases = [
        lambda module: strided(x.long(), w.long(), None, module),
        lambda module: strided(x[:0], w, bias, module),
    ]
    for count, case in enumerate(cases, start=1):
        torch.testing.assert_close(case(faltung.torch), case(functional))
        assert torch_engine.statistics().delegated == count
    assert strided(x.to("meta"), w.to("meta"), None).shape == (2, 4, 3, 2)


def test_numpy_integers_are_integers(torch_engine):
    x, w, _ = operands("cpu")
    actual = faltung.torch.conv2d(x, w, None, np.int64(2), [np.int32(1), 0], groups=np.int64(2))
    torch.testing.assert_close(actual, functional.conv2d(x, w, None, 2, (1, 0), groups=2))
    assert torch_engine.statistics().delegated == 0


def test_a_lazy_sign_counts():
    x, w, bias = (one.detach() for one in operands("cpu"))
    torch.testing.assert_close(
        strided(torch._neg_view(x), w, bias), strided(-x, w, bias, functional)
    )


def test_it_follows_the_determinism_switch(device):
    lines = []
    faltung.torch.configure(log=lines.append)
    strided(*operands(device))
    assert "deterministic=1" not in lines[-1]
    torch.use_deterministic_algorithms(True)
    try:
        strided(*operands(device))
    finally:
        torch.use_deterministic_algorithms(False)
    assert "deterministic=1" in lines[-1]


@pytest.mark.usefixtures("gpu")
def test_it_follows_the_tf32_switch():
    lines = []
    faltung.torch.configure(log=lines.append)
    for allows in (True, False):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allows):
            strided(*operands("cuda"))
        assert ("allow_tf32=1" in lines[-1]) == allows


def test_workspace_comes_from_pytorch():
    engine = faltung.torch.configure(algorithm="implicit_gemm")
    x, w, _ = (one.detach().numpy() for one in operands("cpu"))
    with torch.profiler.profile(profile_memory=True) as profile:
        faltung.forward(x, w, groups=2, engine=engine)
    largest = max(one.cpu_memory_usage for one in profile.events())
    assert 0 < engine.statistics().workspace_bytes <= largest
    engine.reset()
    assert engine.statistics().workspace_bytes == 0
