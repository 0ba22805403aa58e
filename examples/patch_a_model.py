"""Trains a model from torch.nn for one step on hipattn's kernels, and shows which calls they took."""

import contextlib

import torch
from torch import nn

import hipattn

device = "cuda" if torch.cuda.is_available() else "cpu"
stem = nn.Sequential(nn.Conv2d(3, 16, 4, stride=4), nn.ReLU(), nn.Conv2d(16, 32, 1)).to(device)
encoder = nn.TransformerEncoderLayer(32, nhead=2, batch_first=True).to(device)
images = torch.randn(2, 3, 24, 24, device=device)

# With no GPU, the emulator runs the kernels of an MI300.
kernels = hipattn.testing.emulate("gfx942") if device == "cpu" else contextlib.nullcontext()
with kernels, hipattn.patch() as patch:
    encoder(stem(images).flatten(2).mT).square().mean().backward()

print(patch.report())
