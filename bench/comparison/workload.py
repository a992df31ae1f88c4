"""A timm model with random weights, and the steps that run it on one batch."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

import faltung.torch
import torch

from comparison.settings import Setting

Step = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Workload:
    model: torch.nn.Module
    images: torch.Tensor
    labels: torch.Tensor
    setting: Setting

    def accelerated(self) -> "Workload":
        return replace(self, model=faltung.torch.accelerate(copy.deepcopy(self.model)))

    def _loss(self) -> torch.Tensor:
        device, dtype = self.setting.device, self.setting.dtype
        # A step uses each weight once, so the cache of casts gains nothing, and graphs forbid it.
        with torch.autocast(device, dtype, dtype != torch.float32, cache_enabled=False):
            return torch.nn.functional.cross_entropy(self.model(self.images), self.labels)

    def training(self) -> Step:
        """Each call takes a step of SGD and returns the loss."""
        optimizer = torch.optim.SGD(self.model.train().parameters(), 1e-3)

        def step() -> torch.Tensor:
            optimizer.zero_grad()
            loss = self._loss()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    def inference(self) -> Step:
        """Each call returns the scores. The weights are cast once, as they are for serving."""
        model = self.model.eval().to(self.setting.dtype)
        images = self.images.to(self.setting.dtype)

        def step() -> torch.Tensor:
            with torch.inference_mode():
                return model(images)

        return step


def create(name: str, batch: int, setting: Setting) -> Workload:
    import timm

    if not timm.is_model(name):
        raise ValueError(f"the model is {name!r}, expected one of timm's, such as resnet50")
    layout = torch.channels_last if setting.layout == "nhwc" else torch.contiguous_format
    model = timm.create_model(name).to(setting.device, memory_format=layout)
    images = torch.randn(batch, *model.pretrained_cfg["input_size"], device=setting.device)
    labels = torch.randint(model.num_classes, [batch], device=setting.device)
    return Workload(model, images.contiguous(memory_format=layout), labels, setting)
