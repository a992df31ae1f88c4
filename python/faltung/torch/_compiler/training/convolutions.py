"""Turns the three passes of each convolution into tasks that do their neighbours' work too."""

import operator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import Node

from faltung.torch._compiler.convolutions import refusal_of
from faltung.torch._compiler.devices import TRAITS
from faltung.torch._compiler.nodes import (
    arguments_of,
    aten,
    is_empty,
    module_name,
    shape_of,
    type_of,
)
from faltung.torch._compiler.steps import LEAST_CHANNELS_LAST, Function
from faltung.torch._compiler.training.activations import needs_exponential
from faltung.torch._compiler.training.copies import earliest, is_like, origin, readers, readings
from faltung.torch._compiler.training.editor import Editor, operands_of, results_of, task_of
from faltung.torch._compiler.training.gradients import (
    may_take_gradient,
    refusal_of_gradient,
)
from faltung.torch._compiler.training.images import SUMS, Image, Images
from faltung.torch._compiler.training.norms import has_one_pixel
from faltung.torch._compiler.training.operator import TASK
from faltung.torch._compiler.training.tasks import Task
from faltung.torch._engine import engine
from faltung.torch._geometry import Geometry

_SAVED = {"x": "saved", "mean": "saved_mean", "scale": "saved_scale", "shift": "saved_shift"}


@dataclass
class _Layer:
    node: Node
    gradients: list[Node]
    geometry: Geometry
    image: dict[str, Node] = field(default_factory=dict)
    """The operands that make its input."""
    prologue: Function = field(default_factory=Function)
    words: list[str] = field(default_factory=list)
    """For the summary."""

    def task(self, kind: str, result: Node, *results: str, **fields: Any) -> Task:
        has_own_order = kind == "backward_filter" or shape_of(result)[1] < LEAST_CHANNELS_LAST
        return Task(
            kind,
            results=results,
            order=tuple(result.meta["val"].dim_order()) if has_own_order else (),
            geometry=self.geometry,
            name=module_name(self.node),
            fused=", ".join(dict.fromkeys(self.words)),
            **fields,
        )


def _layer_of(node: Node) -> _Layer | None:
    x, w, _, *rest = arguments_of(node)
    if reason := refusal_of(node):
        engine()._layers.note_unfused(reason, [module_name(node)])
        return None
    own = (one for one in readers(origin(w)) if one.target is aten.convolution_backward.default)
    gradients = [
        one
        for one in sorted(own)
        if earliest(one.args[1]) is earliest(x)
        and earliest(one.args[2]) is earliest(w)
        and list(one.args[4:10]) == rest
        and not refusal_of_gradient(one)
    ]
    return _Layer(node, gradients, Geometry.of(len(shape_of(x)) - 2, rest))


def _is_read_only_by(layer: _Layer, node: Node) -> bool:
    """And only as the layer's input."""
    places = {layer.node: 0, **dict.fromkeys(layer.gradients, 1)}
    return not layer.geometry.transposed and all(
        reader in places
        and [one is copy for one in reader.args[:3]].count(True) == 1
        and reader.args[places[reader]] is copy
        for reader, copy in readings(origin(node))
    )


def _takes_prologue(layer: _Layer, image: Image, x: Node) -> bool:
    if image.addend or image.gate or not is_like(image.x, x) or not _is_read_only_by(layer, x):
        return False
    if has_one_pixel(x):
        return False
    # Each input would be computed several times, in a layer that has no time to spare.
    return not (needs_exponential(image.function) and layer.geometry.groups == shape_of(x)[1])


def _take_input(editor: Editor, layer: _Layer, images: Images) -> None:
    x = earliest(layer.node.args[0])
    layer.image = {"x": x}
    image = images.find(x)
    if image and _takes_prologue(layer, image, x):
        layer.image, layer.prologue = {"x": image.x}, image.function
        if norm := image.norm:
            shift = norm.row(editor, "input_shift")
            layer.image |= {"input_scale": norm.scale, "input_shift": shift}
        words = [image.norm.kind] if image.norm else []
        words += [image.function.name] * (image.function != Function())
        layer.words.append(f"{' and '.join(words)} before it")
    elif x.target is aten.cat.default and _is_read_only_by(layer, x):
        parts, axis = arguments_of(x)
        are_whole = all(type_of(one) == type_of(x) and not is_empty(one) for one in parts)
        if len(parts) == 2 and axis % len(shape_of(x)) == 1 and are_whole:
            layer.image = {"x": earliest(parts[0]), "x2": earliest(parts[1])}
            layer.words.append("join of channels")


def _statistics_of(node: Node) -> Node | None:
    tasks = (user for user in node.users if user.target is TASK)
    found = next((one for one in tasks if task_of(one).kind == "statistics"), None)
    return found if TRAITS[type_of(node)[0].type].fuses_sums else None


def _gradient_after(dx: Node | None) -> Node | None:
    """The task that the backward pass can take in."""
    if dx is None or not may_take_gradient(dx) or len(dx.users) != 1:
        return None
    (user,) = dx.users
    if (
        user.target is not TASK
        or task_of(user).kind != "gradient"
        or "y" not in task_of(user).results
    ):
        return None
    given = operands_of(user)
    is_plain = given.keys().isdisjoint(("gate", "offset")) and list(given.values()).count(dx) == 1
    return user if is_plain and dx in (given.get("dy"), given.get("dy2")) else None


def _replace_forward(editor: Editor, layer: _Layer, activation: Function) -> None:
    node = layer.node
    statistics = _statistics_of(node)
    names = ("y", *(task_of(statistics).results if statistics else ()))
    groups = task_of(statistics).groups if statistics else 0
    task = layer.task(
        "forward", node, *names, activation=activation, prologue=layer.prologue, groups=groups
    )
    operands = {**layer.image, "w": node.args[1], "bias": node.args[2]}
    results = editor.task(task, operands, _output_sizes(editor, layer))
    for place, old in results_of(statistics).items() if statistics else ():
        old.replace_all_uses_with(results[names[1 + place]])
    node.replace_all_uses_with(results["y"])


def _output_sizes(editor: Editor, layer: _Layer) -> list[Any]:
    sizes = list(shape_of(layer.node))
    if all(isinstance(size, int) for size in sizes):
        return sizes

    def of_output(x: Tensor, w: Tensor) -> tuple[Any, ...]:
        return layer.geometry.output_shape(x.shape, w.shape)

    return list(editor.inline(of_output, layer.image["x"], layer.node.args[1]))


def _input_sizes(editor: Editor, layer: _Layer, like: Node) -> list[Any]:
    """Those of a join too."""
    batch, channels, *space = editor.sizes_of(layer.image["x"])
    return [batch, shape_of(like)[1] if "x2" in layer.image else channels, *space]


def _replace_backward_data(editor: Editor, layer: _Layer, node: Node, dx: Node) -> None:
    operands = {"y": earliest(node.args[0]), "w": node.args[2]}
    after = _gradient_after(dx)
    if after is None:
        task = layer.task("backward_data", dx, "x")
        dx.replace_all_uses_with(editor.task(task, operands, _input_sizes(editor, layer, dx))["x"])
        return
    own = task_of(after)
    for name, one in operands_of(after).items():
        if one is not dx:
            operands["addend" if name.startswith("dy") else _SAVED.get(name, name)] = one
    names = ("x", *own.results[1:])
    task = layer.task("backward_data", dx, *names, activation=own.activation, groups=own.groups)
    with editor.at(after):
        results = editor.task(task, operands, editor.sizes_of(operands["saved"]))
    for place, old in results_of(after).items():
        old.replace_all_uses_with(results[names[place]])
    editor.erase(after)


def _channel_sums_of(editor: Editor, dy: Node) -> Node | None:
    """If the task that writes it gives them too."""
    if dy.target is not operator.getitem or dy.args[0].target is not TASK or dy.args[1] != 0:
        return None
    task = task_of(dy.args[0])
    has_sums = task.kind == "gradient" and task.results[1:] == SUMS and task.groups == 0
    return editor.call(operator.getitem, dy.args[0], 1) if has_sums else None


def _replace_backward_filter(editor: Editor, layer: _Layer, node: Node) -> None:
    wanted, dy, w = results_of(node), earliest(node.args[0]), node.args[2]
    sums = _channel_sums_of(editor, dy) if 2 in wanted else None
    sums_bias = 2 in wanted and sums is None and not layer.geometry.transposed
    results = {}
    if 1 in wanted:
        task = layer.task(
            "backward_filter", wanted[1], "w", *["bias"] * sums_bias, prologue=layer.prologue
        )
        results = editor.task(task, {"y": dy, **layer.image}, editor.sizes_of(w))
        wanted[1].replace_all_uses_with(results["w"])
    if 2 in wanted:
        axes = [0, *range(2, len(shape_of(dy)))]
        editor.replace(
            wanted[2], results.get("bias") or sums or editor.call(aten.sum.dim_IntList, dy, axes)
        )


def replace_convolutions(editor: Editor, images: Images) -> None:
    nodes = editor.graph.find_nodes(op="call_function", target=aten.convolution.default)
    layers = [layer for layer in map(_layer_of, nodes) if layer is not None]
    for layer in layers:
        with editor.at(layer.node):
            _take_input(editor, layer, images)
        layer.words += ["bias"] * (layer.node.args[2] is not None)
        layer.words += [images.epilogues[layer.node].name] if layer.node in images.epilogues else []
        layer.words += ["statistics"] * bool(_statistics_of(layer.node))
        if any(_gradient_after(results_of(one).get(0)) for one in layer.gradients):
            layer.words.append("gradient of its input")
    # A pass at a time, since each looks at the nodes that a later one replaces.
    for layer in layers:
        for node in layer.gradients:
            with editor.at(node):
                _replace_backward_filter(editor, layer, node)
    for layer in layers:
        for node in layer.gradients:
            if dx := results_of(node).get(0):
                with editor.at(node):
                    _replace_backward_data(editor, layer, node, dx)
    for layer in reversed(layers):
        with editor.at(layer.node):
            _replace_forward(editor, layer, images.epilogues.get(layer.node, Function()))
    editor.remove_unused()
