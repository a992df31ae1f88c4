"""Inference on a CPU in f32: backend="faltung" beside PyTorch, ONNX Runtime and OpenVINO."""

import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import faltung.torch
import torch
from torch import Tensor

from comparison.timing import Timer, medians, wall_timer
from comparison.workload import build

SUITE = [
    "resnet50:1",
    "resnet50:16",
    "mobilenetv2_100:1",
    "efficientnet_b0:1",
    "hifigan:1x100x80",
    "dynunet:1x1x64x64x64",
]
PEERS = ("ONNX Runtime", "OpenVINO")

_Run = Callable[[], Any]


@dataclass(frozen=True)
class Row:
    name: str
    seconds: dict[str, float]
    """For each way to run it."""
    peers: list[str]
    """The ways that ours are held against."""


def _calibrate(module: torch.nn.Module, shape: list[int]) -> None:
    """With the statistics that norms start from, values die out, and subnormal ones are slow."""
    norms = [one for one in module.modules() if isinstance(one, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = None
        norm.weight.uniform_(0.5, 1.5)
    if norms:
        module.train()(torch.randn(4, *shape[1:]))
    module.eval()


def _peers(module: torch.nn.Module, x: Tensor, folder: str) -> dict[str, _Run]:
    import onnxruntime
    import openvino

    file, threads, array = str(Path(folder, "model.onnx")), torch.get_num_threads(), x.numpy()
    torch.onnx.export(module, (x,), file, input_names=["x"], verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(file, "CPU", settings).create_infer_request()
    runs = (
        lambda: session.run(None, {"x": array})[0],
        lambda: request.infer([array], share_inputs=True, share_outputs=True)[0],
    )
    return dict(zip(PEERS, runs, strict=True))


def _compiled(module: torch.nn.Module, x: Tensor, **settings: Any) -> _Run:
    def run() -> Tensor:
        result: Tensor = module(x)
        return result

    # A code object of its own, so that no call has to pass the guards of another's graph.
    run.__code__ = run.__code__.replace()
    compiled: _Run = torch.compile(run, **settings)
    return compiled


def _in_bursts(run: _Run) -> Timer:
    """Each library's threads spin for a while after a run, and would slow the next one's."""
    timer = wall_timer(run, "cpu")

    def burst() -> float:
        time.sleep(0.1)
        deadline = time.perf_counter() + 0.2
        samples = [timer()]
        while time.perf_counter() < deadline:
            samples.append(timer())
        return statistics.median(samples)

    return burst


def measure(text: str, seconds: float) -> Row:
    """`text` is a model's name, and after a colon its batch or the input's whole shape."""
    name, _, sizes = text.partition(":")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = build(name, "cpu")
    shape = [int(size) for size in (sizes or "1").split("x")]
    shape += model.shape[len(shape) :]
    _calibrate(model.module, shape)
    module, x = model.module, torch.randn(shape)
    with tempfile.TemporaryDirectory() as folder:
        runs = {
            "PyTorch": lambda: module(x),
            "torch.compile, frozen": _compiled(module, x, options={"freezing": True}),
            **_peers(module, x, folder),
            "Faltung": _compiled(module, x, backend="faltung"),
            "Faltung, frozen": _compiled(module, x, backend="faltung", options={"freezing": True}),
        }
        expected = module(x)
        for way, run in runs.items():
            error = float((torch.as_tensor(run()) - expected).norm() / expected.norm())
            if not error <= 1e-3:
                raise ArithmeticError(f"{name} by {way} is off by {error:.2g}, expected 0.001")
        faltung.torch.wait()
        times = medians([_in_bursts(run) for run in runs.values()], seconds, 1000)
    return Row(
        f"{name}, {'x'.join(map(str, shape))}", dict(zip(runs, times, strict=True)), list(PEERS)
    )
