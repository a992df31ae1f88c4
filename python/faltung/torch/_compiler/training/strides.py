"""Tasks read and write images with channels last. These passes keep that from showing."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from faltung.torch._compiler.layouts import (
    VIEWS_BY_SHAPE,
    base_of,
    gets_channels_last,
    sees_strides,
)
from faltung.torch._compiler.nodes import are_equal, aten, shape_of
from faltung.torch._compiler.steps import LEAST_CHANNELS_LAST
from faltung.torch._compiler.training.editor import Editor, operands_of, task_of
from faltung.torch._compiler.training.norms import has_one_pixel
from faltung.torch._compiler.training.operator import TASK
from faltung.torch._compiler.training.tasks import PASSES
from faltung.torch._geometry import Operand

_EXPOSED = "faltung_exposed"
_CONTIGUOUS = {"memory_format": torch.contiguous_format}


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor) and node.meta["val"].layout == torch.strided


def _keeps_inputs(node: Node) -> bool:
    """Whether its inputs must keep their strides. It is then not evaluated again."""
    if node.op == "call_function" and not any(map(_is_tensor, node.all_input_nodes)):
        return False
    return sees_strides(node) or bool(node.meta.get("unbacked_bindings"))


def _is_mutation(node: Node) -> bool:
    return bool(getattr(getattr(node.target, "_schema", None), "is_mutable", False))


def mark_exposed(editor: Editor) -> None:
    """Puts a copy between each tensor whose strides the caller or an operator sees, and those
    readers. The rewrites look through it."""
    keepers = {node for node in editor.graph.nodes if _keeps_inputs(node)}
    bases = {base_of(one) for node in keepers for one in node.all_input_nodes if _is_tensor(one)}
    for base in sorted(bases):
        if (
            base.op != "call_function"
            or not _is_tensor(base)
            or _is_mutation(base)
            or len(shape_of(base)) < 2
        ):
            continue
        users = [user for user in base.users if user in keepers or _is_view(user)]
        with editor.at(base, is_after=True):
            copy = editor.call(aten.clone.default, base)
        copy.meta[_EXPOSED] = base.meta["val"]
        for user in users:
            user.replace_input_with(base, copy)


def _is_view(node: Node) -> bool:
    return bool(getattr(node.target, "is_view", False)) or node.target in VIEWS_BY_SHAPE


def _lies_like(value: Tensor, strides: Sequence[Any]) -> bool:
    axes = [axis for axis, size in enumerate(value.shape) if not are_equal([size], [1])]
    return are_equal([value.stride(axis) for axis in axes], [strides[axis] for axis in axes])


def _in_order(editor: Editor, node: Node, order: Sequence[int]) -> Node:
    packed = editor.call(
        aten.clone.default, editor.call(aten.permute.default, node, list(order)), **_CONTIGUOUS
    )
    return editor.call(
        aten.permute.default, packed, sorted(range(len(order)), key=order.__getitem__)
    )


def _needs_copy(kind: str, name: str, node: Node) -> bool:
    value = node.meta["val"]
    if name == "table" or _lies_like(
        value, Operand.packed(0, value.shape, value.dim() > 2).strides
    ):
        return False
    if value.dim() < 3:
        return True
    if kind == "cast":
        return has_one_pixel(node) and not _lies_like(value, Operand.packed(0, value.shape).strides)
    if name == "w":
        return gets_channels_last(node)
    if kind in PASSES and name in ("x", "x2", "y"):
        return bool(value.shape[1] >= LEAST_CHANNELS_LAST) and not are_equal([value.stride(1)], [1])
    # The gradient of a part of a join has gaps between its pixels.
    pitch = value.stride(-1)
    spaced = Operand.packed(0, [value.shape[0], pitch, *value.shape[2:]], True).strides
    may_have_gaps = name in ("dy", "dy2") if kind not in PASSES else name == "addend"
    has_gaps = isinstance(pitch, int) and pitch > value.shape[1] and _lies_like(value, spaced)
    return not (may_have_gaps and has_gaps and "layer" not in kind)


def _order_operands(editor: Editor, node: Node, ordered: dict[Node, Node]) -> None:
    operands = []
    for name, one in operands_of(node).items():
        if not _needs_copy(task_of(node).kind, name, one):
            operands.append(one)
            continue
        rank = len(shape_of(one))
        if one not in ordered:
            ordered[one] = _in_order(
                editor, one, [0, *range(2, rank), 1] if rank > 2 else range(rank)
            )
        operands.append(ordered[one])
    node.update_arg(0, operands)


def _evaluate(editor: Editor, node: Node) -> Any:
    try:
        return editor.evaluate(node)
    except (RuntimeError, ValueError):
        if node.target not in VIEWS_BY_SHAPE:
            raise
    node.update_arg(0, editor.call(aten.clone.default, node.args[0], **_CONTIGUOUS))
    return editor.evaluate(node)


def update_strides(editor: Editor) -> None:
    """Gives each node the value that it has now, and copies a tensor where its order is needed."""
    changed = editor.added
    ordered: dict[Node, Node] = {}
    for node in list(editor.graph.nodes):
        with editor.at(node):
            if node.target is TASK:
                _order_operands(editor, node, ordered)
            elif (former := node.meta.pop(_EXPOSED, None)) is not None:
                source = node.args[0]
                is_kept = source not in changed or _lies_like(source.meta["val"], former.stride())
                node.replace_all_uses_with(
                    source if is_kept else _in_order(editor, source, former.dim_order())
                )
                editor.graph.erase_node(node)
            elif changed.intersection(node.all_input_nodes) and _follows_inputs(node):
                node.meta["val"] = _evaluate(editor, node)
                node.meta.pop("tensor_meta", None)
                changed.add(node)
    editor.remove_unused()


def _follows_inputs(node: Node) -> bool:
    if node.target is operator.getitem:
        return True
    has_tensors = isinstance(node.meta.get("val"), Tensor | tuple | list)
    return has_tensors and not _keeps_inputs(node) and not _is_mutation(node)
