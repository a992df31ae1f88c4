"""With `freezing` on a GPU, filters are folded once, and the graph takes the results as inputs.

That happens around the graph, so that Inductor's CUDA graphs see them as they see parameters.
"""

import itertools
import weakref
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from faltung.torch import _pytorch
from faltung.torch._compiler.block import Block
from faltung.torch._compiler.chains import is_argument, with_numbers
from faltung.torch._compiler.devices import TRAITS
from faltung.torch._compiler.filters import with_inputs_last
from faltung.torch._compiler.folding import (
    bias_type_of,
    fold_into,
    keeps_terms_apart,
    needs_folding,
)
from faltung.torch._compiler.nodes import type_of
from faltung.torch._compiler.steps import PixelNorm, Step


class _Fold(NamedTuple):
    step: Step
    dtype: torch.dtype

    def new_results(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """The filter unless it stays as it is, any scale of the results, and the bias."""
        like = weights[self.step.weights()[0]]
        channels = self.step.channels([one.shape for one in weights])
        results = [like.new_empty(channels, dtype=bias_type_of(self.step, self.dtype))]
        if is_apart := keeps_terms_apart(self.step, self.dtype):
            results.append(torch.empty_like(results[0]))
        if like.dtype != self.dtype or not is_apart:
            w = with_inputs_last(like.shape, self.step.geometry.transposed)
            results.append(like.new_empty_strided(w.shape, w.strides, dtype=self.dtype))
        return results[::-1]

    def fill(self, weights: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        *cast, first, bias = results
        fold_into(self.step, weights, first, bias)
        for w in cast:
            w.copy_(weights[self.step.weights()[0]].detach())

    def rewrite(self, block: Block, results: Sequence[Node]) -> None:
        *cast, first, bias = results
        if keeps_terms_apart(self.step, self.dtype):
            block.filter, block.bias = next(iter(cast), block.filter), None
            block.terms = [("mul", first, 0.0), ("add", bias, 0.0)]
        else:
            block.filter, block.bias, block.terms = first, bias, []


class _Kept(NamedTuple):
    versions: list[int]
    results: list[Tensor]
    watches: list[Any]
    """They drop this record with the memory of any of its weights."""


class FrozenFilters:
    def __init__(self, graph: Graph, blocks: Sequence[Block], static: Container[int]) -> None:
        """Rewrites the blocks whose weights are all among the graph's `static` inputs."""
        inputs = list(graph.find_nodes(op="placeholder"))
        frozen = {one: at for at, one in enumerate(inputs) if at in static and is_argument(one)}
        numbers: dict[Node | None, int] = {}
        folds: dict[_Fold, list[Node]] = {}
        values: list[Tensor] = []
        self.examples: list[Tensor] = []
        self._places: list[int] = []
        for block in blocks:
            device, dtype = type_of(block.nodes[-1])
            own = [one for one in (block.filter, block.bias, *(t[1] for t in block.terms)) if one]
            is_kept = block.step.kind == "convolution" and not block.step.upsample
            if not is_kept or TRAITS[device.type].prepares_filters or set(own) - frozen.keys():
                continue
            for one in (one for one in own if one not in numbers):
                numbers[one] = len(values)
                values.append(one.meta["val"])
                self._places.append(frozen[one])
            step = with_numbers(block, numbers)._replace(name="", fused=(), norm=PixelNorm())
            if not needs_folding(step, values, dtype):
                continue
            if (fold := _Fold(step, dtype)) not in folds:
                examples = fold.new_results(values)
                for example in examples:
                    with graph.inserting_after(inputs[-1]):
                        inputs.append(graph.placeholder(f"folded_{len(inputs)}"))
                    inputs[-1].meta["val"] = example
                self.examples += examples
                folds[fold] = inputs[-len(examples) :]
            fold.rewrite(block, folds[fold])
        self._folds = {fold: len(results) for fold, results in folds.items()}
        # One compiled graph serves all models of a class, so these go by the weights' addresses.
        self._kept: dict[tuple[int, ...], _Kept] = {}

    def results_for(self, arguments: Sequence[Any]) -> list[Tensor]:
        """Folds again, in place, after any change that PyTorch has counted."""
        if not self._folds:
            return []
        weights = [arguments[at] for at in self._places]
        key = tuple(one.data_ptr() for one in weights)
        versions = list(map(_pytorch.version_of, weights))
        kept = self._kept.get(key)
        if kept and kept.versions == versions:
            return kept.results
        # A capture folds only once it is replayed.
        is_captured = weights[0].is_cuda and torch.cuda.is_current_stream_capturing()
        results = kept.results if kept else [r for f in self._folds for r in f.new_results(weights)]
        rest = iter(results)
        for fold, count in self._folds.items():
            fold.fill(weights, list(itertools.islice(rest, count)))
        if not is_captured:
            for device in {one.device for one in results if one.is_cuda}:
                # The next call may be on another stream.
                torch.cuda.current_stream(device).synchronize()
            storages = (one.untyped_storage() for one in weights)
            watches = [weakref.ref(one, lambda _: self._kept.pop(key, None)) for one in storages]
            self._kept[key] = _Kept(versions, results, watches)
        return results
