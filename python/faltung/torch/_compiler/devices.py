"""How blocks differ between kinds of device."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch

from faltung.torch import _pytorch


class Traits(NamedTuple):
    types: tuple[torch.dtype, ...]
    prepares_filters: bool
    """Filters are folded and packed once, and a checksum tells when their weights change. Else each
    call folds them, since waiting for a checksum would stall the device, and a graph cannot."""
    folds_upsampling: bool
    """Where Winograd serves the upsampled image, it saves more multiplies than the fold."""
    least_linear_bytes: int
    """Of a linear layer's result. Fusing a smaller one saves less than a fold takes."""
    most_rows_in_place: int
    """Of a pointwise layer whose filter is not prepared, and of a classifier that is a block."""
    fuses_sums: bool
    """Whether its kernels give a norm's sums. The split form of a gradient takes a pass more."""
    fuses_gates: bool
    """Whether a pointwise kernel scales as it loads. Else a gate does better to work in place."""
    spells_out_pooling: bool
    """In training, where that gives Inductor's kernels whole vectors to load."""
    inference_types: tuple[torch.dtype, ...] = ()
    """Further ones. In training, PyTorch's gradients of filters would be faster in them."""


# We have no kernels for AMX, and so leave its bf16 to oneDNN.
_CPU_HALF_TYPES = (torch.bfloat16,) if _pytorch.has_avx512_bf16_without_amx() else ()

TRAITS = {
    "cpu": Traits((torch.float32,), True, False, 0, 4, False, False, False, _CPU_HALF_TYPES),
    "cuda": Traits(
        (torch.float32, torch.float16, torch.bfloat16), False, True, 4 << 20, 0, True, True, True
    ),
}

_is_inference = ContextVar("is_inference", default=False)


@contextlib.contextmanager
def for_inference() -> Iterator[None]:
    token = _is_inference.set(True)
    try:
        yield
    finally:
        _is_inference.reset(token)


def types_on(device: torch.device) -> tuple[torch.dtype, ...]:
    """That blocks can have in the graph at hand."""
    traits = TRAITS.get(device.type)
    return () if traits is None else traits.types + traits.inference_types * _is_inference.get()
