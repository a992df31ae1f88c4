"""Lists the problems that a model poses, for tuning ahead of time."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from faltung.torch._dispatch import enable, rehearse
from faltung.torch._modules import modules_of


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


def _line_of(problem: str, name: str) -> str:
    within_model = "_".join(name.partition(".")[2].split())
    return f"{problem} name={within_model}" if within_model else problem


def layers(model: nn.Module, /, *inputs: Any, **keywords: Any) -> list[str]:
    """The distinct problems of `model(*inputs, **keywords)`, as lines for `faltung tune`.

    A model in training mode also gives those of its backward pass, unless gradients are off. It
    runs once, untuned. Its buffers, its gradients and the random state stay as they were.
    """
    modules_of(model)
    with enable(), rehearse() as met:
        step = _Step(model)
        state = {name: _stand_in(one) for name, one in step.named_parameters()}
        state |= {name: one.clone() for name, one in step.named_buffers()}
        inputs, keywords = tree_map_only(Tensor, _stand_in, (inputs, keywords))
        tensors = [one for one in tree_leaves((state, inputs)) if isinstance(one, Tensor)]
        with torch.random.fork_rng({one.device for one in tensors if one.is_cuda}):
            torch.func.functional_call(step, state, inputs, keywords)
    return list(dict.fromkeys(_line_of(task.problem, name) for task, name in met.items()))
