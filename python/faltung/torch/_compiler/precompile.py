"""Compiles the first kernels of a graph's chains side by side, while Inductor compiles the rest."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.fx import Graph, Node

from faltung.torch import _pytorch
from faltung.torch._compiler import stateless
from faltung.torch._compiler.devices import TRAITS
from faltung.torch._compiler.layouts import gets_channels_last
from faltung.torch._compiler.nodes import example_of, type_of
from faltung.torch._compiler.operator import chain
from faltung.torch._compiler.program import Program
from faltung.torch._compiler.steps import parse
from faltung.torch._engine import engine
from faltung.torch._geometry import Operand

# The recipe, the inputs and the weights, and an empty tensor on the chain's device.
_Call = tuple[str, list[Tensor], list[Tensor], Tensor]
Problems = dict[torch.device, list[str]]


def _without_data(node: Node, has_channels_last: bool = False) -> Tensor:
    value = node.meta["val"]
    shape, strides = (list(map(example_of, one)) for one in (value.shape, value.stride()))
    if has_channels_last:
        strides = list(Operand.packed(0, shape, True).strides)
    return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")


def _calls_in(graph: Graph) -> Iterator[_Call]:
    for node in graph.find_nodes(op="call_function", target=chain):
        given, weights, _, text = node.args
        device, dtype = type_of(given[0])
        if not TRAITS[device.type].prepares_filters:
            inputs = [_without_data(one, gets_channels_last(one)) for one in given]
            like = torch.empty(0, dtype=dtype, device=device)
            yield text, inputs, list(map(_without_data, weights)), like


def _problems_of(calls: Sequence[_Call]) -> Problems:
    problems: Problems = {}
    for text, inputs, weights, like in calls:
        # A size that depends on data has no example. Any other fault shows in the first call too.
        with contextlib.suppress(ValueError):
            program = Program(parse(text), inputs, weights, engine(), "folded", like)
            problems.setdefault(like.device, []).extend(program.problems)
    return problems


@contextlib.contextmanager
def compiling(list_problems: Callable[[], Problems]) -> Iterator[None]:
    """It ends once their first kernels are compiled and checked."""

    def compile_all() -> None:
        for device, own in listed.result().items():
            stateless.compile_first_kernels(own, device)

    with ThreadPoolExecutor(1) as thread:
        listed = thread.submit(list_problems)
        compiled = thread.submit(compile_all)
        yield
        for device, own in listed.result().items():
            stateless.check_first_kernels(own, device)
    compiled.result()


def compiling_chains(graph: Graph) -> contextlib.AbstractContextManager[None]:
    with _pytorch.with_real_tensors():
        calls = list(_calls_in(graph))
    return compiling(functools.partial(_problems_of, calls))
