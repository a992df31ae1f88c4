"""Turns one call of an operator into passes for the engine, or says why PyTorch has to run it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung import _native
from faltung.torch._engine import Engine, engine
from faltung.torch._formats import Formats
from faltung.torch._geometry import TYPES, Geometry, Operand, Pass, gradient_passes
from faltung.torch._pytorch import without_subclasses


class Task(NamedTuple):
    device: str
    problem: str
    is_transposed: bool
    races_pytorch: bool = True


class Rehearsal(NamedTuple):
    """A run that tunes nothing."""

    engine: Engine
    names: dict[Task, str]
    """For each task that it has met, in order, the name of its module."""


# Not thread-local: autograd runs a GPU's backward pass on a thread of its own.
rehearsals: list[Rehearsal] = []


def _refusal(tensors: Sequence[Tensor], runner: Engine) -> str | None:
    dtype, device = tensors[0].dtype, tensors[0].device
    if any((one.dtype, one.device) != (dtype, device) for one in tensors):
        return "the tensors differ in type or device"
    if dtype not in TYPES:
        return f"the type is {dtype}, expected float64, float32, float16 or bfloat16"
    if any(one.numel() == 0 or one.data_ptr() == 0 for one in tensors):
        return "a tensor is empty"
    return refusal_of_device(device, dtype, runner)


def refusal_of_device(device: torch.device, dtype: torch.dtype, runner: Engine) -> str | None:
    if device.type == "cpu":
        precision = torch.backends.mkldnn.conv.fp32_precision
        is_reduced = dtype is torch.float32 and precision in ("bf16", "tf32")
        return f"oneDNN may compute in {precision}, which Faltung does not" if is_reduced else None
    if torch.version.hip is not None:
        return "PyTorch is built for ROCm, expected CUDA"
    if not torch.backends.cudnn.enabled:
        return "torch.backends.cudnn.enabled is False"
    if str(device) not in runner._device_names:
        return f"Faltung cannot use {device}: `faltung devices` says why"
    return None


def device_switches(runner: Engine) -> list[str | None]:
    """What `refusal_of_device` says now, for each device that has been used."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    devices = [torch.device("cpu"), *(torch.device("cuda", index) for index in gpus)]
    return [refusal_of_device(device, torch.float32, runner) for device in devices]


def math_fields(tensor: Tensor) -> str:
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    allows_tf32 = False
    if tensor.is_cuda:
        cudnn = torch.backends.cudnn
        is_deterministic = is_deterministic or cudnn.deterministic
        allows_tf32 = tensor.dtype is torch.float32 and cudnn.conv.fp32_precision == "tf32"
    return (
        f"dtype={TYPES[tensor.dtype]} allow_tf32={allows_tf32:d} deterministic={is_deterministic:d}"
    )


class _Call:
    def __init__(self, x: Tensor, w: Tensor, arguments: Sequence[Any]) -> None:
        self.x, self.w = x, w
        self.geometry = Geometry.of(x.dim() - 2, arguments)
        self.rehearsal = rehearsals[-1] if rehearsals else None
        self.engine = engine() if self.rehearsal is None else self.rehearsal.engine
        self.layer = self.engine._layers.find(x, w, self.geometry)

    def describe(
        self, direction: str, tensors: Sequence[Tensor], work: Callable[[], _native.EagerCall]
    ) -> _native.EagerCall:
        reason = _refusal(tensors, self.engine)
        if reason is None:
            try:
                return work()
            except (RuntimeError, ValueError, IndexError) as error:
                reason = str(error)
        tally = self.layer.tally(direction)
        tally.set_refusal(reason)
        return _native.EagerCall(tally)

    def forward(self, bias: Tensor | None) -> _native.EagerCall:
        x, w = Operand.of(0, self.x), Operand.of(1, self.w)
        is_last = Formats(self.x, self.w, bias, self.geometry).of_output()
        y = Operand.packed(0, self.geometry.output_shape(x.shape, w.shape), is_last)
        passes = [Pass("forward", x, w, y, None if bias is None else Operand.of(2, bias))]
        # One pass has too few kernels to keep the cores busy.
        if self.x.is_cuda and torch.is_grad_enabled() and self._waits_for(passes[0]):
            gradients = [
                Operand.packed(0, one.shape, is_last and one is not bias)
                if one is not None and one.requires_grad
                else None
                for one in (self.x, self.w, bias)
            ]
            self._compile([*passes, *gradient_passes(self.geometry, (y, x, w), gradients)])
        call = self._call_of(passes)
        # A rehearsal has to note each size.
        if self.layer.has_other_sizes and self.rehearsal is None and not self.geometry.transposed:
            call.serve_other_sizes(is_last)
        return call

    def backward(self, dy: Tensor, mask: Sequence[bool]) -> _native.EagerCall:
        formats = Formats(self.x, self.w, None, self.geometry)
        inputs = [Operand.of(place, one) for place, one in enumerate((dy, self.x, self.w))]
        if inputs[0].shape != (shape := self.geometry.output_shape(self.x.shape, self.w.shape)):
            raise ValueError(f"the gradient has shape {inputs[0].shape}, expected {shape}")
        shapes = (self.x.shape, self.w.shape, shape[1:2])
        layouts = zip(shapes, (*formats.of_gradients(dy), False), strict=True)
        results = [Operand.packed(at, *one) if mask[at] else None for at, one in enumerate(layouts)]
        return self._call_of(gradient_passes(self.geometry, inputs, results))

    @functools.cached_property
    def _math(self) -> str:
        return math_fields(self.x)

    def _text_of(self, one: Pass) -> str:
        return f"{one.problem(self.geometry)[0]} {self._math}"

    def _waits_for(self, one: Pass) -> bool:
        return not self.engine._native.defers(self._text_of(one), str(self.x.device))

    def _compile(self, passes: Sequence[Pass]) -> None:
        if not torch.cuda.is_current_stream_capturing():
            self.engine._native.compile(list(map(self._text_of, passes)), str(self.x.device))

    def _call_of(self, passes: Sequence[Pass]) -> _native.EagerCall:
        device, is_transposed = str(self.x.device), self.geometry.transposed
        racing = self.engine._against_pytorch(device, is_transposed)
        described = []
        for one in passes:
            problem, places = one.problem(self.geometry)
            tally = self.layer.tally(one.name)
            runner = self.engine._native if one.name == "backward_bias" else racing
            described.append(_native.EagerPass(runner, f"{problem} {self._math}", places, tally))
            if self.rehearsal is not None:
                task = Task(device, described[-1].problem, is_transposed)
                self.rehearsal.names.setdefault(task, self.layer.name)
        is_strict = bool(self.engine._settings.get("strict"))
        return _native.EagerCall(device, described, is_strict)


def describe_forward(x: Tensor, w: Tensor, bias: Tensor | None, *rest: Any) -> _native.EagerCall:
    with without_subclasses():
        call = _Call(x, w, rest)
        tensors = (x, w) if bias is None else (x, w, bias)
        return call.describe("forward", tensors, lambda: call.forward(bias))


def describe_backward(dy: Tensor, x: Tensor, w: Tensor, *rest: Any) -> _native.EagerCall:
    _bias_sizes, *geometry, mask = rest
    with without_subclasses():
        call = _Call(x, w, geometry)
        return call.describe("backward", (dy, x, w), lambda: call.backward(dy, mask))
