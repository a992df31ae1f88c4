"""The casts that autocast makes before a convolution."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

PLAIN_TYPES = (Tensor, Parameter)


def _new_type(tensor: Any) -> Any:
    """None if autocast leaves the tensor as it is."""
    if type(tensor) not in PLAIN_TYPES or not (tensor.is_cuda or tensor.is_cpu):
        return None
    device, dtype = "cuda" if tensor.is_cuda else "cpu", tensor.dtype
    if not torch.is_autocast_enabled(device) or not dtype.is_floating_point:
        return None
    target = torch.get_autocast_dtype(device)
    return None if dtype is target or dtype is torch.float64 else target


def autocast(tensor: Any) -> Any:
    target = _new_type(tensor)
    return tensor if target is None else tensor.to(dtype=target)


def working_type(w: Any) -> Any:
    """The type that autocast gives a parameter in training. None for anything else."""
    is_trained = type(w) is Parameter and w.requires_grad and torch.is_grad_enabled()
    return _new_type(w) if is_trained else None
