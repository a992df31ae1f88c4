"""Blocks for training. They are found in the one graph of both passes, ahead of Inductor's own
rewrites and of its choice of what the forward pass saves."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.fx import Graph, GraphModule

from faltung.torch import _pytorch
from faltung.torch._compiler.devices import TRAITS
from faltung.torch._compiler.training import activations, norms, pixels, pooling
from faltung.torch._compiler.training.convolutions import replace_convolutions
from faltung.torch._compiler.training.editor import Editor
from faltung.torch._compiler.training.gradients import Gradients
from faltung.torch._compiler.training.images import Images
from faltung.torch._compiler.training.parameters import cast_in_tasks, update_buffers_together
from faltung.torch._compiler.training.precompile import start_compiling
from faltung.torch._compiler.training.recompute import recompute_wide_results
from faltung.torch._compiler.training.runs import join_tasks
from faltung.torch._compiler.training.strides import mark_exposed, update_strides
from faltung.torch._describe import device_switches
from faltung.torch._engine import engine

_WHOLE = frozenset(
    [*activations.OPERATORS, *norms.OPERATORS, *pixels.OPERATORS, *pooling.OPERATORS]
)


def _fuse(editor: Editor) -> None:
    images = Images(editor)
    windows = pooling.Pooling(editor, images)
    gradients = Gradients(editor, images, windows)
    for node in list(editor.graph.nodes):
        if node.users:
            with editor.at(node):
                images.visit(node)
                gradients.visit(node)
                pixels.visit(editor, node)
                windows.visit(node)
    windows.spell_out_gradients()
    editor.remove_unused()
    if editor.tasks():
        replace_convolutions(editor, images)
    images.write_out()
    recompute_wide_results(editor)
    cast_in_tasks(editor)
    update_buffers_together(editor)


def rewrite(graph: Graph) -> None:
    editor = Editor(graph)
    editor.remove_unused()
    mark_exposed(editor)
    # The bodies of control flow have a graph for each pass.
    if any("tangents" in node.name for node in graph.find_nodes(op="placeholder")):
        _fuse(editor)
    for node in list(graph.nodes):
        if node.target in _WHOLE:
            editor.decompose(node)
    editor.remove_unused()
    update_strides(editor)
    join_tasks(editor, start_compiling(editor))


@functools.cache
def _digest_of_sources() -> str:
    files = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def compile_for_training(
    module: GraphModule, inputs: list[Any], settings: dict[str, Any]
) -> Callable[..., Any]:
    runs_passes = _pytorch.inductor_setting(settings, "use_joint_graph_passes", True)
    if not runs_passes or _pytorch.inductor_setting(settings, "joint_custom_pre_pass"):
        engine()._layers.note_unfused("Inductor's joint_custom_pre_pass is taken or off", [])
        compiled: Callable[..., Any] = _pytorch.inductor(module, inputs, settings)
    else:
        # With all that the rewrite depends on, for Inductor's cache.
        version = f"{_digest_of_sources()} {TRAITS} {device_switches(engine())}"
        compiled = _pytorch.inductor_with_joint_pass(
            module, inputs, settings, rewrite, version, _WHOLE
        )
    return compiled
