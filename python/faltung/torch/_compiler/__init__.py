"""`torch.compile(model, backend="faltung")`: blocks run on Faltung, and Inductor does the rest."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from faltung.torch import _pytorch
from faltung.torch._compiler import devices
from faltung.torch._compiler.blocks import find_blocks, remove_expansions, remove_view_pairs
from faltung.torch._compiler.chains import is_argument, replace_blocks
from faltung.torch._compiler.frames import remove_whole_copies
from faltung.torch._compiler.frozen import FrozenFilters
from faltung.torch._compiler.layouts import (
    find_exposed,
    find_joins,
    join_with_channels_last,
    restore_strides,
)
from faltung.torch._compiler.linears import linears_to_convolutions
from faltung.torch._compiler.operator import with_arguments
from faltung.torch._compiler.precompile import compiling_chains
from faltung.torch._compiler.training import compile_for_training
from faltung.torch._dispatch import on_faltung
from faltung.torch._engine import engine


@devices.for_inference()
def _fuse(module: GraphModule, is_frozen: bool) -> FrozenFilters:
    graph = module.graph
    graph.eliminate_dead_code()
    linears_to_convolutions(graph)
    remove_expansions(graph)
    remove_view_pairs(graph)
    remove_whole_copies(graph)
    blocks, refusals = find_blocks(graph)
    for reason, names in refusals.items():
        engine()._layers.note_unfused(reason, names)
    frozen = FrozenFilters(graph, blocks, set(_pytorch.static_inputs() if is_frozen else ()))
    if not blocks:
        return frozen
    members = {node for block in blocks for node in block.nodes}
    images = (one for block in blocks for one in block.inputs[: 1 + bool(block.step.join)])
    joins = find_joins(images, members)
    exposed = find_exposed(graph, joins | {block.nodes[-1] for block in blocks})
    for block in blocks:
        # The last block can as well write the caller's order itself.
        result = block.nodes[-1]
        if (
            block.step.kind == "convolution"
            and result in exposed
            and block.step.norm.kind == "none"
            and members.isdisjoint(result.users)
        ):
            is_plain = result.meta["val"].dim_order()[-1] != 1
            block.step = block.step._replace(has_channels_last=not is_plain)
    restore_strides(graph, exposed, members)
    for node in filter(joins.__contains__, list(graph.nodes)):
        join_with_channels_last(graph, node)
    replace_blocks(graph, blocks, is_frozen)
    return frozen


def _compile_fused(
    settings: dict[str, Any], module: GraphModule, examples: list[Any]
) -> Callable[..., Any]:
    frozen = _fuse(module, bool(settings["freezing"]))
    all_examples = [*examples, *frozen.examples]
    used = []
    for at, node in enumerate(module.graph.find_nodes(op="placeholder")):
        # A tensor may be the only source of a symbolic size.
        if node.users or not is_argument(node):
            used.append(at)
        else:
            module.graph.erase_node(node)
    module.recompile()
    rest = [all_examples[at] for at in used]
    static = {*_pytorch.static_inputs(), *range(len(examples), len(all_examples))}
    places = [place for place, at in enumerate(used) if at in static]
    with compiling_chains(module.graph):
        compiled = _pytorch.inductor(module, rest, {**settings, "freezing": False}, places)

    def run(*given: Any) -> Any:
        inputs = (*given, *frozen.results_for(given))
        return with_arguments(given, compiled, *map(inputs.__getitem__, used))

    return run


def _records_gradients(module: GraphModule) -> bool:
    """From Dynamo's graph."""
    values = (node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes)
    return any(isinstance(one, torch.Tensor) and one.requires_grad for one in values)


def backend(
    module: GraphModule,
    inputs: list[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's."""
    settings = _pytorch.inductor_settings(mode, options)
    graphs = (one.graph for one in module.modules() if isinstance(one, GraphModule))
    calls = (node for graph in graphs for node in graph.nodes if node.op[:4] == "call")
    if not any("conv" in str(node.target) for node in calls):
        compiled = _pytorch.inductor(module, inputs, settings)
    elif _records_gradients(module):
        compiled = compile_for_training(module, inputs, settings)
    else:
        for_inference = functools.partial(_compile_fused, settings)
        for_training = functools.partial(
            _pytorch.inductor, settings={**settings, "freezing": False}
        )
        compiled = _pytorch.without_mutations(module, inputs, for_inference, for_training)
    return functools.partial(on_faltung, compiled)


_pytorch.trace_comparisons_with_text(backend)
