"""The default mode on a GPU: other threads compile, and the program's calls time."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import faltung.torch
import pytest
import torch
from torch import nn

pytestmark = pytest.mark.usefixtures("gpu", "by_default")


@pytest.fixture
def step():
    """The gradients of two layers, on integers that every right algorithm sums exactly."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 16, 1, bias=False)).cuda()
    for parameter in model.parameters():
        parameter.data.random_(-1, 2)
    x = torch.empty(2, 16, 18, 18, device="cuda").random_(-1, 2)
    return lambda run=None: torch.autograd.grad(
        (run or (lambda model: model))(model)(x).sum(), list(model.parameters())
    )


def expect_tuned():
    rows = faltung.torch.summary().rows
    assert [(row.is_pending, row.seconds is not None) for row in rows] == [(False, True)] * 5


def test_the_first_step_is_pytorchs_and_wait_tunes_it_from_any_stream(step):
    expected = step()
    engine = faltung.torch.configure()
    faltung.torch.enable()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.testing.assert_close(step(), expected)
        assert (engine.statistics().compilations, engine.statistics().pending) == (0, 5)
        faltung.torch.wait()
        expect_tuned()
        assert all(row.pytorch_seconds for row in faltung.torch.summary().rows)
        torch.testing.assert_close(step(), expected)


def test_steps_alone_finish_the_tuning_beside_another_threads_capture(step):
    expected = [one.cpu() for one in step()]
    engine = faltung.torch.configure()
    faltung.torch.enable()
    has_begun, may_end = threading.Event(), threading.Event()
    graph, count = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")

    def capture():
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            count.add_(1)
            has_begun.set()
            may_end.wait()
            count.add_(1)

    thread = threading.Thread(target=capture)
    thread.start()
    try:
        assert has_begun.wait(60)
        for _ in range(1_000_000):
            torch.testing.assert_close([one.cpu() for one in step()], expected)
            if engine.statistics().pending == 0:
                break
    finally:
        may_end.set()
        thread.join()
    graph.replay()
    assert count.item() == 2
    expect_tuned()


def test_another_thread_can_wait_for_the_device_all_the_while():
    """That fails during any capture, as when cuDNN's heuristic B looks at a dense layer."""
    x, w = (
        torch.ones(shape, device="cuda", dtype=torch.bfloat16).to(memory_format=torch.channels_last)
        for shape in ((2, 16, 20, 20), (32, 16, 3, 3))
    )
    engine = faltung.torch.configure()
    is_tuned = threading.Event()

    def synchronize():
        while not is_tuned.is_set():
            torch.cuda.synchronize()

    with ThreadPoolExecutor(1) as other:
        waits = other.submit(synchronize)
        try:
            faltung.torch.conv2d(x, w)
            faltung.torch.wait()
        finally:
            is_tuned.set()
        waits.result()
    assert engine.statistics().candidates_timed > 1
    assert (faltung.torch.conv2d(x, w) == 144).all()


def test_a_step_and_then_a_capture_give_a_graph_with_tuned_picks(step):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        expected = step()
        faltung.torch.configure()
        faltung.torch.enable()
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    rows = faltung.torch.summary().rows
    assert [(row.is_pending, row.pick == "PyTorch") for row in rows] == [(False, False)] * 5
    graph.replay()
    torch.testing.assert_close(replayed, expected)


def test_reduce_overhead_records_tuned_picks(step):
    expected = step()
    engine = faltung.torch.configure()
    faltung.torch.enable()
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        results = step(lambda model: torch.compile(model, mode="reduce-overhead"))
        torch.testing.assert_close(results, expected)
    assert engine.statistics().pending == 0
    assert engine.statistics().tunings > 0


def test_a_stream_of_sizes_comes_to_run_our_kernels_without_a_race():
    engine = faltung.torch.configure()
    w = torch.empty(8, 8, 3, 3, device="cuda").random_(-2, 3)
    for number in range(1_000_000):
        x = torch.empty(1, 8, 3 + number % 61, 3 + number // 61, device="cuda").random_(-2, 3)
        y = faltung.torch.conv2d(x, w)
        # Some of cuDNN's engines do not sum integers exactly.
        assert torch.equal(
            y.round().cpu().double(), torch.conv2d(x.cpu().double(), w.cpu().double())
        )
        if faltung.torch.summary().rows[-1].pick != "PyTorch":
            break
    assert engine.statistics().candidates_timed == 0


PROGRAM = """
import os, signal, sys, torch, faltung.torch
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.alarm(600)
faltung.torch.enable()
x = torch.ones(8, 64, 40, 40, device="cuda", dtype=torch.bfloat16)
ws = [x.new_ones(64, 1, side, side) for side in range(2, 10)]
def step():
    return [torch.conv2d(x, w, groups=64).min().item() for w in ws]
"""


def test_a_fork_an_exit_and_ctrl_c_in_mid_compile_are_clean_and_keep_what_is_done(store):
    code = f"""{PROGRAM}
while faltung.torch.engine().statistics().compilations < 2:
    step()
if (child := os.fork()) == 0:
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
print("compiling", flush=True)
if sys.argv[1] == "waits":
    faltung.torch.wait()
"""
    for ending, status in (("exits", 0), ("waits", -signal.SIGINT)):
        command = [sys.executable, "-c", code, ending]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout.readline() == "compiling\n"
            if ending == "waits":
                process.send_signal(signal.SIGINT)
            assert process.wait(120) == status
    assert len([one for one in os.listdir(store / "kernels-v1") if one.endswith(".json")]) >= 4


def test_ranks_on_one_machine_compile_each_kernel_once(store):
    code = f"""{PROGRAM}
engine = faltung.torch.configure(algorithm="depthwise", select="heuristic")
print(flush=True)
input()
step()
print(engine.statistics().compilations)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", code], **pipes) for _ in range(3)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    compiled = sum(int(rank.communicate(timeout=300)[0]) for rank in ranks)
    assert compiled == len(os.listdir(store / "kernels-v1")) >= 8
