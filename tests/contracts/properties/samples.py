"""One case of each form of each op, whose lengths fill no tile. Tests change them to meet a fault."""

from dataclasses import replace

import torch

from tests.contracts.properties import (
    Attention,
    Conv1x1,
    Extra,
    Fp8,
    Indexer,
    KvCache,
    Mask,
    Merge,
    MlaAppend,
    MlaDecode,
    MlaPrefill,
    PagedIndexer,
    PagedVarlen,
    Rotary,
    Sdpa,
    SlotAppend,
    Sparse,
    TrainedIndexer,
    Varlen,
)
from tests.contracts.properties.merge import PARTS
from tests.ops.sparse.records import FNUZ, V4

_HEADS = {"batch": 2, "queries": 19, "keys": 83, "key_heads": 2, "group": 2, "size": 64, "value_size": 64}
_TRAINED = {"wanted": ("q", "k", "v", "mask", "sinks"), "incoming": ("out", "lse")}
_BIASED = {"slopes": 2, "sinks": torch.float32}
_PACKED = {"is_ragged": False, "margins": (1, 2)}
_APPENDS = {"new": 19, "rotary_pairs": 16, "spare_rows": 1}
_SCORES = {"batch": 2, "tokens": 3, "keys": 131, "heads": 5, "size": 128, "has_key_scales": True, "topk": 40}
_IMAGES = {
    "batch": 2,
    "channels": 72,
    "height": 5,
    "width": 8,
    "has_bias": True,
    "wanted": ("x", "weight", "bias"),
}
_SLOTS = {"tokens": 19, "padding": 2, "key_heads": 2, "size": 64, "value_size": 40, "page_size": 5}
_STEP = {"batch": 3, "keys": 301, "page_size": 3, "decode_share": 0.5, "has_out": True}
_ROWS = {"queries": 19, "heads": 3, "size": 72}
_PARTS = {**_ROWS, "spread": 3.0, "empty_share": 0.2}
_LISTS = {"batch": 2, "tokens": 2, "keys": 43, "group": 3, "topk": 37, "sinks": torch.float32}
_NARROW = {"key_heads": 2, "size": 72, "value_size": 40}
_LATENT = {"size": 576, "value_size": 512}
_FILLS_DEVICE = {"compute_units": 1, "batch": 1, "queries": 125, "keys": 170, "key_heads": 1}
# A GPU's compute units can't be made fewer, so these calls grow. On Hopper they take its own kernels.
_ON_GPU = {
    "tall-attention": {"batch": 2, "key_heads": 48},
    "tall-varlen": {"batch": 3, "queries": 413, "keys": 811, "key_heads": 8},
    "large-conv1x1": {"batch": 231},
    "paged-indexer": {"heads": 35},
}

ATTENTION = {
    "attention": (Attention, {**_HEADS, **_TRAINED, **_BIASED, "mask": Mask(torch.float16), "padded": "qk"}),
    "tall-attention": (Attention, {**_HEADS, **_TRAINED, **_FILLS_DEVICE}),
    "sdpa": (Sdpa, {**_HEADS, **_TRAINED, "outer": (2,), "key_heads": 1, "mask": Mask(rank=3)}),
    "varlen": (Varlen, {**_HEADS, **_TRAINED, **_BIASED, **_PACKED}),
    "tall-varlen": (Varlen, {**_HEADS, **_TRAINED, **_FILLS_DEVICE, **_PACKED}),
    "paged-varlen": (
        PagedVarlen,
        {**_HEADS, "is_ragged": False, "has_key_offsets": True, "decode_share": 0.5},
    ),
    "kv-cache": (KvCache, {**_HEADS, **_APPENDS, **_BIASED, "is_indexed": True, "has_left_padding": True}),
    "paged-kv-cache": (KvCache, {**_HEADS, **_APPENDS, "page_size": 16, "splits": 2, "interleaved": False}),
}
CONV1X1 = {
    "conv1x1": (Conv1x1, {**_IMAGES, "filters": 41}),
    "large-conv1x1": (Conv1x1, {**_IMAGES, "filters": 136, "compute_units": 1}),
}
INDEXER = {
    "indexer": (Indexer, {**_SCORES, "dtype": torch.bfloat16, "heads": 35, "bounds": ("k_start", "k_end")}),
    "paged-indexer": (PagedIndexer, {**_SCORES, "dtype": torch.bfloat16, "page_size": 16}),
    "packed-indexer": (
        PagedIndexer,
        {**_SCORES, "dtype": torch.float8_e4m3fn, "page_size": 16, "packing": 0, "use_fast_accum": True},
    ),
    "shuffled-indexer": (
        PagedIndexer,
        {**_SCORES, "dtype": torch.float8_e4m3fn, "page_size": 32, "packing": 0, "shuffled": True},
    ),
    "trained-indexer": (
        TrainedIndexer,
        {**_SCORES, "heads": 35, "topk": None, "bounds": ("k_start", "k_end")},
    ),
    "sparse-indexer": (TrainedIndexer, {**_SCORES, "heads": 35}),
}
MERGE = {
    "merge": (Merge, {**_PARTS, "batch": 2, "wanted": PARTS}),
    "merge-in-place": (Merge, {**_PARTS, "batch": None, "into": "out_a"}),
}
ROTARY = {
    "rotary": (Rotary, {**_ROWS, "batch": 2, "pairs": 8, "first": torch.int32, "wanted": ("x",)}),
    "rotary-in-place": (
        Rotary,
        {**_ROWS, "batch": 3, "is_packed": True, "interleaved": True, "inplace": True},
    ),
}
SERVING = {
    "fp8-varlen": (PagedVarlen, {**_HEADS, **_PACKED, **_STEP, "fp8": Fp8(v_descale="heads")}),
    "slot-append": (SlotAppend, _SLOTS),
    "fp8-slot-append": (SlotAppend, {**_SLOTS, "fp8": Fp8(torch.float8_e4m3fnuz, k_descale="scalar")}),
}
ONLY_FP8 = ("packed-indexer", "shuffled-indexer")
SPARSE = {
    "sparse": (Sparse, {**_LISTS, **_TRAINED, **_NARROW}),
    "latent-sparse": (
        Sparse,
        {**_LISTS, **_TRAINED, **_LATENT, "batch": 1, "group": 35, "shares_values": True},
    ),
    "mla-prefill": (
        MlaPrefill,
        {"batch": 3, "keys": 43, "group": 3, "topk": 37, **_NARROW, "key_heads": 1, "has_lengths": True},
    ),
    "mla-decode": (
        MlaDecode,
        {**_LISTS, **_NARROW, "has_table": True, "keys": 140, "page_size": 5, "causal": True},
    ),
    "fp8-mla-decode": (
        MlaDecode,
        {
            **_LISTS,
            "record": V4,
            "value_size": 512,
            "page_size": 5,
            "has_lengths": True,
            "extra": Extra(9, 7, 2, FNUZ),
        },
    ),
}
RECORDS = {"fp8-mla-append": (MlaAppend, {"tokens": 7, "padding": 2, "record": V4, "page_size": 3})}
WITH_PRODUCTS = {**ATTENTION, **CONV1X1, **INDEXER, **SPARSE}
ALL = {**WITH_PRODUCTS, **MERGE, **ROTARY, **SERVING, **RECORDS}


def sample(op, backend, **changes):
    """Changes to fields that the op lacks are left out."""
    kind, fields = ALL[op]
    if backend.is_gpu:
        fields = {**fields, **_ON_GPU.get(op, {})}
    own = {name: value for name, value in changes.items() if name in kind.__dataclass_fields__}
    return kind(**{"target": backend.name, "seed": 3, **fields, **own})


def with_layout(case, layout, names=None):
    """By default, every tensor takes it."""
    return replace(case, layouts=dict.fromkeys(names or case.draw_values().tensors, layout))


def with_values(case, change):
    """`change(tensors)` rewrites the random values in place."""

    class Changed(type(case)):
        def fill(self, values):
            super().fill(values)
            change(values.tensors)

    return Changed(**vars(case))
