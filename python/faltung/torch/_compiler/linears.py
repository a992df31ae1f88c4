"""Turns a linear layer on the pixels of an image into a 1x1 convolution, which can be a block."""

from typing import Any

from torch.fx import Graph, Node

from faltung.torch._compiler.convolutions import has_few_rows
from faltung.torch._compiler.devices import TRAITS
from faltung.torch._compiler.nodes import (
    VIEWS,
    are_equal,
    arguments_of,
    aten,
    example_bytes,
    function_of,
    is_empty,
    is_plain_copy,
    is_taken,
    moves_axis,
    only_user,
    order_with_axis_moved,
    shape_of,
    type_of,
)
from faltung.torch._compiler.norms import MEANS
from faltung.torch._compiler.steps import LEAST_CHANNELS_LAST


def _call(graph: Graph, like: Node, value: Any, target: Any, *arguments: Any, **named: Any) -> Node:
    node = graph.call_function(target, arguments, named)
    node.meta = {"val": value, "nn_module_stack": like.meta.get("nn_module_stack", {})}
    return node


def _with_axis_moved(graph: Graph, node: Node, source: int, place: int) -> Node:
    if moves_axis(node, place, source):
        return node.args[0]
    order = order_with_axis_moved(node, source, place)
    return _call(graph, node, node.meta["val"].permute(order), aten.permute.default, node, order)


def _pixels_of(product: Node) -> tuple[Node, Node] | None:
    """The images with channels last that it reads and writes, as views of its rows."""
    bias, rows, w, *factors = arguments_of(product)
    result = only_user(product)
    if result is None or not {rows.target, result.target} <= set(VIEWS):
        return None
    x = rows.args[0]
    if w.target is not aten.t.default or factors != [1, 1] or len(shape_of(x)) not in (4, 5):
        return None
    if not all(map(is_taken, (x, w, bias))) or is_empty(x):
        return None
    inputs, outputs = shape_of(w)
    if not all(isinstance(one, int) and one >= LEAST_CHANNELS_LAST for one in (inputs, outputs)):
        return None
    shapes = [*shape_of(x), *shape_of(result), *shape_of(bias)]
    pixels = shape_of(x)[:-1]
    return (x, result) if are_equal(shapes, [*pixels, inputs, *pixels, outputs, outputs]) else None


def _pointwise_users(node: Node) -> list[Node]:
    """The activations and copies that follow it."""
    user = only_user(node)
    if user and (function_of(user) or is_plain_copy(user)):
        return [user, *_pointwise_users(user)]
    return []


def _convolution(graph: Graph, product: Node, x: Node, value: Any) -> Node:
    bias, _, transposed = product.args[:3]
    w, ones = transposed.args[0], [1] * (len(shape_of(x)) - 2)
    shape, zeros = [*shape_of(w), *ones], [0] * len(ones)
    w = _call(graph, w, w.meta["val"].view(shape), aten.view.default, w, shape)
    arguments = x, w, bias, ones, zeros, ones, False, zeros, 1
    return _call(graph, product, value, aten.convolution.default, *arguments)


def _replace(graph: Graph, product: Node, x: Node, results: list[Node]) -> None:
    values = [one.meta["val"].movedim(-1, 1) for one in results]
    with graph.inserting_before(results[-1]):
        image = _convolution(graph, product, _with_axis_moved(graph, x, -1, 1), values[0])
        for one, value in zip(results[1:], values[1:], strict=True):
            image = _call(graph, one, value, one.target, image, *one.args[1:], **one.kwargs)
        pixels = _with_axis_moved(graph, image, 1, -1)
    results[-1].replace_all_uses_with(pixels)
    for user in list(pixels.users):
        if moves_axis(user, -1, 1):
            user.replace_all_uses_with(image)


def _pooled_image_of(product: Node) -> Node | None:
    """The means of an image that a classifier reads, if they are few."""
    bias, rows, w, *factors = arguments_of(product)
    if (
        w.target is not aten.t.default
        or factors != [1, 1]
        or not all(map(is_taken, (rows, w, bias)))
    ):
        return None
    x = rows
    while is_plain_copy(x) or x.target in VIEWS:
        x = x.args[0]
    if x.target not in MEANS or is_empty(product) or not has_few_rows(x, shape_of(rows)[:1]):
        return None
    shapes = [*shape_of(x), *shape_of(bias)]
    expected = [*shape_of(rows), *[1] * len(shape_of(x)[2:]), shape_of(w)[1]]
    return x if 3 <= len(shape_of(x)) <= 5 and are_equal(shapes, expected) else None


def _replace_classifier(graph: Graph, product: Node, x: Node) -> None:
    value = product.meta["val"]
    with graph.inserting_before(product):
        image = _convolution(graph, product, x, value.view(*value.shape, *shape_of(x)[2:]))
        rows = _call(graph, product, value, aten.view.default, image, list(value.shape))
    product.replace_all_uses_with(rows)


def linears_to_convolutions(graph: Graph) -> None:
    """Those that have something to fuse: an activation, more work on an image, or its means."""
    for product in graph.find_nodes(op="call_function", target=aten.addmm.default):
        if means := _pooled_image_of(product):
            _replace_classifier(graph, product, means)
            continue
        if (found := _pixels_of(product)) is None:
            continue
        if example_bytes(product) < TRAITS[type_of(product)[0].type].least_linear_bytes:
            continue
        results = [found[1], *_pointwise_users(found[1])]
        user = only_user(results[-1])
        if any(map(function_of, results)) or (user and moves_axis(user, -1, 1)):
            _replace(graph, product, found[0], results)
    graph.eliminate_dead_code()
