"""Converts a model's convolution modules by changing their class, and nothing else about them."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from faltung.torch._functional import convolution, transposed_convolution

Model = TypeVar("Model", bound=nn.Module)

_PLAIN = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    padding = self.padding
    if self.padding_mode != "zeros":
        sides = self._reversed_padding_repeated_twice
        input, padding = torch.nn.functional.pad(input, sides, mode=self.padding_mode), 0
    return convolution(
        len(self.kernel_size), input, weight, bias, self.stride, padding, self.dilation, self.groups
    )


def _transposed_forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
    if self.padding_mode != "zeros":
        raise ValueError(f"padding_mode is {self.padding_mode!r}, expected 'zeros' when transposed")
    axes = len(self.kernel_size)
    extra = self._output_padding(
        input, output_size, self.stride, self.padding, self.kernel_size, axes, self.dilation
    )
    return transposed_convolution(
        axes,
        input,
        self.weight,
        self.bias,
        self.stride,
        self.padding,
        tuple(extra),
        self.groups,
        self.dilation,
    )


def unpickle(original: type) -> Any:
    """Pickles name this function, so it keeps its name and its place."""
    return object.__new__(_accelerated(original))


def _reduce(self: Any, protocol: int) -> tuple[Any, ...]:
    return unpickle, (self._faltung_original,), self.__getstate__()


@functools.cache
def _accelerated(original: type) -> type:
    base = next(kind for kind in _PLAIN + _TRANSPOSED if issubclass(original, kind))
    members: dict[str, Any] = {
        "__module__": __name__,
        "__reduce_ex__": _reduce,
        "_faltung_original": original,
    }
    if original is base:
        if base in _PLAIN:
            members["_conv_forward"] = _conv_forward
        else:
            members["forward"] = _transposed_forward
        return type(base.__name__, (base,), members)
    # A lazy module changes its own class on the first call.
    if (successor := getattr(original, "cls_to_become", None)) is not None:
        members["cls_to_become"] = _accelerated(successor)
    # In this order, a subclass's own methods come first and reach ours through super().
    return type(original.__name__, (original, _accelerated(base)), members)


def _own_class(module: nn.Module) -> type:
    kind = type(module)
    return kind.__bases__[0] if parametrize.is_parametrized(module) else kind


def _change_class(module: nn.Module, kind: type) -> None:
    # A parametrized module has a class of its own on top, which must stay on top to be removed.
    if parametrize.is_parametrized(module):
        top = type(module)
        kind = type(top.__name__, (kind,), dict(vars(top)))
    module.__class__ = kind


def convolutions_of(model: object) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model is a {type(model).__name__}, expected a torch.nn.Module")
    return {
        name: one for name, one in model.named_modules() if isinstance(one, _PLAIN + _TRANSPOSED)
    }


def accelerate(model: Model) -> Model:
    """Converts the model's Conv and ConvTranspose modules in place, and returns it."""
    for module in convolutions_of(model).values():
        if not hasattr(module, "_faltung_original"):
            _change_class(module, _accelerated(_own_class(module)))
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate` in place, and returns the model."""
    for module in convolutions_of(model).values():
        if hasattr(module, "_faltung_original"):
            _change_class(module, module._faltung_original)
    return model


@contextlib.contextmanager
def accelerated_for_now(model: nn.Module) -> Iterator[None]:
    plain = [
        one for one in convolutions_of(model).values() if not hasattr(one, "_faltung_original")
    ]
    accelerate(model)
    try:
        yield
    finally:
        for module in plain:
            _change_class(module, module._faltung_original)
