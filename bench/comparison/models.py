"""A training step of a timm model, with and without Faltung."""

import copy
from dataclasses import dataclass
from functools import partial

import faltung.torch
import torch

from comparison.settings import Setting
from comparison.timing import medians, wall_timer


@dataclass(frozen=True)
class Row:
    setting: str
    name: str
    pytorch_seconds: float
    faltung_seconds: float


def measure(name: str, batch: int, setting: Setting) -> Row:
    import timm

    if not timm.is_model(name):
        raise ValueError(f"the model is {name!r}, expected one of timm's, such as resnet50")
    layout = torch.channels_last if setting.layout == "nhwc" else torch.contiguous_format
    plain = timm.create_model(name).to(setting.device, memory_format=layout)
    images = torch.randn(batch, *plain.pretrained_cfg["input_size"], device=setting.device)
    images = images.contiguous(memory_format=layout)
    labels = torch.randint(plain.num_classes, [batch], device=setting.device)

    def step(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> torch.Tensor:
        with torch.autocast(setting.device, setting.dtype, setting.dtype != torch.float32):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    rivals = (plain, faltung.torch.accelerate(copy.deepcopy(plain)))
    steps = [partial(step, model, torch.optim.SGD(model.parameters(), 1e-3)) for model in rivals]
    first_losses = []
    for one_step in steps:
        torch.manual_seed(0)
        first_losses.append(one_step())
    torch.testing.assert_close(*first_losses, rtol=10 * setting.error_bound, atol=1e-3)
    peer, own = medians([wall_timer(one_step, setting.device) for one_step in steps], 5)
    return Row(str(setting), name, peer, own)
