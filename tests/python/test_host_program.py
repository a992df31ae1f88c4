"""Forks and signal handlers. Each runs in a process of its own, so that a hang is a failure."""

import subprocess
import sys

import pytest

START = """
import multiprocessing, signal, threading
import numpy as np, faltung

def convolve(channels, prepare=lambda w: w):
    x, w = np.ones((4, 16, 64, 64), np.float32), np.ones((channels, 16, 3, 3), np.float32)
    return bool((faltung.forward(x, prepare(w)) == 144).all())

def in_workers(function, *values):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map(function, values)
"""


def output_of(code):
    done = subprocess.run(
        [sys.executable, "-c", START + code],
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_the_workers_of_a_pool_after_a_call_in_the_parent():
    assert (
        output_of("print(convolve(4), in_workers(convolve, 4, 2), convolve(4))")
        == "True [True, True] True"
    )


def test_a_fork_while_a_thread_is_tuning():
    code = """
has_logged, may_go_on = threading.Event(), threading.Event()
def log(line):
    if multiprocessing.parent_process() is None:
        has_logged.set()
        may_go_on.wait()
engine = faltung.Engine(log=log)
def find(width):
    return engine.find(f"x=1x4x{width} w=4x4x3")[0].seconds > 0
threading.Thread(target=find, args=(9,)).start()
has_logged.wait()
print(in_workers(find, 9, 99))
may_go_on.set()
"""
    assert output_of(code) == "[True, True]"


def test_a_signal_handler_that_convolves_during_tuning():
    code = """
results = []
def handle(*_):
    results.append(convolve(2) and convolve(1, faltung.PreparedFilter))
signal.signal(signal.SIGUSR1, handle)
def log(line):
    if not results:
        signal.raise_signal(signal.SIGUSR1)
engine = faltung.Engine(log=log)
faltung._engine._engines["default"] = engine
print(convolve(4), results, engine.statistics().tunings)
"""
    assert output_of(code) == "True [True] 1"


@pytest.mark.usefixtures("gpu")
def test_a_child_gets_an_error_for_its_parents_gpu_and_can_use_the_cpu():
    code = """
def find(device):
    try:
        return faltung.default_engine().find("x=1x1x9 w=1x1x3", device)[0].seconds > 0
    except RuntimeError as error:
        return "spawn" in str(error) and "refused"
print(find("cuda"), in_workers(find, "cuda", "cpu"), find("cuda"))
"""
    assert output_of(code) == "True ['refused', True] True"
