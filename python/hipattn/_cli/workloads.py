"""The shapes that `bench` times."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import bfloat16, float8_e4m3fn, float16, float32


@dataclass(frozen=True)
class Attention:
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    size: int
    dtype: torch.dtype = bfloat16
    layout: str = "bshd"
    """The order in memory of batch, sequence, head and the head's elements."""
    causal: bool = False
    mask: bool = False
    backward: bool = False
    wanted: str = "qkv"  # the gradients

    @property
    def flops(self) -> float:
        first_row = self.keys - self.queries + 1
        visible = sum(range(max(first_row, 0), self.keys + 1)) if self.causal else self.queries * self.keys
        # Backward has five products to forward's two.
        return 4 * self.batch * self.heads * visible * self.size * (3.5 if self.backward else 1)

    @property
    def traffic(self) -> int:
        elements = 2 * self.batch * (self.heads * self.queries + self.key_heads * self.keys) * self.size
        mask = self.queries * self.keys if self.mask else 0
        # Backward reads the four tensors again, and reads or writes a gradient for each.
        return (elements * (3 if self.backward else 1) + mask) * self.dtype.itemsize


@dataclass(frozen=True)
class Conv:
    batch: int
    channels: int
    height: int
    width: int
    filters: int
    layout: str = "nchw"
    dtype: torch.dtype = bfloat16
    stride: int = 1

    @property
    def pixels(self) -> int:
        return self.batch * -(-self.height // self.stride) * -(-self.width // self.stride)

    @property
    def flops(self) -> float:
        return 2 * self.pixels * self.channels * self.filters

    @property
    def traffic(self) -> int:
        elements = self.pixels * (self.channels + self.filters) + self.channels * self.filters
        return elements * self.dtype.itemsize


@dataclass(frozen=True)
class Indexer:
    batch: int
    tokens: int
    keys: int
    causal: bool = False
    ratio: int = 1
    pos0: int = 0
    dtype: torch.dtype = bfloat16
    heads: int = 64
    size: int = 128
    page_size: int = 0
    """Of a packed fp8 cache, or 0 for dense keys."""

    @property
    def flops(self) -> float:
        ends = ((self.pos0 + token + 1) // self.ratio for token in range(self.tokens))
        visible = sum(min(end, self.keys) for end in ends) if self.causal else self.tokens * self.keys
        return 2 * self.batch * visible * self.heads * self.size

    @property
    def traffic(self) -> int:
        operands = (self.tokens * self.heads + self.keys) * self.size * self.dtype.itemsize
        scales = self.keys if self.dtype == float8_e4m3fn else 0
        return self.batch * (operands + (scales + self.tokens * (self.heads + self.keys)) * float32.itemsize)


Workload = Attention | Conv | Indexer

_LLAMA = Attention(2, 32, 8, 4096, 4096, 128, causal=True)
_ODD_HEAD = Attention(4, 6, 6, 1024, 1024, 59, float16)
_VIT = Attention(64, 12, 12, 197, 197, 64, float16)
_CHUNK = Indexer(1, 2048, 33280, causal=True, ratio=4, pos0=131072)
_DECODE_BATCH = Indexer(32, 1, 32768)

GROUPS: dict[str, dict[str, Workload]] = {
    "prefill": {
        "long-32k": Attention(1, 16, 16, 32768, 32768, 128, layout="bhsd"),
        "video-29760": Attention(2, 5, 5, 29760, 29760, 128, layout="sbhd"),
        "llama-4k": _LLAMA,
        "llama-4k+1": replace(_LLAMA, queries=4097, keys=4097),
        "sdxl-self": Attention(2, 10, 10, 4096, 4096, 64, float16),
        "gemma-d256": Attention(2, 8, 4, 4096, 4096, 256, causal=True),
    },
    "ragged": {
        "tail-4x656": Attention(5, 2, 2, 4, 656, 128),
        "odd-d59": _ODD_HEAD,
        "vit-197": _VIT,
        "sdxl-cross": Attention(2, 10, 10, 4096, 77, 64, float16),
        "timm-2d-mask": Attention(1, 4, 4, 1536, 1536, 32, float32, "bhds", mask=True),
        "timm-2d-bf16": Attention(16, 4, 4, 1536, 1536, 32, layout="bhds"),
    },
    "decode": {
        "gqa-decode": Attention(64, 8, 2, 1, 4096, 128),
        "decode-32k": Attention(1, 32, 8, 1, 32768, 128),
        "mqa-decode": Attention(8, 64, 1, 1, 8191, 128),
    },
    "backward": {
        "train-llama-4k": replace(_LLAMA, backward=True),
        "train-d59": replace(_ODD_HEAD, backward=True),
        "train-vit-197": replace(_VIT, backward=True),
    },
    "wide-heads": {
        "vae-d512": Attention(1, 1, 1, 16384, 16384, 512),
        "train-gemma-d256": Attention(2, 16, 8, 4096, 4096, 256, causal=True, backward=True),
    },
    "conv-dense": {
        "r50-56-nchw": Conv(64, 256, 56, 56, 64),
        "r50-14-nchw": Conv(64, 1024, 14, 14, 256),
        "r50-7-nchw": Conv(64, 512, 7, 7, 2048),
        "r50-28-nhwc": Conv(64, 128, 28, 28, 512, "nhwc"),
        "r50-14-nhwc": Conv(64, 1024, 14, 14, 256, "nhwc"),
        "timm-proj": Conv(1, 128, 32, 48, 128, "nhwc", float32),
    },
    "conv-strided": {
        "channel-slice": Conv(64, 128, 56, 56, 128, "channel-slice"),
        "crop": Conv(64, 256, 54, 54, 64, "crop"),
        "hw-transposed": Conv(64, 256, 28, 28, 128, "hw-transposed"),
        "downsample": Conv(64, 256, 56, 56, 512, stride=2),
    },
    "indexer": {
        "prefill-8k": Indexer(1, 8192, 2048, causal=True, ratio=4),
        "chunk-at-128k": _CHUNK,
        "chunk-fp32": Indexer(1, 2048, 8704, causal=True, ratio=4, pos0=32768, dtype=float32),
        "dense-4k": Indexer(1, 4096, 4096, causal=True),
    },
    "indexer-decode": {
        "decode-1m": Indexer(1, 1, 262144),
        "decode-batch": _DECODE_BATCH,
    },
    "indexer-fp8": {
        "chunk-fp8": replace(_CHUNK, dtype=float8_e4m3fn),
        "decode-fp8": replace(_DECODE_BATCH, dtype=float8_e4m3fn),
        "decode-paged-fp8": replace(_DECODE_BATCH, dtype=float8_e4m3fn, page_size=64),
    },
}


def names() -> list[str]:
    return [*GROUPS, *(name for group in GROUPS.values() for name in group)]


def select(wanted: Sequence[str]) -> list[tuple[str, str, Workload]]:
    """The group, name and shape of each workload that is named or in a named group. No names select all."""
    return [
        (group, name, workload)
        for group, members in GROUPS.items()
        for name, workload in members.items()
        if not wanted or group in wanted or name in wanted
    ]
