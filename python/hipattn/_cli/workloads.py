"""The shapes that `bench` times."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import bfloat16, float8_e4m3fn, float16, float32

from hipattn._cli import fp8_records
from hipattn._cli.masks import Mask
from hipattn._cli.scoring import NO_WINDOW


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
    mask: Mask | None = None
    backward: bool = False
    wanted: str = "qkv"  # the gradients
    window: tuple[int, int] = NO_WINDOW
    softcap: float = 0.0
    alibi: bool = False
    dropout: float = 0.0

    @property
    def plain(self) -> "Attention":
        """The same shape without its options. It is causal if this is, by its flag or by its mask."""
        causal = self.causal or bool(self.mask and self.mask.is_causal)
        return replace(
            self, causal=causal, mask=None, window=NO_WINDOW, softcap=0.0, alibi=False, dropout=0.0
        )

    @property
    def flops(self) -> float:
        # Backward has five products to forward's two.
        return 4 * self.heads * self._visible_scores * self.size * (3.5 if self.backward else 1)

    @property
    def traffic(self) -> int:
        elements = 2 * self.batch * (self.heads * self.queries + self.key_heads * self.keys) * self.size
        mask_bytes = 0
        if self.mask:
            mask_bytes = math.prod(self.mask.shape(self.batch, self.heads, self.queries, self.keys))
            mask_bytes *= self.dtype.itemsize if self.mask.is_additive else 1
        # Backward reads the four tensors again, and reads or writes a gradient for each.
        return elements * (3 if self.backward else 1) * self.dtype.itemsize + mask_bytes

    @property
    def _visible_scores(self) -> float:
        """Of one head, through the batch. A random mask counts as its expected share."""
        positions = torch.arange(self.keys - self.queries, self.keys)[:, None]
        left, right = self.window[0], 0 if self.causal else self.window[1]
        first = (positions - (left if left >= 0 else self.keys)).clamp(min=0)
        end = (positions + 1 + (right if right >= 0 else self.queries)).clamp(max=self.keys)
        if self.mask:
            mask_first, mask_end = self.mask.bounds(self.batch, self.queries, self.keys)
            first, end = first.maximum(mask_first), end.minimum(mask_end)
        visible = int((end - first).clamp(min=0).expand(self.batch, 1, -1, 1).sum())
        return visible * self.mask.amount if self.mask and self.mask.is_random else visible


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
    topk: int = 0
    """The length of a list of dense keys, or 0 for the scores."""
    sorted: bool = True

    @property
    def flops(self) -> float:
        ends = ((self.pos0 + token + 1) // self.ratio for token in range(self.tokens))
        visible = sum(min(end, self.keys) for end in ends) if self.causal else self.tokens * self.keys
        return 2 * self.batch * visible * self.heads * self.size

    @property
    def traffic(self) -> int:
        operands = (self.tokens * self.heads + self.keys) * self.size * self.dtype.itemsize
        scales = self.keys if self.dtype == float8_e4m3fn else 0
        words = scales + self.tokens * (self.heads + (self.topk or self.keys))
        return self.batch * (operands + words * float32.itemsize)


@dataclass(frozen=True)
class Paged:
    """A server's step: causal attention from each sequence's newest tokens to its pages, which hold them."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    heads: int = 32
    key_heads: int = 8
    size: int = 128
    page_size: int = 16
    cache_dtype: torch.dtype = bfloat16
    """q is always bfloat16."""

    @property
    def flops(self) -> float:
        visible = sum(n * keys - n * (n - 1) // 2 for n, keys in zip(self.queries, self.keys, strict=True))
        return 4 * self.heads * visible * self.size

    @property
    def traffic(self) -> int:
        of_queries = sum(self.queries) * self.heads * bfloat16.itemsize
        of_cache = sum(self.keys) * self.key_heads * self.cache_dtype.itemsize
        return 2 * (of_queries + of_cache) * self.size


@dataclass(frozen=True)
class Sparse:
    """DeepSeek's attention in bfloat16. All heads share each key, whose first columns are its value."""

    function: Literal["flash_mla_with_kvcache", "flash_mla_sparse_fwd", "sparse_attention"]
    batch: int
    queries: int
    keys: int
    heads: int
    topk: int = 2048
    """The length of each token's random list, or 0 for a decode from all keys."""
    size: int = 576
    value_size: int = 512
    has_records: bool = False
    """The cache of a decode holds V3.2's fp8 records."""
    backward: bool = False

    @property
    def plain(self) -> "Sparse":
        return replace(self, backward=False)

    @property
    def flops(self) -> float:
        scores = self.batch * self.queries * self.heads * (self.topk or self.keys)
        return 2 * scores * (self.size + self.value_size) * (3.5 if self.backward else 1)

    @property
    def traffic(self) -> int:
        # A key counts once however many lists hold it, and not at all if none does.
        chance_of_no_list = (1 - self.topk / self.keys) ** self.queries if self.topk else 0
        key_bytes = fp8_records.BYTES if self.has_records else self.size * bfloat16.itemsize
        of_keys = round(self.keys * (1 - chance_of_no_list)) * key_bytes
        of_token = (
            self.heads * (self.size + self.value_size) * bfloat16.itemsize + self.topk * torch.int32.itemsize
        )
        return self.batch * (of_keys + self.queries * of_token) * (3 if self.backward else 1)


Workload = Attention | Conv | Indexer | Paged | Sparse
Row = tuple[str, str, Workload]
"""A group, a name and a shape."""

CUSTOM = "custom"  # the group of a user's own shape
ON_REQUEST = ("options", CUSTOM)
"""These groups run only when asked for, and so can afford peers that are slow to compile."""

_LLAMA = Attention(2, 32, 8, 4096, 4096, 128, causal=True)
_ODD_HEAD = Attention(4, 6, 6, 1024, 1024, 59, float16)
_VIT = Attention(64, 12, 12, 197, 197, 64, float16)
_CHUNK = Indexer(1, 2048, 33280, causal=True, ratio=4, pos0=131072)
_DECODE_BATCH = Indexer(32, 1, 32768)
_TOPK = {
    "topk-128k": Indexer(1, 1, 131072, topk=2048),
    "topk-batch": replace(_DECODE_BATCH, topk=2048),
    "topk-chunk": Indexer(1, 2048, 32768, topk=2048),
}
_RAGGED = tuple(250 + 126 * (27 * index % 64) for index in range(64))  # even steps up to 8,188, shuffled
_PAGED_DECODE = Paged((1,) * 64, _RAGGED)
_MLA_DECODE = Sparse("flash_mla_with_kvcache", 64, 1, 8192, 16, topk=0)
_SPARSE_PREFILL = Sparse("flash_mla_sparse_fwd", 1, 2048, 32768, 128)
_UNMASKED = Attention(4, 32, 8, 4096, 4096, 128)
_CAUSAL = replace(_UNMASKED, causal=True)
_BERT = Attention(32, 12, 12, 512, 512, 64)
_OPTIONS = {
    "plain-causal": _CAUSAL,
    "padded-causal": replace(_CAUSAL, mask=Mask("padding", 296 / 4096)),
    "causal-as-mask": replace(_UNMASKED, mask=Mask("causal")),
    "documents-as-mask": replace(_UNMASKED, mask=Mask("documents", 700)),
    "softcap": replace(_CAUSAL, softcap=50.0),
    "alibi": replace(_CAUSAL, alibi=True),
    "random-mask": replace(_UNMASKED, mask=Mask("random", 0.5)),
    "bert-plain": _BERT,
    "bert-padded": replace(_BERT, mask=Mask("padding", 212 / 512)),
    "bert-dropout": replace(_BERT, dropout=0.1),
    "t5-bias": replace(_BERT, mask=Mask("bias")),
    "block-sparse": Attention(1, 16, 16, 32768, 32768, 128, mask=Mask("blocks", 0.2)),
}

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
        "timm-2d-mask": Attention(1, 4, 4, 1536, 1536, 32, float32, "bhds", mask=Mask("shared-bias")),
        "timm-2d-bf16": Attention(16, 4, 4, 1536, 1536, 32, layout="bhds"),
    },
    "decode": {
        "gqa-decode": Attention(64, 8, 2, 1, 4096, 128),
        "decode-32k": Attention(1, 32, 8, 1, 32768, 128),
        "mqa-decode": Attention(8, 64, 1, 1, 8191, 128),
    },
    "serving": {
        "paged-decode": _PAGED_DECODE,
        "paged-skewed": Paged((1,) * 32, (60000, *(500,) * 31)),
        "paged-mixed": Paged((*(1,) * 63, 2048), (*_RAGGED[:63], 8192)),
        "paged-speculative": replace(_PAGED_DECODE, queries=(4,) * 64),
        "paged-d256-64k": Paged((1, 1), (65536, 65536), 16, 4, 256, page_size=784),
        "paged-size-1": replace(_PAGED_DECODE, page_size=1),
        "paged-size-256": replace(_PAGED_DECODE, page_size=256),
        "paged-fp8": replace(_PAGED_DECODE, cache_dtype=float8_e4m3fn),
    },
    "sparse": {
        "mla-decode-h16": _MLA_DECODE,
        "mla-decode-h128": replace(_MLA_DECODE, heads=128),
        "sparse-decode-h64": Sparse("flash_mla_with_kvcache", 8, 1, 32768, 64, has_records=True),
        "sparse-decode-h128": Sparse("flash_mla_with_kvcache", 64, 2, 8192, 128, has_records=True),
        "sparse-prefill-h16": replace(_SPARSE_PREFILL, queries=4096, heads=16),
        "sparse-prefill-h128": _SPARSE_PREFILL,
        "sparse-prefill-v4": Sparse("flash_mla_sparse_fwd", 1, 4096, 8192, 64, topk=640, size=512),
        "train-sparse-h128": replace(_SPARSE_PREFILL, function="sparse_attention", backward=True),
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
    "indexer-topk": {
        **_TOPK,
        **{f"{name}-unsorted": replace(shape, sorted=False) for name, shape in _TOPK.items()},
    },
    "options": {
        **_OPTIONS,
        **{f"train-{name}": replace(shape, backward=True) for name, shape in _OPTIONS.items()},
    },
}


def names() -> list[str]:
    return [*GROUPS, *(name for group in GROUPS.values() for name in group)]


def select(wanted: Sequence[str]) -> list[Row]:
    """Each workload that is named or in a named group. No names select all but those on request."""
    wanted = wanted or [group for group in GROUPS if group not in ON_REQUEST]
    return [
        (group, name, workload)
        for group, members in GROUPS.items()
        for name, workload in members.items()
        if group in wanted or name in wanted
    ]
