"""The device, type and layout that both sides get."""

from dataclasses import dataclass

import torch

LAYOUTS = ["nchw", "nhwc"]
# Each type, and its bound on the relative error.
TYPES = {
    "f32": (torch.float32, 1e-5),
    "tf32": (torch.float32, 1e-3),
    "f16": (torch.float16, 1e-3),
    "bf16": (torch.bfloat16, 5e-3),
}


@dataclass(frozen=True)
class Setting:
    device: str
    type_name: str
    layout: str

    def __str__(self) -> str:
        return f"{self.type_name} {self.layout}"

    @property
    def dtype(self) -> torch.dtype:
        return TYPES[self.type_name][0]

    @property
    def error_bound(self) -> float:
        return TYPES[self.type_name][1]

    @property
    def allow_tf32(self) -> bool:
        return self.type_name == "tf32"

    def apply(self) -> None:
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = self.allow_tf32

    def random(self, shape: list[int]) -> torch.Tensor:
        if self.layout == "nchw":
            return torch.randn(shape, dtype=self.dtype, device=self.device)
        packed = torch.randn([shape[0], *shape[2:], shape[1]], dtype=self.dtype, device=self.device)
        return packed.movedim(-1, 1)
