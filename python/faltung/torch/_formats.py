"""Whether PyTorch's own results would have their channels last. Compiled code counts on that."""

from typing import Any

import torch
from torch import Tensor

from faltung.torch._geometry import Geometry
from faltung.torch._pytorch import backend_of, memory_format_of


def _in_format(tensor: Tensor, memory_format: Any, always: bool = False) -> Tensor:
    if not always and tensor.is_contiguous(memory_format=memory_format):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta", memory_format=memory_format)


def _with_height(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(2) if tensor.dim() == 3 else tensor


class Formats:
    """Raises RuntimeError for shapes that PyTorch refuses."""

    def __init__(self, x: Tensor, w: Tensor, bias: Tensor | None, geometry: Geometry) -> None:
        self._backend = backend_of(x, w, bias, geometry)
        self._is_transposed = geometry.transposed
        # PyTorch makes a 1-D input contiguous, and gives everything a height of 1.
        self._x = _with_height(_in_format(x, torch.contiguous_format) if x.dim() == 3 else x)
        self._w = _with_height(w)
        self._format = self._format_of(self._x, self._w)

    def _format_of(self, first: Tensor, second: Tensor) -> Any:
        return memory_format_of(first, second, self._backend)

    def of_output(self) -> bool:
        return bool(self._format != torch.contiguous_format)

    def of_gradients(self, dy: Tensor) -> tuple[bool, bool]:
        """For those of x and w."""
        if not self._backend.name.startswith("Cudnn"):
            return self.of_output(), self.of_output()
        # For cuDNN it decides again for each, which differs where a tensor fits both formats.
        x, w = _in_format(self._x, self._format), _in_format(self._w, self._format)
        dy = _in_format(_with_height(dy), self._format_of(x, x), always=not self._is_transposed)
        of_x, of_w = self._format_of(dy, w), self._format_of(x, dy)
        return of_x != torch.contiguous_format, of_w != torch.contiguous_format
