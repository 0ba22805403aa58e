"""Dropout's masks in torch ops. They are those of the kernels: see csrc/hip/attention/dropout.h."""

import ctypes

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
_GOLDEN_RATIO = 0x9E3779B9


def avalanche(word: Tensor) -> Tensor:
    """MurmurHash3's finalizer, on the low 32 bits of an int64 tensor."""
    word = word & _WORD
    word = (word ^ word >> 16) * 0x85EBCA6B & _WORD
    word = (word ^ word >> 13) * 0xC2B2AE35 & _WORD
    return word ^ word >> 16


def factors(p: float, seed: Tensor, heads: Tensor, queries: Tensor, keys: int, dtype: torch.dtype) -> Tensor:
    """`[*heads.shape, len(queries), keys]`: 0 or 1 / (1 - p). `heads` are numbered through the batch."""
    p = ctypes.c_float(p).value
    of_keys = avalanche(seed[0] ^ avalanche(seed[1] + _GOLDEN_RATIO))
    of_queries = avalanche((seed[0] >> 32) + of_keys)
    key_words = avalanche(torch.arange(keys, device=seed.device) * _GOLDEN_RATIO + of_keys) | 1
    query_words = avalanche(avalanche(queries + of_queries) ^ avalanche(heads[..., None] ^ of_keys)) | 1
    kept = (query_words[..., None] * key_words & _WORD) > int(p * _WORD)
    return kept.to(dtype) * (1 / (1 - p) if p < 1 else 0)
