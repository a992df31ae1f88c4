"""PyTorch's convolutions on Faltung: `enable()` for all, or `accelerate(model)` for one model's."""

from faltung.torch._dispatch import configure, disable, enable, summary, wait
from faltung.torch._distributed import tune_across_ranks
from faltung.torch._engine import engine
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
from faltung.torch._operator import define_operator
from faltung.torch._summary import Summary

__all__ = [
    "Summary",
    "accelerate",
    "configure",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "disable",
    "enable",
    "engine",
    "layers",
    "restore",
    "summary",
    "tune_across_ranks",
    "wait",
]

_operator_library = define_operator()
