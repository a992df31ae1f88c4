"""Poses a task to the engine."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from faltung import _native
from faltung.torch import _describe, _pytorch
from faltung.torch._compiler.memory import Place
from faltung.torch._compiler.training.tasks import PASSES, Task
from faltung.torch._describe import math_fields, rehearsals
from faltung.torch._engine import EXCHANGE, Engine
from faltung.torch._geometry import Operand, Pass

# Each operand's place is that of its address.
Table = dict[str, tuple[Operand, torch.dtype]]
# In the order of a problem's table, where they follow the bias.
_BLOCK_OPERANDS = (
    *("x2", "input_scale", "input_shift", "addend", "mean", "variance", "saved", "saved_mean"),
    *("saved_scale", "saved_shift", "preactivation", "sum", "product_sum"),
)


def table_of(
    task: Task, given: Sequence[tuple[Operand, torch.dtype]], shape: Sequence[int]
) -> Table:
    entries = [*given, *task.layouts(shape, given[0][1])]
    names = enumerate(zip((*task.operands, *task.results), entries, strict=True))
    return {name: (one._replace(place=at), dtype) for at, (name, (one, dtype)) in names}


def _fields_of(name: str, operand: Operand) -> str:
    if name == "x2" or len(operand.shape) > 2:
        return operand.fields(name)
    word = "sample" if len(operand.shape) == 2 else "channel"
    if name.startswith("input_"):
        return f"{name}={word} {name}_dtype=f32 {name}_align={operand.alignment}"
    if name == "mean":
        return f"statistics={operand.shape[1] if word == 'sample' else word}"
    if name == "sum":
        return f"sums={word}"
    return f"{name}={word} {name}_align={operand.alignment}" if name.startswith("saved") else ""


def problem_of(task: Task, table: Table, like: Tensor) -> tuple[str, list[int], Operand | None]:
    """With the places of its operands, and what its beta multiplies. `like` has the main type."""
    operands = {name: operand for name, (operand, _) in table.items()}
    x, w, y = map(operands.__getitem__, "xwy")
    text, places = Pass(task.kind, x, w, y, operands.get("bias")).problem(task.geometry)
    fields = [text, task.activation.fields(), task.prologue.fields("input_"), math_fields(like)]
    residual = operands.get("addend")
    # More kernels take a beta than an addend.
    if residual is not None and residual._replace(place=x.place) == x:
        fields.append("beta=1")
        del operands["addend"]
    else:
        residual = None
    for name in filter(operands.__contains__, _BLOCK_OPERANDS):
        fields.append(_fields_of(name, operands[name]))
        places.append(operands[name].place)
    return " ".join(filter(None, fields)), places, residual


def _convolution(task: Task, table: Table, like: Tensor, engine: Engine) -> _native.ConvolutionStep:
    problem, places, residual = problem_of(task, table, like)
    if rehearsals:
        noted = _describe.Task(str(like.device), problem, False, races_pytorch=False)
        rehearsals[-1].names.setdefault(noted, task.name)
    shape = list(table["x"][0].shape)
    shape[1] += table["x2"][0].shape[1] if "x2" in table else 0
    kind = torch.Size(table["w"][0].shape), task.geometry, like.dtype, like.device
    tally = engine._layers.find_block(shape, kind, task.name, task.fused, False).tally(task.kind)
    apart = None if residual is None else (Place(residual.place), residual.described(like.dtype))
    return _native.ConvolutionStep(
        engine._native, False, problem, list(map(Place, places)), apart, tally
    )


def _streaming(task: Task, table: Table, device: str, engine: Engine) -> _native.StreamingStep:
    descs: dict[str, Any] = {name: one.described(dtype) for name, (one, dtype) in table.items()}
    where, x = (engine._native, device), descs["x"]
    if task.kind == "statistics":
        names: Sequence[str] = ("x", "mean", "variance")
        plan = _native.plan_statistics(*where, x, task.groups)
    elif task.kind == "layer norm":
        names = ("x", "scale", "shift", "y")
        norm = "layer", task.epsilon, 1.0, descs.get("scale"), descs.get("shift")
        plan = _native.plan_channel_norm(*where, x, descs["y"], *norm, *task.activation)
    elif task.kind == "layer norm gradient":
        names = ("x", "dy", "scale", "product_sum", "sum", "y")
        images = x, descs["dy"], descs["y"]
        plan = _native.plan_layer_norm_gradient(*where, *images, task.epsilon, descs.get("scale"))
    else:
        names = _native.NORM_PASS_SLOTS
        plan = _native.plan_norm_pass(
            *where, list(map(descs.get, names)), task.kind, *task.activation
        )
    return _native.StreamingStep(
        plan, [Place(table[name][0].place) for name in names if name in table]
    )


def plan_call(
    task: Task, tensors: list[Tensor], shape: Sequence[int], engine: Engine
) -> _native.ChainCall:
    like, device = tensors[0], str(tensors[0].device)
    table = table_of(task, [(Operand.of(0, one), one.dtype) for one in tensors], shape)
    step = (
        _convolution(task, table, like, engine)
        if task.kind in PASSES
        else _streaming(task, table, device, engine)
    )
    chain = _native.Chain(EXCHANGE, device, [step], 0, 0, 1, [])
    results = [one.described(dtype) for one, dtype in map(table.__getitem__, task.results)]
    return _native.ChainCall(EXCHANGE, _pytorch.adopt_tensors, chain, device, tensors, results)
