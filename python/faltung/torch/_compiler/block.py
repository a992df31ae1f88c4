"""A block in a graph, and what the search for blocks has found so far."""

from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from faltung.torch._compiler.nodes import (
    activation_after,
    is_exact_copy,
    is_plain_copy,
    only_user,
    type_of,
)
from faltung.torch._compiler.steps import Step


@dataclass
class Block:
    """Its step still lacks the numbers of values and weights, for which it has nodes."""

    step: Step
    inputs: list[Node]
    nodes: list[Node]
    """Those that it replaces. The last gives its result."""
    filter: Node | None = None
    bias: Node | None = None
    terms: list[tuple[str, Node | None, float]] = field(default_factory=list)
    norm_scale: Node | None = None
    norm_shift: Node | None = None

    def weights(self) -> list[Node]:
        nodes = [self.filter, self.bias, *(weight for _, weight, _ in self.terms)]
        nodes += [self.norm_scale, self.norm_shift]
        return [one for one in nodes if one is not None]

    def fuse(self, word: str, **fields: Any) -> None:
        """`word` is for the summary."""
        words = tuple(dict.fromkeys([*self.step.fused, word]))
        self.step = self.step._replace(fused=words, **fields)


class Claims:
    def __init__(self) -> None:
        self.nodes: set[Node] = set()
        self.results: dict[Node, Block] = {}

    def add(self, block: Block) -> None:
        self.nodes.update(block.nodes)
        self.results[block.nodes[-1]] = block

    def is_free(self, node: Node) -> bool:
        """Whether a block that reads it may take it in."""
        return node not in self.nodes and only_user(node) is not None

    def copies_before(self, node: Node, like: Node) -> tuple[Node, list[Node]]:
        """The earliest tensor with its values and the type of `like`, and the copies since then.

        Without one, it is the node itself.
        """
        found: tuple[Node, list[Node]] = node, []
        copies: list[Node] = []
        while is_exact_copy(node) and self.is_free(node):
            node, copies = node.args[0], [node, *copies]
            if type_of(node) == type_of(like):
                found = node, copies
        return found

    def take_activation(self, block: Block) -> None:
        """With the copies around it."""
        self._take_copy(block)
        function, nodes = activation_after(block.nodes[-1]) or (None, [])
        if function is None or not self.nodes.isdisjoint(nodes):
            return
        block.fuse(function.name, activation=function)
        block.nodes += nodes
        self._take_copy(block)

    def _take_copy(self, block: Block) -> None:
        user = only_user(block.nodes[-1])
        if user and is_plain_copy(user) and user not in self.nodes:
            block.nodes.append(user)
