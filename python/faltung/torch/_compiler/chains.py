"""Replaces each run of blocks in a graph by one call of faltung::chain."""

import operator
from collections.abc import Sequence

from torch import Tensor
from torch.fx import Graph, Node

from faltung.torch._compiler.block import Block
from faltung.torch._compiler.devices import TRAITS
from faltung.torch._compiler.layouts import with_channels_last
from faltung.torch._compiler.nodes import example_bytes, type_of
from faltung.torch._compiler.operator import chain
from faltung.torch._compiler.steps import Recipe, Step, Term

# A chain holds its inputs to its end. This much is worth the host's time for a further call.
_MOST_IDLE_BYTES = 32 << 20
_OF_ANY_STRIDES = ("convolution", "frames")


def _idle_bytes(blocks: Sequence[Block]) -> int:
    """Of the inputs that the graph has computed for these blocks alone."""
    members = {node for block in blocks for node in block.nodes}
    inputs = {one for block in blocks for one in block.inputs if one not in members}
    idle = (one for one in inputs if one.op == "call_function" and members.issuperset(one.users))
    return sum(map(example_bytes, idle))


def _group(graph: Graph, blocks: Sequence[Block]) -> list[list[Block]]:
    """A chain runs where its last block ends, so it closes once anything else needs a result."""
    by_result = {block.nodes[-1]: block for block in blocks}
    claimed = {node for block in blocks for node in block.nodes}
    chains: list[list[Block]] = [[]]
    results: set[Node] = set()
    for node in graph.nodes:
        block = by_result.get(node)
        if block is None and node in claimed:
            continue
        needed = node.all_input_nodes if block is None else block.weights()
        is_other_type = block and results and type_of(node) != type_of(next(iter(results)))
        holds_too_much = block and _idle_bytes(chains[-1]) > _MOST_IDLE_BYTES
        if is_other_type or holds_too_much or results.intersection(needed):
            chains.append([])
            results = set()
        if block is not None:
            chains[-1].append(block)
            results.add(node)
    # Inductor is as good at means and gates alone.
    return [one for one in chains if {block.step.kind for block in one} - {"mean", "gate"}]


def _in_running_order(blocks: Sequence[Block]) -> list[Block]:
    """A narrower shortcut runs ahead of the norm of its image, which can then work in place."""
    ordered: list[Block] = []
    for at, block in enumerate(blocks):
        image = block.inputs[0]
        later = [one for one in blocks[at + 1 :] if image in one.inputs]
        if block.step.kind.endswith("norm") and len(later) == 1 and later[0].inputs == [image]:
            is_narrower = example_bytes(later[0].nodes[-1]) < example_bytes(image)
            ordered += later if is_narrower else []
        ordered.append(block)
    return list({id(one): one for one in ordered}.values())


def _origin(node: Node) -> Node:
    """The graph's input or the constant that a tensor is computed from, by first arguments."""
    while tensors := [one for one in node.all_input_nodes if hasattr(one.meta.get("val"), "shape")]:
        node = tensors[0]
    return node


def is_argument(node: Node) -> bool:
    """Whether it is a tensor of fixed sizes from the graph's caller."""
    value = node.meta.get("val")
    is_fixed = isinstance(value, Tensor) and all(isinstance(size, int) for size in value.shape)
    return node.op == "placeholder" and is_fixed


def with_numbers(block: Block, numbers: dict[Node | None, int]) -> Step:
    """Of its weights."""
    scale, shift = numbers.get(block.norm_scale), numbers.get(block.norm_shift)
    return block.step._replace(
        filter=numbers.get(block.filter),
        bias=numbers.get(block.bias),
        terms=tuple(Term(kind, numbers.get(one), number) for kind, one, number in block.terms),
        norm=block.step.norm._replace(scale=scale, shift=shift),
    )


def _replace(graph: Graph, blocks: Sequence[Block], now: dict[Node, Node], is_frozen: bool) -> None:
    """`now` gives what has taken the place of the results of earlier chains."""
    end, blocks = blocks[-1].nodes[-1], _in_running_order(blocks)
    results = [block.nodes[-1] for block in blocks]
    members = {node for block in blocks for node in block.nodes}
    inputs = list(
        dict.fromkeys(one for block in blocks for one in block.inputs if one not in members)
    )
    weights = dict.fromkeys(one for block in blocks for one in block.weights())
    # Inductor's CUDA graphs have to see every tensor that they read.
    prepares = TRAITS[type_of(results[0])[0].type].prepares_filters
    arguments = [one for one in weights if prepares and is_argument(one)]
    computed = [one for one in weights if not (prepares and is_argument(one))]
    values = {node: number for number, node in enumerate([*inputs, *results])}
    numbers: dict[Node | None, int] = {one: at for at, one in enumerate([*arguments, *computed])}
    steps = tuple(
        with_numbers(block, numbers)._replace(inputs=tuple(values[one] for one in block.inputs))
        for block in blocks
    )
    streamed = {block.inputs[0] for block in blocks if block.step.kind not in _OF_ANY_STRIDES}
    outputs = [node for node in results if not members.issuperset(node.users)]
    computed = [now.get(one, one) for one in computed]
    places = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
    recipe = Recipe(
        steps,
        tuple(values[one] for one in outputs),
        is_frozen,
        tuple(places[one] for one in arguments),
        tuple(tuple(one.meta["val"].shape) for one in arguments),
    )
    with graph.inserting_before(end):
        given = [now.get(one) or with_channels_last(graph, one, one in streamed) for one in inputs]
        origins = [] if arguments or not prepares else map(_origin, computed)
        owner = next((one for one in origins if one.op == "placeholder"), None)
        call = graph.call_function(chain, (given, computed, owner, recipe.text()))
        for at, output in enumerate(outputs):
            now[output] = graph.call_function(operator.getitem, (call, at))
            now[output].meta["val"] = output.meta["val"]


def replace_blocks(graph: Graph, blocks: Sequence[Block], is_frozen: bool) -> None:
    now: dict[Node, Node] = {}
    chains = _group(graph, blocks)
    for one in chains:
        _replace(graph, one, now, is_frozen)
    for old, new in now.items():
        old.replace_all_uses_with(new)
    replaced = {node for one in chains for block in one for node in block.nodes}
    for node in reversed(graph.nodes):
        if node in replaced:
            graph.erase_node(node)
