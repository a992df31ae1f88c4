"""Inference on a CPU: backend="faltung" beside PyTorch, ONNX Runtime and OpenVINO."""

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

from comparison.settings import TYPES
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


def _peers(module: torch.nn.Module, x: Tensor, folder: str, type_name: str) -> dict[str, _Run]:
    """From the model in f32. ONNX Runtime has no convolution in bf16."""
    import onnxruntime
    import openvino

    file, threads, array = str(Path(folder, "model.onnx")), torch.get_num_threads(), x.numpy()
    torch.onnx.export(module, (x,), file, input_names=["x"], verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": type_name}
    request = openvino.Core().compile_model(file, "CPU", settings).create_infer_request()
    runs: dict[str, _Run] = (
        {"ONNX Runtime": lambda: session.run(None, {"x": array})[0]} if type_name == "f32" else {}
    )
    runs["OpenVINO"] = lambda: request.infer([array], share_inputs=True, share_outputs=True)[0]
    return runs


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


def measure(text: str, type_name: str, seconds: float) -> Row:
    """`text` is a model's name, and after a colon its batch or the input's whole shape."""
    if type_name not in ("f32", "bf16"):
        raise ValueError(f"the type is {type_name}, expected f32 or bf16")
    name, _, sizes = text.partition(":")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = build(name, "cpu")
    shape = [int(size) for size in (sizes or "1").split("x")]
    shape += model.shape[len(shape) :]
    _calibrate(model.module, shape)
    module, x = model.module, torch.randn(shape)
    with tempfile.TemporaryDirectory() as folder:
        peers = _peers(module, x, folder, type_name)
        expected = module(x)
        module, x = module.to(TYPES[type_name][0]), x.to(TYPES[type_name][0])
        runs = {
            "PyTorch": lambda: module(x),
            "torch.compile, frozen": _compiled(module, x, options={"freezing": True}),
            **peers,
            "Faltung": _compiled(module, x, backend="faltung"),
            "Faltung, frozen": _compiled(module, x, backend="faltung", options={"freezing": True}),
        }
        errors = {
            way: float((torch.as_tensor(run()) - expected).norm() / expected.norm())
            for way, run in runs.items()
        }
        # Random weights magnify the rounding of bf16, by a factor that depends on the model.
        bound = 1e-3 if type_name == "f32" else 2 * errors["PyTorch"]
        for way, error in errors.items():
            if not error <= bound:
                raise ArithmeticError(
                    f"{name} by {way} is off by {error:.2g}, expected {bound:.2g}"
                )
        faltung.torch.wait()
        times = medians([_in_bursts(run) for run in runs.values()], seconds, 1000)
    return Row(
        f"{name}, {'x'.join(map(str, shape))}", dict(zip(runs, times, strict=True)), list(peers)
    )
