"""PyTorch's convolutions on Faltung: `accelerate(model)`, and twins of torch.nn.functional's."""

from faltung.torch._distributed import tune_across_ranks
from faltung.torch._engine import configure, engine
from faltung.torch._functional import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from faltung.torch._listing import layers
from faltung.torch._modules import accelerate, restore

__all__ = [
    "accelerate",
    "configure",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "engine",
    "layers",
    "restore",
    "tune_across_ranks",
]
