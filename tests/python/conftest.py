import os
import subprocess
import sys

import numpy as np
import pytest

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


@pytest.fixture
def gpu():
    import faltung

    if "cuda:0" not in faltung.Engine().devices():
        assert "FALTUNG_REQUIRE_GPU" not in os.environ
        pytest.skip("no GPU")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture
def whole():
    """Makes arrays of small integers, on which every float type is exact."""
    random = np.random.default_rng(0)
    return lambda *shape: random.integers(-2, 3, shape).astype(np.float32)


@pytest.fixture(autouse=True)
def tuned_calls(store, monkeypatch):
    """A test's few calls would otherwise never reach the winner of a race."""
    monkeypatch.setenv("FALTUNG_SELECT", "tune")


@pytest.fixture(autouse=True)
def default_torch_engine(tuned_calls):
    """The settings that one test gives to faltung.torch must not reach the next."""
    if "faltung.torch" in sys.modules:
        module = sys.modules["faltung.torch"]
        if module.engine()._settings != {"race_pytorch": True}:
            module.configure()


@pytest.fixture
def by_default(default_torch_engine, monkeypatch):
    """Undoes `tuned_calls`."""
    import faltung.torch

    monkeypatch.delenv("FALTUNG_SELECT")
    yield
    faltung.torch.disable()
    faltung.torch.configure(select="tune")


@pytest.fixture
def torch_engine():
    """Without PyTorch's kernels in its races, which a test would then compare with themselves."""
    import faltung.torch

    yield faltung.torch.configure(race_pytorch=False)
    faltung.torch.disable()


@pytest.fixture
def without_inductor(monkeypatch):
    """The rewritten graph runs as it is, which spares a C++ compiler's seconds."""
    monkeypatch.setattr("faltung.torch._pytorch.inductor", lambda graph, *_: graph)


@pytest.fixture
def without_code_generation(monkeypatch):
    """Inductor's passes and its partitioner run, and then the graphs do as they are."""
    import torch
    from torch._inductor import compile_fx

    def as_it_is(graph, *_, **__):
        def run(arguments):
            return graph(*arguments)

        run._boxed_call = True
        return run

    whole = compile_fx.compile_fx
    monkeypatch.setattr(
        compile_fx,
        "compile_fx",
        lambda *given, **named: whole(*given, **named | {"inner_compile": as_it_is}),
    )
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@pytest.fixture
def gpu_or_stand_in(device, monkeypatch):
    """A CPU then has the blocks of a GPU, with its types and its way of folding, at any size."""
    from faltung.torch._compiler.devices import TRAITS

    for kind in ("cpu", "cuda"):
        monkeypatch.setitem(TRAITS, kind, TRAITS["cuda"]._replace(least_linear_bytes=0))
    return device


def pytest_collection_modifyitems(items):
    if "FALTUNG_SLOW_TESTS" not in os.environ:
        for item in items:
            if item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.skip(reason="FALTUNG_SLOW_TESTS is not set"))


@pytest.fixture
def run(tmp_path):
    def run(*command, status=0):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == status, done.stderr
        return done

    return run
