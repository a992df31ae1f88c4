"""PyTorch's own samples of its convolutions, with its gradient checks, under `enable`."""

import faltung.torch
import pytest
import torch
from strategies import calls_on

pytest.importorskip("expecttest")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
each_function = pytest.mark.parametrize(
    "name", [f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)]
)


def info_of(name):
    # The import freezes torch.backends, whose flags later tests set.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    return next(info for info in op_db if info.name == f"nn.functional.{name}")


def samples_of(name, device, dtype):
    info = info_of(name)
    for sample in info.sample_inputs(device, dtype, requires_grad=True):
        tensors = [one for one in (sample.input, *sample.args) if one is not None]
        yield lambda *given, sample=sample: info.op(*given, **sample.kwargs), tensors


def outcome(function, tensors):
    y = function(*tensors)
    return [y, *torch.autograd.grad(y, tensors, y.detach().sign())]


@pytest.fixture
def engine(torch_engine):
    return faltung.torch.configure(select="heuristic")


@each_function
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_results_gradients_and_strides(device, engine, name, dtype):
    for function, tensors in samples_of(name, device, dtype):

        def results(function=function, tensors=tensors):
            y = function(*tensors)
            return [y, *torch.autograd.grad(y, tensors, y.detach())]

        expected = results()
        with faltung.torch.enable():
            torch.testing.assert_close(results(), expected, check_stride=True)
    assert calls_on(engine) > 0
    assert engine.statistics().delegated == 0


@each_function
def test_gradient_checks(device, engine, name):
    faltung.torch.enable()
    options = {"fast_mode": True, "nondet_tol": 1e-12}
    for function, tensors in samples_of(name, device, torch.float64):
        assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, **options)
        assert torch.autograd.gradgradcheck(function, tensors, **options)
    assert calls_on(engine) > 0


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_errors(device, engine, axes):
    info = info_of(f"conv{axes}d")
    faltung.torch.enable()
    errors = list(info.error_inputs(device))
    for error in errors:
        sample = error.sample_input
        with pytest.raises(error.error_type, match=error.error_regex):
            info.op(sample.input, *sample.args, **sample.kwargs)
    assert errors


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("conv_transpose1d", "aot_eager"),
        *(pytest.param(name, "inductor", marks=pytest.mark.slow) for name in each_function.args[1]),
    ],
)
def test_compiled(device, engine, name, backend):
    for function, tensors in samples_of(name, device, torch.float64):
        expected = outcome(function, tensors)
        torch.compiler.reset()
        with faltung.torch.enable():
            actual = outcome(torch.compile(function, backend=backend, fullgraph=True), tensors)
        torch.testing.assert_close(actual, expected)
    assert calls_on(engine) > 0
