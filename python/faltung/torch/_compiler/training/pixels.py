"""Layer norms and the activations of linear layers, on images whose last axis is the channels."""

from typing import Any

from torch.fx import Node

from faltung.torch._compiler.nodes import (
    arguments_of,
    aten,
    is_taken,
    is_weight_for,
    moves_axis,
    order_with_axis_moved,
    shape_of,
    type_of,
)
from faltung.torch._compiler.training.activations import (
    activation_of,
    gradient_of,
    needs_exponential,
)
from faltung.torch._compiler.training.copies import (
    earliest,
    earliest_like,
    exact_lineage,
    is_like,
    origin,
    readers,
    readings,
)
from faltung.torch._compiler.training.editor import Editor, results_of
from faltung.torch._compiler.training.images import SUMS
from faltung.torch._compiler.training.norms import is_streamed
from faltung.torch._compiler.training.tasks import Task

OPERATORS = (aten.native_layer_norm.default, aten.native_layer_norm_backward.default)
# Of the engine's gradient.
_MOST_NORMALIZED = 1024


def _as_image(editor: Editor, node: Node) -> Node:
    return editor.call(aten.permute.default, node, order_with_axis_moved(node, -1, 1))


def _as_pixels(editor: Editor, node: Node) -> Node:
    return editor.call(aten.permute.default, node, order_with_axis_moved(node, 1, -1))


def _pixels_under(node: Node) -> Node | None:
    """The permuted result of a convolution that a layer norm reads."""
    x, normalized, weight, bias, eps = arguments_of(node)
    pixels = exact_lineage(x)[-1] if is_taken(x) else x
    if len(normalized) != 1 or not moves_axis(pixels, 1, -1) or earliest_like(x, pixels) is None:
        return None
    image = pixels.args[0]
    if origin(image).target is not aten.convolution.default or not is_streamed(image):
        return None
    has_weights = all(one is None or is_weight_for(one, x) for one in (weight, bias))
    is_plain = isinstance(eps, float) and eps >= 0 and shape_of(image)[1] <= _MOST_NORMALIZED
    return (
        pixels
        if has_weights
        and is_plain
        and len(shape_of(x)) == len(shape_of(pixels))
        and shape_of(x)[-1] == shape_of(image)[1]
        else None
    )


def _is_read_in_type(node: Node, like: Node) -> bool:
    """Whether each reader has it in that type, if need be through a permutation."""
    return all(
        type_of(copy) == type_of(like)
        or (reader.target is aten.permute.default and _is_read_in_type(reader, like))
        for reader, copy in readings(node)
    )


def _take_layer_norm(editor: Editor, node: Node) -> None:
    """With its gradient, which takes the statistics anew."""
    pixels, results = _pixels_under(node), results_of(node)
    if pixels is None or 0 not in results or not _is_read_in_type(results[0], pixels):
        return
    gradients = {one for place in (1, 2) if place in results for one in readers(results[place])}
    dys = {
        one: earliest_like(one.args[0], pixels)
        for one in sorted(gradients)
        if one.target in OPERATORS[1:]
    }
    if len(dys) < len(gradients) or None in dys.values():
        return
    _, _, weight, bias, eps = arguments_of(node)
    x = earliest(pixels.args[0])
    y = editor.task(Task("layer norm", number=eps), {"x": x, "scale": weight, "shift": bias})["y"]
    editor.replace(results[0], _as_pixels(editor, y))
    for gradient, dy in dys.items():
        with editor.at(gradient):
            task = Task("layer norm gradient", results=("y", "product_sum", "sum"), number=eps)
            given = {"x": x, "dy": dy and _as_image(editor, dy), "scale": weight}
            dx, *parameters = editor.task(task, given).values()
            new = [_as_pixels(editor, dx), *parameters]
            for place, old in results_of(gradient).items():
                editor.replace(old, new[place])


def _is_linear_layer(node: Any) -> bool:
    """Whether it is the result of one with a bias, on pixels."""
    if not is_taken(node) or not 4 <= len(shape_of(node)) <= 5:
        return False
    product = origin(node)
    channels = shape_of(node)[-1]
    is_product = product.target is aten.addmm.default and type_of(product) == type_of(node)
    return is_product and isinstance(channels, int) and shape_of(product)[1] == channels


def _take_activation(editor: Editor, node: Node) -> None:
    function = activation_of(node)
    if function and needs_exponential(function) and _is_linear_layer(node.args[0]):
        x = _as_image(editor, earliest(node.args[0]))
        if is_streamed(x):
            y = editor.task(Task("activation", activation=function), {"x": x})["y"]
            node.replace_all_uses_with(_as_pixels(editor, y))


def _take_gradient(editor: Editor, node: Node) -> None:
    """Of an activation. Its sums are the gradient of the bias."""
    function, reads_result = gradient_of(node) or (None, True)
    if function is None or reads_result or not _is_linear_layer(node.args[1]):
        return
    x, dy = (_as_image(editor, earliest(one)) for one in node.args[1::-1])
    sums = [
        reader
        for reader, copy in readings(node)
        if reader.target is aten.sum.dim_IntList
        and reader.args[1] == [0]
        and is_like(copy, origin(node.args[1]))
    ]
    if not sums or not is_streamed(x) or not is_like(dy, x):
        return
    results = editor.task(
        Task("gradient", results=("y", *SUMS), activation=function), {"x": x, "dy": dy}
    )
    for old in sums:
        editor.replace(old, editor.call(aten.view.default, results["sum"], list(shape_of(old))))
    node.replace_all_uses_with(_as_pixels(editor, results["y"]))


def visit(editor: Editor, node: Node) -> None:
    if node.target is aten.native_layer_norm.default:
        _take_layer_norm(editor, node)
    else:
        _take_activation(editor, node)
        _take_gradient(editor, node)
