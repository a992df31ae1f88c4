"""Marks a model's modules as Faltung's, and changes nothing else about them."""

from typing import Any, TypeVar

from torch import nn

from faltung.torch._dispatch import MARK, Mark, update

Model = TypeVar("Model", bound=nn.Module)


def modules_of(model: object) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model is a {type(model).__name__}, expected a torch.nn.Module")
    return list(model.modules())


def accelerate(model: Model) -> Model:
    """Runs the convolutions that the model's modules call on Faltung. Returns the same model."""
    modules, mark = modules_of(model), Mark()
    for module in modules:
        vars(module)[MARK] = mark
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate`, and returns the same model."""
    for module in modules_of(model):
        vars(module).pop(MARK, None)
    update()
    return model


def unpickle(kind: type) -> Any:
    """Saved models name this function, so it keeps its name and its place."""
    module: Any = object.__new__(kind)
    vars(module)[MARK] = Mark()
    return module
