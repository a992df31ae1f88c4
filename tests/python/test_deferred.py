"""The default mode on a CPU: calls do not wait for tuning."""

import io
import subprocess
import sys

import faltung.torch
import numpy as np
import pytest
import torch
from torch import nn

pytestmark = pytest.mark.usefixtures("one_thread", "by_default")


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 4, 3, bias=False))


def gradients(model, x):
    return torch.autograd.grad(model(x).square().mean(), list(model.parameters()))


def test_the_first_call_is_pytorchs_and_wait_tunes_it(model):
    x = torch.randn(2, 8, 20, 20)
    expected = gradients(model, x)
    engine = faltung.torch.configure()
    faltung.torch.enable()
    torch.testing.assert_close(gradients(model, x), expected, rtol=0, atol=0)
    assert [row.pick for row in faltung.torch.summary().rows if row.is_pending] == ["PyTorch"] * 5
    assert "Pending: 5 of 5" in str(faltung.torch.summary())
    # PyTorch's kernel would fail the check if it raced in autocast's type.
    with torch.autocast("cpu", torch.bfloat16):
        faltung.torch.wait()
    assert engine.statistics().pending == 0
    for row in faltung.torch.summary().rows:
        assert (row.calls, row.is_pending, row.note) == (1, False, "")
        assert min(row.seconds, row.pytorch_seconds) > 0
    torch.testing.assert_close(gradients(model, x), expected)


def test_steps_alone_finish_the_tuning_and_the_next_process_has_it(model):
    x = torch.randn(2, 8, 20, 20)
    expected = gradients(model, x)
    engine = faltung.torch.configure()
    faltung.torch.enable()
    for _ in range(100_000):
        torch.testing.assert_close(gradients(model, x), expected)
        if engine.statistics().pending == 0:
            break
    assert engine.statistics().tunings >= 5
    later = faltung.torch.configure()
    gradients(model, x)
    assert (later.statistics().pending, later.statistics().candidates_timed) == (0, 0)


def test_a_long_filter_gets_the_fft_from_its_first_call():
    faltung.torch.configure()
    y = faltung.torch.conv1d(torch.ones(1, 1, 200_000), torch.ones(1, 1, 16_384))
    assert (y == 16_384).all()
    (row,) = faltung.torch.summary().rows
    assert ("fft:" in row.pick, row.is_pending) == (True, True)


def convolve(engine, length=99):
    y = faltung.forward(np.ones((1, 4, length), "f"), np.ones((4, 4, 3), "f"), engine=engine)
    assert (y == 12).all()


def test_waiting_tunes_for_the_threads_that_the_calls_had():
    engine = faltung.Engine()
    convolve(engine)
    torch.set_num_threads(2)
    engine.wait()
    assert torch.get_num_threads() == 2
    torch.set_num_threads(1)
    convolve(engine)
    assert (engine.statistics().pending, engine.statistics().tunings) == (0, 1)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_a_terminal_shows_progress(monkeypatch, is_terminal):
    engine = faltung.Engine()
    for length in (9, 999):
        convolve(engine, length)
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    engine.wait()
    counts = [line.split()[-1] for line in screen.getvalue().split("\r")[1:]]
    assert counts == ["0/2", "1/2", "2/2"] * is_terminal


def test_a_fork_and_an_exit_with_a_race_half_run():
    code = """
import multiprocessing
import numpy as np, faltung

def convolve(_):
    y = faltung.forward(np.ones((4, 32, 64, 64), "f"), np.ones((32, 32, 3, 3), "f"))
    return bool((y == 288).all())

def tune(_):
    convolve(0)
    faltung.default_engine().wait()
    return convolve(0), faltung.default_engine().statistics().pending

while faltung.default_engine().statistics().candidates_timed == 0:
    convolve(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.map(tune, [0]), faltung.default_engine().statistics().pending)
"""
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=120, check=True
    )
    assert done.stdout.strip() == "[(True, 0)] 1"
