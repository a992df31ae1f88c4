"""Trains one small denoising network twice, with and without Faltung, and compares the losses."""

import copy

import faltung.torch
import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
# TF32 rounds differently in each algorithm, which would hide a real difference.
torch.backends.cudnn.conv.fp32_precision = "ieee"


def train(model: nn.Module) -> torch.Tensor:
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    losses = []
    for _ in range(60):
        clean = nn.functional.interpolate(
            torch.randn(16, 1, 4, 4, device=device), size=32, mode="bicubic"
        )
        loss = nn.functional.mse_loss(model(clean + torch.randn_like(clean) / 2), clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


torch.manual_seed(0)
network = nn.Sequential(
    nn.Conv2d(1, 16, 3, stride=2, padding=1, padding_mode="reflect"),
    nn.GELU(),
    nn.Conv2d(16, 16, 5, padding="same", groups=16),
    nn.GELU(),
    nn.ConvTranspose2d(16, 1, 4, stride=2, padding=1),
).to(device)
plain = train(copy.deepcopy(network))
accelerated = train(faltung.torch.accelerate(network))

print("step  PyTorch   Faltung")
for step in range(0, len(plain), 10):
    print(f"{step:4}  {plain[step]:.6f}  {accelerated[step]:.6f}")
torch.testing.assert_close(accelerated, plain, rtol=1e-3, atol=0)
