"""Runs a chain and keeps nothing of its weights, so that any model or CUDA graph may use it."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from faltung import _native
from faltung.torch._compiler.folding import readable
from faltung.torch._compiler.program import Program
from faltung.torch._compiler.steps import Recipe
from faltung.torch._describe import math_fields
from faltung.torch._engine import engine

_MOST_PROGRAMS = 16
_CHECKING_THREADS = 8


def compile_first_kernels(problems: list[str], device: torch.device, may_wait: bool = True) -> None:
    """Side by side, where a call would else wait for one kernel after the other."""
    if device.type != "cuda" or not problems:
        return
    if not engine()._native.defers(problems[0], str(device)):
        engine()._native.compile(problems, str(device))
    elif may_wait:
        engine().with_selection(select="heuristic")._native.compile(problems, str(device))


def check_first_kernels(problems: list[str], device: torch.device) -> None:
    """Each as soon as it is compiled, so that the first call need not check them all."""
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return

    def check(problem: str) -> None:
        if engine()._native.defers(problem, str(device)):
            compile_first_kernels([problem], device)
            engine()._native.plan_ahead(problem, str(device))

    # A kernel that is slow to compile must not hold up the checks of those after it.
    with ThreadPoolExecutor(_CHECKING_THREADS) as threads:
        list(threads.map(check, dict.fromkeys(problems)))


class StatelessRunner:
    """Threads may share it, since each call replaces whole records and changes none."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._vectors = recipe.vectors()
        self._filters = [step.weights()[0] for step in recipe.steps if step.kind == "convolution"]
        self._planned: dict[tuple[Any, ...], tuple[Program, _native.Chain]] = {}

    def note_picks(self) -> None:
        for _, chain in list(self._planned.values()):
            chain.note_picks()

    def problems(self) -> list[str]:
        return [one for program, _ in list(self._planned.values()) for one in program.problems]

    def run(self, inputs: list[Tensor], given: list[Tensor]) -> list[Tensor]:
        weights = [readable(one, at not in self._vectors) for at, one in enumerate(given)]
        like = inputs[0]
        key = (
            engine(),
            like.device,
            math_fields(like),
            *((one.shape, one.stride(), one.data_ptr() % 16) for one in inputs),
            *((one.shape, one.dtype) for one in weights),
            *(weights[at].stride() for at in self._filters),
        )
        program, known = self._planned.get(key, (None, None))
        if program is None:
            program = Program(self._recipe, inputs, weights, engine(), "folded")
            if like.is_cuda and not torch.cuda.is_current_stream_capturing():
                compile_first_kernels(program.problems, like.device, may_wait=not self._planned)
        chain = known or program.unplanned
        for at, pick in chain.new_picks([]):
            chain = chain.with_pick(at, pick, 0)
        if chain is not known:
            others = [item for item in list(self._planned.items()) if item[0] != key]
            self._planned = dict([*others, (key, (program, chain))][-_MOST_PROGRAMS:])
        return program.run(chain, inputs, [one.data_ptr() for one in weights])
