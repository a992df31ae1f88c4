"""Classifies an image with a pretrained ResNet-18, with and without Faltung.

Needs timm, and downloads the weights from Hugging Face on first use.
"""

import argparse

import faltung.torch
import timm
import torch
from PIL import Image

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image")
image = Image.open(parser.parse_args().image).convert("RGB")

device = "cuda" if torch.cuda.is_available() else "cpu"
# TF32 rounds differently in each algorithm, which would hide a real difference.
torch.backends.cudnn.conv.fp32_precision = "ieee"
model = timm.create_model("resnet18.a1_in1k", pretrained=True).to(device).eval()
prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
batch = prepare(image).unsqueeze(0).to(device)

with torch.no_grad():
    plain = model(batch)[0]
    accelerated = faltung.torch.accelerate(model)(batch)[0]

torch.testing.assert_close(accelerated, plain, rtol=0, atol=1e-3)
print(timm.data.ImageNetInfo().index_to_description(int(accelerated.argmax())))
print(f"The logits differ by at most {(accelerated - plain).abs().max():.1e}")
