"""Finds blocks in a functional graph of ATen operators. It knows no module and no model."""

from torch.fx import Graph, Node

from faltung.torch._compiler.block import Block, Claims
from faltung.torch._compiler.convolutions import convolution_block, refusal_of
from faltung.torch._compiler.nodes import VIEWS, are_equal, aten, module_name, shape_of
from faltung.torch._compiler.norms import streaming_block
from faltung.torch._compiler.pixel_norms import end_with_norm
from faltung.torch._compiler.prologues import begin_with_gate
from faltung.torch._compiler.steps import LEAST_CHANNELS_LAST


def remove_view_pairs(graph: Graph) -> None:
    """An operator that works in place on a view, as after an instance norm, leaves such a pair."""
    for node in graph.nodes:
        if node.target in VIEWS and node.args[0].target in VIEWS:
            source = node.args[0].args[0]
            is_computed = source.op == "call_function" and source.target not in VIEWS
            if is_computed and are_equal(shape_of(source), shape_of(node)):
                node.replace_all_uses_with(source)
    graph.eliminate_dead_code()


def remove_expansions(graph: Graph) -> None:
    """Of divisors. At dynamic sizes they would count as a further user of what they divide."""
    for node in graph.find_nodes(op="call_function", target=aten.div.Tensor):
        x, divisor = node.args
        if getattr(divisor, "target", None) is aten.expand.default and isinstance(x, Node):
            source = divisor.args[0]
            # One without axes would promote the type in another way.
            if shape_of(source) and are_equal(
                getattr(x.meta.get("val"), "shape", ()), shape_of(node)
            ):
                node.update_arg(1, source)


def find_blocks(graph: Graph) -> tuple[list[Block], dict[str, list[str]]]:
    """Also gives, for each reason, the modules whose convolutions are in no block."""
    blocks: list[Block] = []
    refusals: dict[str, list[str]] = {}
    claims = Claims()
    for node in graph.nodes:
        if node in claims.nodes:
            continue
        if node.target is not aten.convolution.default:
            block = streaming_block(node, claims)
        elif reason := refusal_of(node):
            refusals.setdefault(reason, []).append(module_name(node))
            continue
        else:
            block = convolution_block(node, claims)
        before = claims.results.get(block.inputs[0]) if block else None
        if block and before and block.step.kind == "pixel norm" and end_with_norm(before, block):
            del claims.results[block.inputs[0]]
            claims.add(before)
        elif block is not None:
            if before and begin_with_gate(block, before):
                del claims.results[before.nodes[-1]]
                blocks.remove(before)
            is_wide = shape_of(block.nodes[-1])[1] >= LEAST_CHANNELS_LAST
            block.step = block.step._replace(has_channels_last=bool(is_wide))
            blocks.append(block)
            claims.add(block)
    return blocks, refusals
