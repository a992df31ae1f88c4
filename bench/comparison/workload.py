"""Other people's models with random weights, and the step that runs one on a batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from comparison.settings import Setting

Step = Callable[[], Tensor]


@dataclass(frozen=True)
class Model:
    module: torch.nn.Module
    call: Callable[[Tensor], Tensor]
    shape: list[int]
    stage: str


def _sd_vae() -> Model:
    from diffusers import AutoencoderKL

    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
    }
    module = AutoencoderKL(block_out_channels=[128, 256, 512, 512], layers_per_block=2, **blocks)
    return Model(module.decoder, module.decoder, [1, 4, 128, 128], "inference")


def _wan_vae() -> Model:
    from diffusers import AutoencoderKLWan

    module = AutoencoderKLWan()
    return Model(module, lambda z: module.decode(z).sample, [1, 16, 3, 60, 104], "inference")


def _hifigan() -> Model:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    module = SpeechT5HifiGan(SpeechT5HifiGanConfig())
    return Model(module, module, [8, 800, 80], "inference")


def _dynunet() -> Model:
    from monai.networks.nets import DynUNet

    module = DynUNet(3, 1, 3, [3] * 5, [1, 2, 2, 2, 2], [2] * 4, [32, 64, 128, 256, 320])
    return Model(module, module, [2, 1, 128, 128, 128], "training")


def _segresnet() -> Model:
    from monai.networks.nets import SegResNet

    module = SegResNet(3, 32, 4, 3)
    return Model(module, module, [1, 4, 128, 128, 128], "training")


def _deeplab() -> Model:
    from torchvision.models.segmentation import deeplabv3_resnet50

    module = deeplabv3_resnet50(weights_backbone=None)
    return Model(module, lambda x: module(x)["out"], [8, 3, 512, 512], "training")


def _fcos() -> Model:
    from torchvision.models.detection import fcos_resnet50_fpn

    module = fcos_resnet50_fpn(weights_backbone=None)

    def predict(x: Tensor) -> Tensor:
        return torch.cat(list(module.head(list(module.backbone(x).values())).values()), -1)

    return Model(module, predict, [8, 3, 640, 640], "training")


def _of_timm(name: str, device: str) -> Model:
    import timm

    if not timm.is_model(name):
        raise ValueError(
            f"the model is {name!r}, expected one of {', '.join(_BUILDERS)} or of timm's"
        )
    module = timm.create_model(name)
    batch = 128 if device == "cuda" else 4
    return Model(module, module, [batch, *module.pretrained_cfg["input_size"]], "training")


_BUILDERS = {"sd_vae": _sd_vae, "wan_vae": _wan_vae, "hifigan": _hifigan, "dynunet": _dynunet}
SUITE = [*_BUILDERS, "resnet50", "efficientnet_b0", "convnext_tiny"]
_BUILDERS |= {"segresnet": _segresnet, "deeplabv3": _deeplab, "fcos": _fcos}
# PyTorch has no channels-last format for their 1-D layers.
ONE_LAYOUT = {"hifigan"}
# At a GPU's sizes, PyTorch's side takes minutes on a CPU, and tens of gigabytes.
_CPU_SHAPES = {"sd_vae": [1, 4, 32, 32], "wan_vae": [1, 16, 2, 15, 26]}


def build(name: str, device: str) -> Model:
    model = _BUILDERS[name]() if name in _BUILDERS else _of_timm(name, device)
    return replace(model, shape=_CPU_SHAPES.get(name, model.shape)) if device == "cpu" else model


def _in_layout(tensor: Tensor, layout: str) -> Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if layout == "nhwc" else {}
    return tensor.to(memory_format=formats[tensor.dim()]) if tensor.dim() in formats else tensor


class Workload:
    """Training is a forward and a backward pass under autocast. Inference casts the weights."""

    def __init__(self, name: str, setting: Setting, stage: str | None, batch: int | None) -> None:
        torch.manual_seed(0)
        model = build(name, setting.device)
        if stage not in (None, model.stage):
            model = replace(model, shape=[1, *model.shape[1:]], stage=str(stage))
        self.stage, self._model, self._setting = model.stage, model, setting
        self.device = setting.device
        dtype = torch.float32 if self.stage == "training" else setting.dtype
        model.module.train(self.stage == "training").to(setting.device, dtype)
        for parameter in model.module.parameters():
            parameter.data = _in_layout(parameter.data, setting.layout)
        shape = [batch or model.shape[0], *model.shape[1:]]
        self._input = _in_layout(
            torch.randn(shape, dtype=dtype, device=setting.device), setting.layout
        )

    def resize(self, sides: list[int]) -> None:
        """Gives later steps an image of another size."""
        if len(sides) != self._input.dim() - 2:
            raise ValueError(f"the model takes {self._input.dim() - 2}-D input, expected images")
        image = self._input.new_empty([*self._input.shape[:2], *sides]).normal_()
        self._input = _in_layout(image, self._setting.layout)

    def step(self, backend: str | None = None) -> Step:
        """Each call returns the loss, or the output."""
        call: Any = (
            torch.compile(self._model.call, backend=backend) if backend else self._model.call
        )
        device, dtype = self._setting.device, self._setting.dtype

        def train() -> Tensor:
            self._model.module.zero_grad()
            # A step uses each weight once, so a cache of casts gains nothing. Graphs forbid it.
            with torch.autocast(device, dtype, dtype != torch.float32, cache_enabled=False):
                loss = call(self._input).float().square().mean()
            loss.backward()
            return loss.detach()

        def infer() -> Tensor:
            with torch.no_grad():
                return call(self._input)

        return train if self.stage == "training" else infer
