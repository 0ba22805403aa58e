"""DeepSeek V3.2's fp8 records, made and read by torch alone, so that no kernel vouches for another."""

import math

import torch
from torch import Tensor

from hipattn._cli import calls

_CODES, _SCALES, _ROTARY = 512, 4, 64
_PART_BYTES = [_CODES, _SCALES * torch.float32.itemsize, _ROTARY * torch.bfloat16.itemsize]
BYTES = sum(_PART_BYTES)
# Powers of two, so that bfloat16 holds each value exactly.
_SCALE_CHOICES = [2**-2, 2**-3, 2**-4, 2**-5]


def random(randn: calls.Random, *size: int) -> Tensor:
    """uint8 `[*size, 656]`, whose keys are normal."""
    count = math.prod(size)
    chances = randn.chances(count, _SCALES)
    scales = chances.new_tensor(_SCALE_CHOICES)[(len(_SCALE_CHOICES) * chances).long()]
    values = randn(count, _SCALES, _CODES // _SCALES) / scales.bfloat16()[..., None]
    parts = values.flatten(1).to(torch.float8_e4m3fn), scales, randn(count, _ROTARY)
    return torch.cat([part.view(torch.uint8) for part in parts], 1).view(*size, BYTES)


def keys_of(records: Tensor) -> Tensor:
    """bfloat16 `[count, 576]`, of `[count, 656]`."""
    codes, scales, rotary = torch.split(records, _PART_BYTES, 1)
    values = codes.view(torch.float8_e4m3fn).bfloat16().view(len(records), _SCALES, -1)
    values *= scales.view(torch.float32).bfloat16()[..., None]
    return torch.cat([values.flatten(1), rotary.view(torch.bfloat16)], 1)
