"""Strategies for sparse attention and FlashMLA's functions."""

import math
from dataclasses import replace

import torch
from hypothesis import strategies as st
from torch import bfloat16

from tests.contracts.properties import Extra, MlaAppend, MlaDecode, MlaPrefill, Sparse
from tests.contracts.properties.strategies.common import (
    FLOATS,
    FP8,
    case_fields,
    choice,
    counts,
    incoming_gradients,
    mostly,
    page_sizes,
    subsets,
)
from tests.ops.sparse.records import V4, V32


def _sparse_common(draw, scope, names):
    if scope.few_kernels:
        scope = replace(scope, targets=("gfx942", "gfx1151"))
    return case_fields(draw, scope, names, (bfloat16, *FLOATS))


def _listed(draw, scope, names):
    """The fields of `Listed`."""
    fields = _sparse_common(draw, scope, ("q", "k", "indices", "sinks", *names))
    size, value_size = draw(choice((576, 512), (512, 512), (192, 128)) | st.tuples(counts(576), counts(512)))
    group = draw(choice(1, 16, 64) | counts(140 if scope.is_gpu else 70))
    # In pairs of 16 rows and a key, for a head size of 576.
    pairs = (2**16 if scope.is_gpu else 2**9) / math.ceil(group / 16)
    batch, key_heads = draw(counts(9 if scope.is_gpu else 3)), draw(mostly(1, 2, 3))
    tokens = draw(counts(pairs / batch / key_heads / 64))
    topk = draw(counts(min(pairs / batch / key_heads / tokens, 2200)))
    sizes = {"batch": batch, "tokens": tokens, "keys": draw(counts(400)), "group": group, "topk": topk}
    sizes.update(size=size, value_size=value_size)
    if empty := draw(mostly(None, *sizes, odds=20)):
        sizes[empty] = 0
    return {
        **fields,
        **sizes,
        "key_heads": key_heads,
        "is_ragged": draw(mostly(True, False)),
        "out_of_range": draw(mostly(False, True)),
        "sinks": draw(mostly(None, *FLOATS, odds=1)),
        "spread": draw(mostly(1.0, 0.1, 2.0)),
        "scale": draw(mostly(None, 0.05, -0.1, 0.0)),
    }


@st.composite
def sparse(draw, scope):
    fields = _listed(draw, scope, ("v", "grad_out", "grad_lse"))
    names = ("q", "k", "v", "sinks")
    if not fields["out_of_range"]:
        fields.update(wanted=draw(st.just(names) | subsets(names)), incoming=draw(incoming_gradients))
    return Sparse(**fields, shares_values=draw(st.booleans()))


@st.composite
def mla_prefill(draw, scope):
    fields = _listed(draw, scope, ("lengths",))
    fields.update(batch=fields["batch"] * fields["tokens"], tokens=1, scale=draw(choice(0.04, -0.1, 0.0)))
    return MlaPrefill(**{**fields, "key_heads": 1}, has_lengths=draw(st.booleans()))


@st.composite
def mla_decode(draw, scope):
    tables = ("block_table", "cache_seqlens", "lengths", "extra_k", "extra_indices", "extra_lengths")
    fields = _listed(draw, scope, tables)
    page_size = choice(64, 1, 2, 3) | counts(70)
    if record := draw(choice(None, V32, V4)):
        fields.update(
            record=record, key_heads=1, codes=draw(choice(*FP8)), has_any_scales=draw(st.booleans())
        )
    if draw(choice(False, False, True)):
        fields.update(keys=fields["topk"], has_table=True, causal=draw(st.booleans()))
    else:
        extra = st.builds(Extra, counts(100, least=0), counts(70, least=0), page_size, choice(*FP8))
        fields.update(has_lengths=draw(st.booleans()), extra=draw(st.none() | extra))
    return MlaDecode(**fields, page_size=draw(page_size))


@st.composite
def mla_append(draw, scope):
    return MlaAppend(
        **_sparse_common(draw, scope, ("k", "k_cache", "slot_mapping")),
        tokens=draw(counts(4000 if scope.is_gpu else 30, least=0)),
        padding=draw(mostly(0, 1, 70)),
        record=draw(choice(V32, V4)),
        codes=draw(choice(*FP8)),
        spread=draw(mostly(1.0, 2**-12, 2.0**60)),
        page_size=draw(page_sizes),
        slot_dtype=draw(choice(torch.int64, torch.int32)),
    )
