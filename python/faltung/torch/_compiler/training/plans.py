"""Poses the tasks of a recipe to the engine."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from faltung import _native
from faltung.torch import _describe, _pytorch
from faltung.torch._compiler.memory import Place
from faltung.torch._compiler.training.tasks import PASSES, Layout, Recipe, Task
from faltung.torch._describe import math_fields, rehearsals
from faltung.torch._engine import EXCHANGE, Engine
from faltung.torch._geometry import Operand, Pass

# Each operand's place is its number in the table.
Table = dict[str, Layout]
# In the order of a problem's table, where they follow the bias.
_BLOCK_OPERANDS = (
    *("x2", "input_scale", "input_shift", "addend", "mean", "variance", "saved", "saved_mean"),
    *("saved_scale", "saved_shift", "preactivation", "sum", "product_sum"),
)


def table_of(task: Task, layouts: Sequence[Layout]) -> Table:
    """From those of its operands and its results."""
    names = enumerate(zip((*task.operands, *task.results), layouts, strict=True))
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


class _Planner:
    """A call's addresses are those of the recipe's values, and then those that it adds."""

    def __init__(
        self, recipe: Recipe, inputs: list[Tensor], symbols: Sequence[int], engine: Engine
    ) -> None:
        self._engine, self._like = engine, inputs[0]
        self._where = engine._native, str(inputs[0].device)
        self._layouts = recipe.layouts([(Operand.of(0, one), one.dtype) for one in inputs], symbols)
        self._lifetimes: dict[int, list[int]] = {}
        self._steps: list[_native.ConvolutionStep | _native.StreamingStep] = []
        self._casts: list[tuple[Task, Table, list[Place]]] = []
        value = len(inputs)
        for step in recipe.steps:
            results = range(value, value := value + len(step.task.results))
            self._add(
                step.task, [*step.inputs, *((one, None) for one in results)], step.sizes(symbols)
            )
        self._end_casts()
        for output in recipe.outputs:
            self._lifetimes[output][1] = len(self._steps)
        values = [
            (one.described(dtype), self._lifetimes[at][0], self._lifetimes[at][1])
            for at, (one, dtype) in enumerate(self._layouts[len(inputs) :], len(inputs))
        ]
        chain = _native.Chain(EXCHANGE, self._where[1], self._steps, 0, 0, 1, [])
        self.call = _native.ChainCall(
            EXCHANGE, _pytorch.adopt_tensors, chain, self._where[1], inputs, values
        )

    def _use(self, value: int) -> None:
        """In the step that comes next."""
        self._lifetimes.setdefault(value, [len(self._steps)] * 2)[1] = len(self._steps)

    def _located(self, value: int, row: int | None) -> tuple[Layout, Place]:
        self._use(value)
        one, dtype = self._layouts[value]
        if row is None:
            return (one, dtype), Place(value)
        offset = row * one.strides[0] * dtype.itemsize
        return (
            Operand(0, one.shape[1:], one.strides[1:], math.gcd(one.alignment, offset)),
            dtype,
        ), Place(value, offset)

    def _add(
        self, task: Task, values: Sequence[tuple[int, int | None]], shape: Sequence[int]
    ) -> None:
        if task.kind != "cast" or any(places[1].base == values[0][0] for *_, places in self._casts):
            self._end_casts()
        layouts, places = zip(*(self._located(*one) for one in values), strict=True)
        table = table_of(task, layouts)
        if task.kind == "cast":
            self._casts.append((task, table, list(places)))
        elif task.kind in PASSES:
            self._steps.append(self._convolution(task, table, places))
        else:
            plan, names = self._streaming(task, table, shape)
            used = [places[table[name][0].place] for name in names if name in table]
            self._steps.append(_native.StreamingStep(plan, used))

    def _end_casts(self) -> None:
        """They run as folds of filters, a dozen in a launch, whose biases nothing reads."""
        if not self._casts:
            return
        foldings, addresses, spare, words = [], [], len(self._layouts), 0
        for task, table, places in self._casts:
            (x, given), (y, wanted) = table.values()
            if len(x.shape) < 3 or x.shape != y.shape:
                shape = (1, *y.shape, 1) if len(y.shape) == 1 else (*y.shape[:2], 1)
                x, y = (
                    Operand.packed(0, shape)._replace(alignment=one.alignment) for one in (x, y)
                )
            terms = [("mul", None, task.number)] * (task.number != 1)
            foldings.append(
                (x.described(given), y.described(wanted), terms, False, 1, (1,), False, False)
            )
            addresses += [*places, Place(spare, 4 * words)]
            words += y.shape[0]
        self._layouts.append((Operand.packed(0, [words]), torch.float32))
        self._use(spare)
        self._steps.append(
            _native.StreamingStep(_native.plan_foldings(*self._where, foldings), addresses)
        )
        self._casts = []

    def _convolution(
        self, task: Task, table: Table, places: Sequence[Place]
    ) -> _native.ConvolutionStep:
        like = self._like.new_empty(0, dtype=table["w"][1])
        problem, numbers, residual = problem_of(task, table, like)
        if rehearsals:
            noted = _describe.Task(str(like.device), problem, False, races_pytorch=False)
            rehearsals[-1].names.setdefault(noted, task.name)
        shape = list(table["x"][0].shape)
        shape[1] += table["x2"][0].shape[1] if "x2" in table else 0
        kind = torch.Size(table["w"][0].shape), task.geometry, like.dtype, like.device
        layer = self._engine._layers.find_block(shape, kind, task.name, task.fused, False)
        apart = (
            None if residual is None else (places[residual.place], residual.described(like.dtype))
        )
        used = list(map(places.__getitem__, numbers))
        return _native.ConvolutionStep(
            self._engine._native, False, problem, used, apart, layer.tally(task.kind)
        )

    def _streaming(
        self, task: Task, table: Table, shape: Sequence[int]
    ) -> tuple[_native.StreamingPlan, Sequence[str]]:
        """With the names of its addresses."""
        descs: dict[str, Any] = {name: one.described(dtype) for name, (one, dtype) in table.items()}
        where, names, given = self._where, list(table), descs.get
        if task.kind == "statistics":
            plan = _native.plan_statistics(*where, descs["x"], task.groups)
        elif task.kind == "table":
            plan = _native.plan_norm_table(
                *where, shape, task.groups, task.number, given("weight"), given("bias")
            )
        elif task.kind == "terms":
            plan = _native.plan_gradient_terms(*where, shape, task.groups, task.adds_samples)
        elif task.kind == "layer norm":
            norm = descs["x"], descs["y"], "layer", task.number, 1.0, given("scale"), given("shift")
            arguments = *where, *norm, *task.activation
            plan = _native.plan_channel_norm(*arguments)
        elif task.kind == "layer norm gradient":
            names = ["x", "dy", "scale", "product_sum", "sum", "y"]
            images = descs["x"], descs["dy"], descs["y"]
            plan = _native.plan_layer_norm_gradient(*where, *images, task.number, given("scale"))
        else:
            names = _native.NORM_PASS_SLOTS
            plan = _native.plan_norm_pass(
                *where, list(map(given, names)), task.kind, *task.activation
            )
        return plan, names


def plan_call(
    recipe: Recipe, inputs: list[Tensor], symbols: Sequence[int], engine: Engine
) -> _native.ChainCall:
    return _Planner(recipe, inputs, symbols, engine).call
