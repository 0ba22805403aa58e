"""Strategies for attention: dense, packed and on a KV cache."""

import math

import torch
from hypothesis import strategies as st
from torch import float16, float32

from tests.contracts.properties import (
    Attention,
    BlockMask,
    Fp8,
    KvCache,
    Mask,
    PagedVarlen,
    Sdpa,
    SlotAppend,
    Varlen,
)
from tests.contracts.properties.fp8 import DESCALE_SHAPES
from tests.contracts.properties.strategies.common import (
    DIMS,
    FLOATS,
    FP8,
    case_fields,
    choice,
    counts,
    gradient_fields,
    head_sizes,
    incoming_gradients,
    mostly,
    page_sizes,
)
from tests.ops.attention.mask_helpers import STRUCTURES


def _attention_sizes(draw, scope, fills_device, copies):
    # Hopper's backward takes head sizes up to 128, and the taller kernels up to 256.
    size = draw(head_sizes(scope, draw(choice(128, 128, 256, 512)) if fills_device else 512))
    value_size = size if draw(mostly(True, False, odds=2)) else draw(head_sizes(scope, max(size, 64)))
    if draw(st.booleans()):
        size, value_size = value_size, size
    group = draw(choice(1, 1, 1, 2, 3, 4, 8, 17))
    width = max(size, value_size, 64)
    if fills_device:
        # Enough well-filled tiles of rows for the taller kernels, and on a GPU for Hopper's.
        rows = draw(st.integers(160, 520 if scope.is_gpu else 260))
        batch = draw(st.integers(1, 6 if scope.is_gpu else max(2 // copies, 1)))
        key_heads = -(-draw(st.integers(36, 80)) // (batch * copies)) if scope.is_gpu else 1
        queries = -(-rows // group)
        keys = draw(mostly(draw(st.integers(80, 400 if scope.is_gpu else 140)), draw(counts(140)), odds=2))
    else:
        # In pairs of 64 rows and 32 keys, for a head size of 64. The emulator takes about 1 ms for each.
        tiles = (4000 if scope.is_gpu else 60) * 64 / width / copies
        batch = draw(counts(min(tiles, 40 if scope.is_gpu else 3)))
        key_heads = draw(counts(min(tiles / batch, 8 if scope.is_gpu else 3)))
        tiles /= batch * key_heads
        queries = draw(counts(64 * min(tiles / 2, 24) / group))
        keys = draw(counts(32 * min(tiles / math.ceil(queries * group / 64), 200)))
    sizes = {"batch": batch, "queries": queries, "keys": keys, "key_heads": key_heads, "group": group}
    return {**sizes, "size": size, "value_size": value_size}


def _attention(draw, scope, names, may_be_empty=("batch", "queries", "keys", "size", "value_size"), copies=1):
    """The fields that all attention has, and whether to leave out what only the general kernels do."""
    fills_device = draw(choice(False, False, True))
    has_no_options = draw(choice(True, True, True, False) if fills_device else choice(True, False, False))
    fields = case_fields(draw, scope, ("q", "k", "v", *names), (*FLOATS[:2], *FLOATS))
    fields.update(_attention_sizes(draw, scope, fills_device, copies), causal=draw(st.booleans()))
    if fills_device and fields["compute_units"] == 0 and fields["target"] not in ("gpu", "cpu"):
        fields["compute_units"] = 1
    if empty := draw(mostly(None, *may_be_empty, odds=20)):
        fields[empty] = 0
    # The last gives logits of 1e9, or in float16 past 65,504.
    fields["spread"] = draw(choice(1, 1, 1, 1, 1, 0.1, 2, 4, 4, 256 if fields["dtype"] == float16 else 2**15))
    fields["scale"] = draw(mostly(None, 0.05, 0.3, *() if has_no_options else (-0.1, 0.0)))
    return fields, has_no_options


def _score_rules(draw, fields, has_no_options):
    side = st.just(-1) | counts(fields["keys"] + 2, least=0) | st.just(2**40)
    fields["window"] = (draw(side), draw(side)) if draw(mostly(False, True, odds=2)) else (-1, -1)
    fields["sinks"] = draw(mostly(None, *FLOATS))
    if not has_no_options:
        fields.update(softcap=draw(mostly(0.0, 1.5, 30.0)), slopes=draw(mostly(0, 1, 2)))


_dropout = mostly(0.0, 0.1, 0.1, 0.5, 0.9, 1.0)


@st.composite
def _mask(draw, q_dtype, most_dims=4):
    if draw(choice(True, False, False)):
        return None
    structure = draw(choice(*STRUCTURES)) if draw(st.booleans()) else None
    dtype = draw(choice(torch.bool, torch.bool, *((q_dtype, float32) if structure else FLOATS)))
    hidings = ("-inf", "-inf", "min") if structure else ("0", "0", "-inf", "-inf", "min", "-1e4")
    return Mask(
        dtype,
        draw(choice(most_dims, *range(1, most_dims + 1))),
        tuple(dim for dim in range(-most_dims, 0) if draw(mostly(False, True))),
        "0" if dtype == torch.bool else draw(choice(*hidings)),
        structure,
    )


@st.composite
def _block_mask(draw: st.DrawFn) -> BlockMask | None:
    if draw(choice(True, True, False)):
        return None
    whole = choice(64, 64, 128, 192)
    side = whole if draw(st.booleans()) else whole | counts(300) | choice(1, 2**31, 2**63 - 1)
    return BlockMask(
        (draw(side), draw(side)),
        draw(choice(4, 4, 4, 3, 2, 1)),
        tuple(dim for dim in DIMS if draw(mostly(False, True))),
        draw(choice(0.0, -1.0, 0.8)),
    )


@st.composite
def attention(draw, scope):
    names = ("mask", "block_mask", "grad_out", "grad_lse", "seqlens_q", "seqlens_k", "alibi_slopes", "sinks")
    fields, has_no_options = _attention(draw, scope, names)
    _score_rules(draw, fields, has_no_options)
    if not has_no_options:
        fields["dropout"] = draw(_dropout)
    # Most models pass a mask and nothing else.
    if not has_no_options or draw(st.booleans()):
        fields.update(mask=draw(_mask(fields["dtype"])), block_mask=draw(_block_mask()))
    # torch's gradient of logsumexp is wrong where the logits are so large that they absorb log(keys).
    is_lse_lost = fields.get("mask") and fields["mask"].hiding == "min"
    return Attention(
        **fields,
        **gradient_fields(draw, ("q", "k", "v", "mask", "sinks")),
        incoming=("out",) if is_lse_lost else draw(incoming_gradients),
        top_left=draw(mostly(False, True)),
        padded=draw(mostly("", "k", "q", "qk", odds=1)),
        out_of_range=draw(mostly(False, True)),
    )


@st.composite
def sdpa(draw, scope):
    outer = draw(choice((), (), (2,), (2,), (3,), (2, 2)))
    fields, has_no_options = _attention(draw, scope, ("mask", "grad_out"), copies=math.prod(outer))
    if not has_no_options:
        fields.update(mask=draw(_mask(fields["dtype"], 4 + len(outer))), dropout=draw(_dropout))
    shared = tuple(
        (name, dim)
        for name in "qkv"
        for dim in range(-1 - len(outer), 0)
        if draw(mostly(False, True, odds=5))
    )
    return Sdpa(**fields, **gradient_fields(draw, ("q", "k", "v", "mask")), outer=outer, shared=shared)


_SERVING_TENSORS = ("out", "k_descale", "v_descale")
_splits = choice(0, 0, 0, 0, 1, 1, 2, 7, 19)


def _packing(draw):
    margins = (draw(mostly(0, 1, 70)), draw(mostly(0, 1, 70)))
    return {"is_ragged": draw(mostly(True, False)), "margins": margins}


def _fp8(draw, dtype):
    if dtype == float32 or not draw(st.booleans()):
        return None
    shapes = choice(*DESCALE_SHAPES)
    return Fp8(draw(choice(*FP8)), draw(shapes), draw(shapes), draw(mostly(16.0, 0.05, 200.0)))


def _serving(draw, fields):
    return {
        "fp8": _fp8(draw, fields["dtype"]),
        "has_out": draw(st.booleans()),
        "splits": draw(_splits),
        "out_of_range": draw(mostly(False, True)),
    }


def _lengthen(draw, scope, fields, most_queries):
    """Gives a cache sequences that are long enough to be split, or more than the work list has threads."""
    if draw(mostly(False, True, odds=12)):
        fields.update(batch=draw(st.integers(250, 270)), key_heads=1, group=min(fields["group"], 2))
        fields.update(queries=min(most_queries, 9), keys=draw(counts(40)))
        return
    batch, key_heads = draw(st.integers(1, 7)), draw(choice(1, 1, 2))
    queries = min(draw(counts(most_queries)), -(-140 // fields["group"]))
    work = batch * key_heads * math.ceil(queries * fields["group"] / 64) * max(fields["size"], 64) / 64
    keys = draw(st.integers(260, int(min(max((2**18 if scope.is_gpu else 2**13) / work, 600), 9000))))
    fields.update(batch=batch, key_heads=key_heads, queries=queries, keys=keys)


@st.composite
def varlen(draw, scope):
    names = ("out", "grad_out", "grad_lse", "cu_seqlens_q", "cu_seqlens_k", "alibi_slopes", "sinks")
    fields, has_no_options = _attention(draw, scope, names, ("queries", "keys", "size", "value_size"))
    _score_rules(draw, fields, has_no_options)
    if not has_no_options:
        fields["dropout"] = draw(_dropout)
    if not (has_out := draw(mostly(False, True))):
        fields.update(gradient_fields(draw, ("q", "k", "v", "sinks")), incoming=draw(incoming_gradients))
    return Varlen(**fields, **_packing(draw), has_out=has_out, splits=draw(_splits))


@st.composite
def paged_varlen(draw, scope):
    tables = ("cu_seqlens_q", "cu_seqlens_k", "seqused_k", "block_table", "alibi_slopes", "sinks")
    sizes = ("queries", "keys", "size", "value_size")
    fields, has_no_options = _attention(draw, scope, (*tables, *_SERVING_TENSORS), sizes)
    if draw(choice(False, True, True)):
        _lengthen(draw, scope, fields, most_queries=draw(choice(1, 4, 40, 140)))
    _score_rules(draw, fields, has_no_options)
    # With dropout, pages take a kernel for wider heads.
    if not has_no_options and not scope.few_kernels:
        fields["dropout"] = draw(mostly(0.0, 0.1, 0.5))
    return PagedVarlen(
        **fields,
        **_packing(draw),
        **_serving(draw, fields),
        page_size=draw(page_sizes),
        has_key_offsets=draw(mostly(False, True)),
        decode_share=draw(choice(0.0, 0.5, 0.8, 1.0)),
        short_share=draw(choice(0.0, 0.5, 0.8)),
    )


@st.composite
def kv_cache(draw, scope):
    tables = ("rotary_cos", "rotary_sin", "cache_seqlens", "cache_batch_idx", "cache_leftpad", "block_table")
    names = ("k_cache", "v_cache", *tables, "alibi_slopes", "sinks", *_SERVING_TENSORS)
    fields, has_no_options = _attention(draw, scope, names)
    if draw(mostly(False, True, odds=2)):
        _lengthen(draw, scope, fields, most_queries=draw(choice(1, 4, 40)))
    _score_rules(draw, fields, has_no_options)
    fields.update(_serving(draw, fields))
    if has_no_options and draw(st.booleans()):  # as the plain kernels need
        fields["fp8"] = None
    else:
        fields["page_size"] = draw(st.just(0) | page_sizes)
        fields["queries"] = min(fields["queries"], draw(choice(1, 4, 2**20)))
    new = draw(choice(None, fields["queries"], fields["queries"], draw(counts(70, least=0))))
    if new is not None and draw(st.booleans()):
        most = fields["size"] // 2
        fields["rotary_pairs"] = draw(choice(most, most // 16 * 8, draw(st.integers(0, most))))
        fields.update(rotary_dtype=draw(choice(float32, fields["dtype"])), interleaved=draw(st.booleans()))
    return KvCache(
        **fields,
        new=new,
        is_indexed=draw(mostly(False, True, odds=2)),
        spare_rows=draw(choice(0, 2)),
        lengths=draw(mostly("tensor", "number", *["none"] * (new is None))),
        has_left_padding=draw(mostly(False, True)),
    )


@st.composite
def slot_append(draw, scope):
    names = ("k", "v", "k_cache", "v_cache", "slot_mapping", "k_descale", "v_descale")
    fields = case_fields(draw, scope, names, (*FLOATS[:2], *FLOATS))
    sizes = {name: draw(counts(512)) for name in ("size", "value_size")}
    sizes["key_heads"] = draw(counts(9))
    sizes["tokens"] = draw(
        counts((2**22 if scope.is_gpu else 2**16) / sizes["key_heads"] / max(sizes.values()))
    )
    if empty := draw(mostly(None, *sizes, odds=20)):
        sizes[empty] = 0
    return SlotAppend(
        **fields,
        **sizes,
        padding=draw(mostly(0, 1, 70)),
        spread=draw(mostly(1.0, 2**-12, 1000.0)),
        page_size=draw(page_sizes),
        spare_pages=draw(choice(0, 2)),
        slot_dtype=draw(choice(torch.int64, torch.int32)),
        fp8=_fp8(draw, fields["dtype"]),
        out_of_range=draw(mostly(False, True)),
    )
