"""Lists the problems that a model poses, for tuning ahead of time."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from faltung.torch._engine import rehearse
from faltung.torch._modules import accelerated_for_now, convolutions_of

# What the passes of one layer have in common.
_SHARED_FIELDS = ("x=", "w=", "stride=", "pad=", "dilation=", "groups=")


class _Step(nn.Module):  # type: ignore[misc, unused-ignore]
    """The backward pass is part of it, since checkpointing calls the model's modules again."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any, **keywords: Any) -> None:
        results = tree_leaves(self.model(*inputs, **keywords))
        ends = [one for one in results if isinstance(one, Tensor) and one.requires_grad]
        if ends and self.model.training:
            torch.autograd.backward(ends, [torch.ones_like(one) for one in ends])


def _stand_in(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _layer_of(problem: str) -> tuple[str, ...]:
    return tuple(field for field in problem.split() if field.startswith(_SHARED_FIELDS))


@contextlib.contextmanager
def _naming(model: nn.Module, met: dict[tuple[str, str], None]) -> Iterator[dict[Any, str]]:
    """Names each layer after the first module that poses it."""
    names: dict[Any, str] = {}

    def claim(name: str, *_: Any) -> None:
        for _device, problem in met:
            names.setdefault(_layer_of(problem), name)

    with contextlib.ExitStack() as hooks:
        for name, module in convolutions_of(model).items():
            field = f" name={'_'.join(name.split())}" if name else ""
            hooks.enter_context(module.register_forward_pre_hook(functools.partial(claim, "")))
            hooks.enter_context(module.register_forward_hook(functools.partial(claim, field)))
        yield names


def layers(model: nn.Module, /, *inputs: Any, **keywords: Any) -> list[str]:
    """The distinct problems of `model(*inputs, **keywords)`, as lines for `faltung tune`.

    A model in training mode also gives those of its backward pass, unless gradients are off. It
    runs once, untuned. Its buffers, its gradients and the random state stay as they were.
    """
    with accelerated_for_now(model), rehearse() as met, _naming(model, met) as names:
        step = _Step(model)
        state = {name: _stand_in(one) for name, one in step.named_parameters()}
        state |= {name: one.clone() for name, one in step.named_buffers()}
        inputs, keywords = tree_map_only(Tensor, _stand_in, (inputs, keywords))
        tensors = [one for one in tree_leaves((state, inputs)) if isinstance(one, Tensor)]
        with torch.random.fork_rng({one.device for one in tensors if one.is_cuda}):
            torch.func.functional_call(step, state, inputs, keywords)
    return list(dict.fromkeys(problem + names.get(_layer_of(problem), "") for _, problem in met))
