"""Dropout's masks in torch ops. They are those of the kernels: see csrc/hip/attention/dropout.h."""

import ctypes
import math

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
_DRAWS = 1 << 16
_KEYS_IN_BLOCK = 8

Words = tuple[Tensor, Tensor, Tensor, Tensor]


def philox(counter: Words, key: tuple[Tensor, Tensor]) -> Words:
    """Philox4x32-10, on int64 tensors of 32-bit words."""
    (a, b, c, d), (low, high) = counter, key
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (
            (second >> 32 ^ b ^ low) & _WORD,
            second & _WORD,
            (first >> 32 ^ d ^ high) & _WORD,
            first & _WORD,
        )
        low, high = low + 0x9E3779B9, high + 0xBB67AE85
    return a, b, c, d


def factors(p: float, seed: Tensor, heads: Tensor, queries: Tensor, keys: int, dtype: torch.dtype) -> Tensor:
    """`[*heads.shape, len(queries), keys]`: 0 or 1 / (1 - p). `heads` are numbered through the batch."""
    p = ctypes.c_float(p).value
    blocks = torch.arange(-(-keys // _KEYS_IN_BLOCK), device=seed.device)
    counter = (blocks, queries[:, None], heads[..., None, None] & _WORD, seed[1] & _WORD)
    words = philox(counter, (seed[0], seed[0] >> 32))
    threshold = math.floor(p * _DRAWS + 0.5)
    kept = torch.stack([(word >> shift) % _DRAWS >= threshold for word in words for shift in (0, 16)], -1)
    return kept.flatten(-2)[..., :keys].to(dtype) * (1 / (1 - p) if p < 1 else 0)
