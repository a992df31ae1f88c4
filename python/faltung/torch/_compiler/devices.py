"""How blocks differ between kinds of device."""

from typing import NamedTuple

import torch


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
    spells_out_pooling: bool
    """In training, where that gives Inductor's kernels whole vectors to load."""


TRAITS = {
    "cpu": Traits((torch.float32,), True, False, 0, 4, False, False),
    "cuda": Traits(
        (torch.float32, torch.float16, torch.bfloat16), False, True, 4 << 20, 0, True, True
    ),
}
