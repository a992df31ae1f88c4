"""Casts parameters and updates buffers many at a time. Each would else be a launch."""

import operator
from typing import Any

from torch.fx import Node

from faltung.torch._compiler.nodes import are_equal, arguments_of, aten, is_taken, shape_of, type_of
from faltung.torch._compiler.steps import LEAST_CHANNELS_LAST
from faltung.torch._compiler.training.copies import CAST
from faltung.torch._compiler.training.editor import Editor, operands_of, task_of
from faltung.torch._compiler.training.operator import TASK
from faltung.torch._compiler.training.tasks import PASSES


def _is_read_as_parameter(node: Node) -> bool:
    def reads_so(user: Node) -> bool:
        return user.target is TASK and all(
            name in ("w", "bias") for name, one in operands_of(user).items() if one is node
        )

    return node.args[0].op == "placeholder" and all(map(reads_so, node.users))


def _is_gradient_of_parameter(node: Node) -> bool:
    if node.target is not operator.getitem or node.args[0].target is not TASK:
        return False
    return len(shape_of(node)) == 1 or task_of(node.args[0]).kind == PASSES[2]


def cast_in_tasks(editor: Editor) -> None:
    for node in editor.graph.find_nodes(op="call_function", target=CAST):
        source = node.args[0]
        if not is_taken(node) or not is_taken(source):
            continue
        is_parameter = _is_read_as_parameter(node)
        if is_parameter or _is_gradient_of_parameter(source):
            is_wide = (
                is_parameter
                and len(shape_of(node)) > 2
                and shape_of(node)[1] >= LEAST_CHANNELS_LAST
            )
            order = () if is_wide else tuple(node.meta["val"].dim_order())
            with editor.at(node):
                node.replace_all_uses_with(
                    editor.cast_task(source, type_of(node)[1], editor.sizes_of(source), order=order)
                )
    editor.remove_unused()


def _update_of(node: Node) -> tuple[tuple[Any, ...], Node | None] | None:
    """For buffer * a + b * values, or buffer + b, the numbers and the values."""
    buffer, new = node.args[:2]
    if (
        getattr(new, "target", None) is not aten.add.Tensor
        or len(new.users) > 1
        or type_of(new) != type_of(buffer)
    ):
        return None
    first, second, alpha = arguments_of(new)
    if first is buffer and isinstance(second, int) and alpha == 1:
        return (second,), None
    is_scaled = getattr(first, "target", None) is aten.mul.Tensor and first.args[0] is buffer
    is_alike = (
        is_taken(second)
        and type_of(second) == type_of(buffer)
        and are_equal(shape_of(second), shape_of(buffer))
    )
    if (
        is_scaled
        and is_alike
        and all(isinstance(one, int | float) for one in (first.args[1], alpha))
    ):
        return (first.args[1], alpha), second
    return None


def update_buffers_together(editor: Editor) -> None:
    """The running statistics of norms, and their counts of batches."""
    copies = editor.graph.find_nodes(op="call_function", target=aten.copy_.default)
    kinds: dict[tuple[Any, ...], dict[Node, Node | None]] = {}
    for node in copies:
        update = (
            _update_of(node)
            if len(shape_of(node.args[0])) < 2 and node.args[0].op == "placeholder"
            else None
        )
        # What the backward pass changes stays as it is.
        if update and node.meta.get("partitioner_tag") != "must_be_in_backward":
            kinds.setdefault((update[0], type_of(node.args[0])), {})[node] = update[1]
    for (numbers, _), members in kinds.items():
        if len(members) < 2 or max(node.args[1] for node in members) > min(members):
            continue
        buffers = [node.args[0] for node in members]
        with editor.at(min(members)):
            if len(numbers) == 1:
                results = editor.call(aten._foreach_add.Scalar, buffers, numbers[0])
            else:
                scaled = editor.items(editor.call(aten._foreach_mul.Scalar, buffers, numbers[0]))
                results = editor.call(
                    aten._foreach_add.List, scaled, list(members.values()), alpha=numbers[1]
                )
            for node, new in zip(members, editor.items(results), strict=True):
                node.update_arg(1, new)
    editor.remove_unused()
