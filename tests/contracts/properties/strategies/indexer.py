"""Strategies for the indexer."""

import math

import torch
from hypothesis import strategies as st
from torch import bfloat16, float16, float32

from hipattn import _C
from tests.contracts.properties import Indexer, PagedIndexer
from tests.contracts.properties.indexer_training import OPERANDS, TrainedIndexer
from tests.contracts.properties.strategies.common import (
    FLOATS,
    FP8,
    case_fields,
    choice,
    counts,
    head_sizes,
    mostly,
    subsets,
)


def _indexer(draw, scope, names):
    fields = case_fields(
        draw, scope, ("q", "k", "weights", "k_scale", *names), (bfloat16, float16, float32, *FP8)
    )
    dtype = fields["dtype"]
    fields["round_to_half"] = dtype == float32 and draw(st.booleans())
    fields["use_fast_accum"] = scope.is_gpu and dtype in FP8 and draw(st.booleans())
    if scope.is_gpu and (dtype != float32 or fields["round_to_half"]) and draw(mostly(False, True)):
        fields["path"] = "rocwmma" if _C.gpu_device(torch.cuda.current_device())["has_rocwmma"] else "auto"
    size = 128 if scope.few_kernels else draw(head_sizes(scope, 256))
    heads = draw(choice(64, 32, draw(counts(70)), draw(counts(140))))
    # In scores of 64 heads.
    scores = (2**17 if scope.is_gpu else 2**11) / math.ceil(heads / 64)
    batch = draw(counts(3))
    tokens = draw(counts(scores / batch / 128))
    keys = draw(counts(scores / batch / tokens * 2))
    if scope.is_gpu and draw(mostly(False, True)):
        # More tiles than the GPU runs at once, so that a workgroup takes several tokens.
        tokens = draw(st.integers(300, 1200)) // batch
        keys = draw(counts(2 * scores / batch / tokens))
    elif heads <= 64 and draw(mostly(False, True, odds=3 if scope.is_gpu else 30)):
        # A row that top-k shares among workgroups.
        batch, tokens = 1, draw(counts(4 if scope.is_gpu else 1))
        keys = draw(st.integers(2**15, 2**18 if scope.is_gpu else 2**15 + 99))
    sizes = {"batch": batch, "tokens": tokens, "keys": keys, "heads": heads, "size": size}
    if empty := draw(mostly(None, *sizes, odds=20)):
        sizes[empty] = 0
    return {
        **fields,
        **sizes,
        "key_dtype": draw(choice(None, None, *FP8)) if dtype in FP8 else None,
        "weight_dtype": draw(choice(float32, *FLOATS, dtype)),
        "spread": draw(mostly(1.0, 30.0, 1.0 if dtype in FP8 else 300.0)),
        "scale": draw(choice(1.0, 1.0, 0.011, 0.011, -3.0, 0.0)),
        "has_key_scales": draw(st.booleans()),
        "out_of_range": draw(mostly(False, True)),
        "topk": draw(st.none() | counts(keys + 70, least=0)),
        "sorts": draw(st.booleans()),
    }


@st.composite
def indexer(draw, scope):
    fields = _indexer(draw, scope, ("k_start", "k_end"))
    if draw(st.booleans()):
        ratio = draw(choice(1, 1, 4, 7))
        last = max(fields["keys"] * ratio - fields["tokens"], 0)
        pos0 = draw(choice(0, last, last, draw(st.integers(-3, last + 3)), 2**40))
        fields.update(causal=True, pos0=pos0, ratio=ratio)
    return Indexer(**fields, bounds=draw(choice((), (), ("k_end",), ("k_start",), ("k_start", "k_end"))))


@st.composite
def paged_indexer(draw, scope):
    fields = _indexer(draw, scope, ("k_cache", "block_table", "seqlens_k"))
    if fields["dtype"] in FP8 and draw(st.booleans()):
        fields.update(
            packing=draw(choice(0, 0, 0, 4, 12, 1)), has_key_scales=True, has_whole_pages=draw(st.booleans())
        )
        # Hopper's fp8 units take only some layouts of a packed cache.
        fields["repeats_dense"] &= not fields["use_fast_accum"]
    return PagedIndexer(
        **fields,
        page_size=draw(choice(1, 2, 3, 16, 24, 64, 64, 784, draw(counts(300)))),
        shuffled=fields["dtype"] in FP8 and draw(mostly(False, True, odds=2)),
        has_token_lengths=draw(st.booleans()),
        max_keys=draw(mostly(None, draw(counts(fields["keys"] + 300, least=0)))),
    )


@st.composite
def trained_indexer(draw, scope):
    fields = case_fields(draw, scope, (*OPERANDS, "k_scale", "k_start", "k_end", "indices", "grad_scores"))
    heads = draw(choice(64, 32, draw(counts(70)), draw(counts(140))))
    # In scores of 64 heads.
    scores = (2**17 if scope.is_gpu else 2**10) / math.ceil(heads / 64)
    batch = draw(counts(3))
    tokens = draw(counts(scores / batch / 128))
    keys, topk = (draw(counts(scores / batch / tokens)) for _ in range(2))
    sizes = {"batch": batch, "tokens": tokens, "keys": keys, "heads": heads}
    sizes["size"] = draw(head_sizes(scope, 256))
    if draw(st.booleans()):
        sizes["topk"] = topk
    if empty := draw(mostly(None, *sizes, odds=20)):
        sizes[empty] = 0
    ratio = draw(choice(1, 1, 4))
    return TrainedIndexer(
        **fields,
        **sizes,
        weight_dtype=draw(choice(float32, float32, bfloat16)),
        scale=draw(choice(1.0, 0.011, -0.3)),
        has_key_scales=draw(st.booleans()),
        out_of_range=draw(mostly(False, True)),
        causal=draw(st.booleans()),
        pos0=draw(choice(0, max(keys * ratio - tokens, 0), draw(st.integers(-3, keys)))),
        ratio=ratio,
        bounds=draw(subsets(("k_start", "k_end"))),
        wanted=draw(st.just(OPERANDS) | subsets(OPERANDS)),
    )
