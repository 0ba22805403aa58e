"""Hypothesis strategies that draw each op's cases. The first of any choice is the simplest."""

import functools
import math
from dataclasses import dataclass, replace

import torch
from hypothesis import strategies as st
from torch import bfloat16, float8_e4m3fn, float8_e4m3fnuz, float16, float32

from hipattn import _C
from tests.contracts.properties import (
    Attention,
    BlockMask,
    Conv1x1,
    Extra,
    Fp8,
    Indexer,
    KvCache,
    Layout,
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
    Varlen,
)
from tests.contracts.properties.fp8 import DESCALE_SHAPES
from tests.contracts.properties.indexer_training import OPERANDS, TrainedIndexer
from tests.contracts.properties.memory import SIDES
from tests.contracts.properties.merge import PARTS
from tests.ops.attention.mask_helpers import STRUCTURES
from tests.ops.sparse.records import V4, V32

FLOATS = (float16, bfloat16, float32)
FP8 = (float8_e4m3fn, float8_e4m3fnuz)
_DIMS = (-1, -2, -3, -4)
# One of each wavefront size: other targets would compile the same scalar kernels again.
_FORCED_TO_SCALAR = ("gfx942", "gfx1151", "gpu")


@dataclass(frozen=True)
class Scope:
    """What cases are drawn from."""

    targets: tuple
    few_kernels: bool = False
    """Keeps to kernels that other tests need too, as the emulator compiles each one."""

    @property
    def is_gpu(self):
        return self.targets == ("gpu",)


@functools.lru_cache(maxsize=1000, typed=True)
def _choice(*options):
    return st.sampled_from(options)


def _mostly(usual, *others, odds=3):
    return _choice(*[usual] * (odds * len(others)), *others)


def _subsets(names):
    return st.lists(st.sampled_from(names), unique=True).map(tuple)


@st.composite
def _count(draw, most, least=1):
    """Of any magnitude, and often at or beside the edge of a tile."""
    most = max(int(most), least)
    top = min(most, draw(_choice(4, 20, 70, 140, 300, 1100, most, most)))
    count = draw(st.integers(least, max(top, least)))
    if step := draw(_choice(0, 0, 8, 16, 32, 64, 128)):
        edge = (count + step - 1) // step * step + draw(_choice(0, 0, 1, -1))
        count = edge if least <= edge <= most else count
    return count


@st.composite
def _layout(draw, scope):
    fields = {"side": draw(_choice(*SIDES))}
    kind = draw(_choice("dense", "aligned", "aligned", "offset", "any", "any", "expanded", "far"))
    if kind in ("any", "far"):
        fields["order"] = tuple(draw(st.permutations(_DIMS)))
    elif kind == "aligned":
        # The last dimension is contiguous, or an image's channels are.
        fields["order"] = (draw(_choice(-1, -1, -3)), *draw(st.permutations((-2, -4, -5))))
        fields["alignment"] = draw(_choice(16, 8, 4, 1))
    if kind in ("any", "offset"):
        fields["gaps"] = tuple(draw(_mostly(0, 1, 3, 8, odds=1)) for _ in _DIMS)
        fields["offset"] = draw(_choice(0, 1, 2, 3, 4, 8))
    elif kind == "expanded":
        fields["expanded"] = draw(_subsets(_DIMS))
    elif kind == "far" and not scope.is_gpu:
        # 2^22 is the largest stride of the loads with 32-bit offsets.
        fields["far"] = draw(_choice(*_DIMS)), draw(_choice(2**33, 2**22, 2**22 + 16, 2**24 + 1))
    return Layout(**fields)


def _path(draw, scope, target):
    usual = draw(_choice("auto", "portable")) if scope.is_gpu else "auto"
    return draw(_mostly(usual, "scalar")) if target in _FORCED_TO_SCALAR and not scope.few_kernels else usual


def _common(draw, scope, names, dtypes=FLOATS):
    """The fields of `Case`."""
    target = draw(_choice(*scope.targets))
    are_laid_out = draw(_choice(False, True, True, True))
    return {
        "seed": draw(st.integers(0, 2**30)),
        "target": target,
        "compute_units": 0 if target in ("gpu", "cpu") else draw(_choice(0, 1, 1, 2, 5)),
        "path": _path(draw, scope, target),
        "dtype": dtypes[0] if scope.few_kernels else draw(_choice(*dtypes)),
        "layouts": {name: draw(_layout(scope)) for name in names if are_laid_out and draw(st.booleans())},
        "output_side": draw(_choice(*SIDES)),
        "dirt": draw(_choice("nan", "inf")),
        "repeats_dense": are_laid_out and draw(_mostly(False, True, odds=2)),
    }


@st.composite
def _head_size(draw, scope, most):
    """Each of the kernels' sizes is as likely, and most are multiples of 8, which load fastest."""
    buckets = [size for size in (32, 64, 96, 128, 192, 256, 512) if size <= most]
    bucket = 64 if scope.few_kernels else draw(_choice(*buckets))
    below = max(size for size in (0, *buckets) if size < bucket)
    size = draw(st.integers(below + 1, bucket))
    return draw(_choice(-(-size // 8) * 8, size, bucket, -(-size // 8) * 8))


def _attention_sizes(draw, scope, fills_device, copies):
    # Hopper's backward takes head sizes up to 128, and the taller kernels up to 256.
    size = draw(_head_size(scope, draw(_choice(128, 128, 256, 512)) if fills_device else 512))
    value_size = size if draw(_mostly(True, False, odds=2)) else draw(_head_size(scope, max(size, 64)))
    if draw(st.booleans()):
        size, value_size = value_size, size
    group = draw(_choice(1, 1, 1, 2, 3, 4, 8, 17))
    width = max(size, value_size, 64)
    if fills_device:
        # Enough well-filled tiles of rows for the taller kernels, and on a GPU for Hopper's.
        rows = draw(st.integers(160, 520 if scope.is_gpu else 260))
        batch = draw(st.integers(1, 6 if scope.is_gpu else max(2 // copies, 1)))
        key_heads = -(-draw(st.integers(36, 80)) // (batch * copies)) if scope.is_gpu else 1
        queries = -(-rows // group)
        keys = draw(_mostly(draw(st.integers(80, 400 if scope.is_gpu else 140)), draw(_count(140)), odds=2))
    else:
        # In pairs of 64 rows and 32 keys, for a head size of 64. The emulator takes about 1 ms for each.
        tiles = (4000 if scope.is_gpu else 60) * 64 / width / copies
        batch = draw(_count(min(tiles, 40 if scope.is_gpu else 3)))
        key_heads = draw(_count(min(tiles / batch, 8 if scope.is_gpu else 3)))
        tiles /= batch * key_heads
        queries = draw(_count(64 * min(tiles / 2, 24) / group))
        keys = draw(_count(32 * min(tiles / math.ceil(queries * group / 64), 200)))
    sizes = {"batch": batch, "queries": queries, "keys": keys, "key_heads": key_heads, "group": group}
    return {**sizes, "size": size, "value_size": value_size}


def _attention(draw, scope, names, may_be_empty=("batch", "queries", "keys", "size", "value_size"), copies=1):
    """The fields that all attention has, and whether to leave out what only the general kernels do."""
    fills_device = draw(_choice(False, False, True))
    has_no_options = draw(_choice(True, True, True, False) if fills_device else _choice(True, False, False))
    fields = _common(draw, scope, ("q", "k", "v", *names), (*FLOATS[:2], *FLOATS))
    fields.update(_attention_sizes(draw, scope, fills_device, copies), causal=draw(st.booleans()))
    if fills_device and fields["compute_units"] == 0 and fields["target"] not in ("gpu", "cpu"):
        fields["compute_units"] = 1
    if empty := draw(_mostly(None, *may_be_empty, odds=20)):
        fields[empty] = 0
    # The last gives logits of 1e9, or in float16 past 65,504.
    fields["spread"] = draw(
        _choice(1, 1, 1, 1, 1, 0.1, 2, 4, 4, 256 if fields["dtype"] == float16 else 2**15)
    )
    fields["scale"] = draw(_mostly(None, 0.05, 0.3, *() if has_no_options else (-0.1, 0.0)))
    return fields, has_no_options


def _score_rules(draw, fields, has_no_options):
    side = st.just(-1) | _count(fields["keys"] + 2, least=0) | st.just(2**40)
    fields["window"] = (draw(side), draw(side)) if draw(_mostly(False, True, odds=2)) else (-1, -1)
    fields["sinks"] = draw(_mostly(None, *FLOATS))
    if not has_no_options:
        fields.update(softcap=draw(_mostly(0.0, 1.5, 30.0)), slopes=draw(_mostly(0, 1, 2)))


def _gradients(draw, names):
    if not draw(_choice(False, True, True)):
        return {}
    wanted = names if draw(_mostly(True, False, odds=2)) else draw(_subsets(names))
    return {"wanted": wanted, "gradient_spread": draw(_mostly(1.0, 2**-8, 8.0))}


_dropout = _mostly(0.0, 0.1, 0.1, 0.5, 0.9, 1.0)
_incoming = _choice(("out",), ("out",), ("out", "lse"), ("out", "lse"), ("lse",))


@st.composite
def _mask(draw, q_dtype, most_dims=4):
    if draw(_choice(True, False, False)):
        return None
    structure = draw(_choice(*STRUCTURES)) if draw(st.booleans()) else None
    dtype = draw(_choice(torch.bool, torch.bool, *((q_dtype, float32) if structure else FLOATS)))
    hidings = ("-inf", "-inf", "min") if structure else ("0", "0", "-inf", "-inf", "min", "-1e4")
    return Mask(
        dtype,
        draw(_choice(most_dims, *range(1, most_dims + 1))),
        tuple(dim for dim in range(-most_dims, 0) if draw(_mostly(False, True))),
        "0" if dtype == torch.bool else draw(_choice(*hidings)),
        structure,
    )


@st.composite
def _block_mask(draw: st.DrawFn) -> BlockMask | None:
    if draw(_choice(True, True, False)):
        return None
    whole = _choice(64, 64, 128, 192)
    side = whole if draw(st.booleans()) else whole | _count(300) | _choice(1, 2**31, 2**63 - 1)
    return BlockMask(
        (draw(side), draw(side)),
        draw(_choice(4, 4, 4, 3, 2, 1)),
        tuple(dim for dim in _DIMS if draw(_mostly(False, True))),
        draw(_choice(0.0, -1.0, 0.8)),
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
        **_gradients(draw, ("q", "k", "v", "mask", "sinks")),
        incoming=("out",) if is_lse_lost else draw(_incoming),
        top_left=draw(_mostly(False, True)),
        padded=draw(_mostly("", "k", "q", "qk", odds=1)),
        out_of_range=draw(_mostly(False, True)),
    )


@st.composite
def sdpa(draw, scope):
    outer = draw(_choice((), (), (2,), (2,), (3,), (2, 2)))
    fields, has_no_options = _attention(draw, scope, ("mask", "grad_out"), copies=math.prod(outer))
    if not has_no_options:
        fields.update(mask=draw(_mask(fields["dtype"], 4 + len(outer))), dropout=draw(_dropout))
    shared = tuple(
        (name, dim)
        for name in "qkv"
        for dim in range(-1 - len(outer), 0)
        if draw(_mostly(False, True, odds=5))
    )
    return Sdpa(**fields, **_gradients(draw, ("q", "k", "v", "mask")), outer=outer, shared=shared)


_SERVING_TENSORS = ("out", "k_descale", "v_descale")
_splits = _choice(0, 0, 0, 0, 1, 1, 2, 7, 19)
_page_size = _choice(16, 1, 2, 3, 48, 256) | _count(800)


def _packing(draw):
    margins = (draw(_mostly(0, 1, 70)), draw(_mostly(0, 1, 70)))
    return {"is_ragged": draw(_mostly(True, False)), "margins": margins}


def _fp8(draw, dtype):
    if dtype == float32 or not draw(st.booleans()):
        return None
    shapes = _choice(*DESCALE_SHAPES)
    return Fp8(draw(_choice(*FP8)), draw(shapes), draw(shapes), draw(_mostly(16.0, 0.05, 200.0)))


def _serving(draw, fields):
    return {
        "fp8": _fp8(draw, fields["dtype"]),
        "has_out": draw(st.booleans()),
        "splits": draw(_splits),
        "out_of_range": draw(_mostly(False, True)),
    }


def _lengthen(draw, scope, fields, most_queries):
    """Gives a cache sequences that are long enough to be split, or more than the work list has threads."""
    if draw(_mostly(False, True, odds=12)):
        fields.update(batch=draw(st.integers(250, 270)), key_heads=1, group=min(fields["group"], 2))
        fields.update(queries=min(most_queries, 9), keys=draw(_count(40)))
        return
    batch, key_heads = draw(st.integers(1, 7)), draw(_choice(1, 1, 2))
    queries = min(draw(_count(most_queries)), -(-140 // fields["group"]))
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
    if not (has_out := draw(_mostly(False, True))):
        fields.update(_gradients(draw, ("q", "k", "v", "sinks")), incoming=draw(_incoming))
    return Varlen(**fields, **_packing(draw), has_out=has_out, splits=draw(_splits))


@st.composite
def paged_varlen(draw, scope):
    tables = ("cu_seqlens_q", "cu_seqlens_k", "seqused_k", "block_table", "alibi_slopes", "sinks")
    sizes = ("queries", "keys", "size", "value_size")
    fields, has_no_options = _attention(draw, scope, (*tables, *_SERVING_TENSORS), sizes)
    if draw(_choice(False, True, True)):
        _lengthen(draw, scope, fields, most_queries=draw(_choice(1, 4, 40, 140)))
    _score_rules(draw, fields, has_no_options)
    # With dropout, pages take a kernel for wider heads.
    if not has_no_options and not scope.few_kernels:
        fields["dropout"] = draw(_mostly(0.0, 0.1, 0.5))
    return PagedVarlen(
        **fields,
        **_packing(draw),
        **_serving(draw, fields),
        page_size=draw(_page_size),
        has_key_offsets=draw(_mostly(False, True)),
        decode_share=draw(_choice(0.0, 0.5, 0.8, 1.0)),
        short_share=draw(_choice(0.0, 0.5, 0.8)),
    )


@st.composite
def kv_cache(draw, scope):
    tables = ("rotary_cos", "rotary_sin", "cache_seqlens", "cache_batch_idx", "cache_leftpad", "block_table")
    names = ("k_cache", "v_cache", *tables, "alibi_slopes", "sinks", *_SERVING_TENSORS)
    fields, has_no_options = _attention(draw, scope, names)
    if draw(_mostly(False, True, odds=2)):
        _lengthen(draw, scope, fields, most_queries=draw(_choice(1, 4, 40)))
    _score_rules(draw, fields, has_no_options)
    fields.update(_serving(draw, fields))
    if has_no_options and draw(st.booleans()):  # as the plain kernels need
        fields["fp8"] = None
    else:
        fields["page_size"] = draw(st.just(0) | _page_size)
        fields["queries"] = min(fields["queries"], draw(_choice(1, 4, 2**20)))
    new = draw(_choice(None, fields["queries"], fields["queries"], draw(_count(70, least=0))))
    if new is not None and draw(st.booleans()):
        most = fields["size"] // 2
        fields["rotary_pairs"] = draw(_choice(most, most // 16 * 8, draw(st.integers(0, most))))
        fields.update(rotary_dtype=draw(_choice(float32, fields["dtype"])), interleaved=draw(st.booleans()))
    return KvCache(
        **fields,
        new=new,
        is_indexed=draw(_mostly(False, True, odds=2)),
        spare_rows=draw(_choice(0, 2)),
        lengths=draw(_mostly("tensor", "number", *["none"] * (new is None))),
        has_left_padding=draw(_mostly(False, True)),
    )


@st.composite
def slot_append(draw, scope):
    names = ("k", "v", "k_cache", "v_cache", "slot_mapping", "k_descale", "v_descale")
    fields = _common(draw, scope, names, (*FLOATS[:2], *FLOATS))
    sizes = {name: draw(_count(512)) for name in ("size", "value_size")}
    sizes["key_heads"] = draw(_count(9))
    sizes["tokens"] = draw(
        _count((2**22 if scope.is_gpu else 2**16) / sizes["key_heads"] / max(sizes.values()))
    )
    if empty := draw(_mostly(None, *sizes, odds=20)):
        sizes[empty] = 0
    return SlotAppend(
        **fields,
        **sizes,
        padding=draw(_mostly(0, 1, 70)),
        spread=draw(_mostly(1.0, 2**-12, 1000.0)),
        page_size=draw(_page_size),
        spare_pages=draw(_choice(0, 2)),
        slot_dtype=draw(_choice(torch.int64, torch.int32)),
        fp8=_fp8(draw, fields["dtype"]),
        out_of_range=draw(_mostly(False, True)),
    )


@st.composite
def conv1x1(draw, scope):
    fields = _common(draw, scope, ("x", "weight", "bias", "grad_out"))
    # A plan picks its kernel by the strides.
    fields["repeats_dense"] = False
    products = 2**32 if scope.is_gpu else 2**23
    channels = draw(_count(2100 if scope.is_gpu else 300))
    filters = draw(_count(min(1100 if scope.is_gpu else 300, products / 256 / channels)))
    pixels = min(products / max(channels, 32) / max(filters, 64), 2**23 / max(channels, filters))
    height = draw(_count(min(pixels, 130)))
    width = draw(_count(min(pixels / height, 130)))
    batch = draw(_count(min(pixels / height / width, 70)))
    sizes = {"batch": batch, "channels": channels, "filters": filters, "height": height, "width": width}
    fills_gpu = scope.is_gpu and draw(_choice(False, False, True))
    if fills_gpu:
        # From half a round of tiles to several, as the larger kernels and Hopper's need.
        sizes.update(channels=draw(_count(520)), filters=draw(st.integers(65, 520)))
        sizes.update(height=draw(st.integers(4, 40)), width=draw(st.integers(4, 40)))
        pixels = draw(st.integers(70, 500)) * 128 * 128 // max(sizes["filters"], sizes["channels"], 128)
        sizes["batch"] = -(-pixels // (sizes["height"] * sizes["width"]))
    if draw(_choice(False, True, fills_gpu, fills_gpu)):  # as in most models
        sizes.update({name: -(-sizes[name] // 8) * 8 for name in ("channels", "filters", "width")})
    if empty := draw(_mostly(None, *sizes, odds=20)):
        sizes[empty] = 0
    if draw(_mostly(False, True, odds=10)):
        sizes["batch"] = None
    return Conv1x1(
        **fields,
        **sizes,
        **_gradients(draw, ("x", "weight", "bias")),
        stride=draw(_mostly((1, 1), (2, 2), (1, 2), (3, 1), (5, 7))),
        has_bias=draw(st.booleans()),
        is_weight_flat=draw(st.booleans()),
    )


def _indexer(draw, scope, names):
    fields = _common(
        draw, scope, ("q", "k", "weights", "k_scale", *names), (bfloat16, float16, float32, *FP8)
    )
    dtype = fields["dtype"]
    fields["round_to_half"] = dtype == float32 and draw(st.booleans())
    fields["use_fast_accum"] = scope.is_gpu and dtype in FP8 and draw(st.booleans())
    if scope.is_gpu and (dtype != float32 or fields["round_to_half"]) and draw(_mostly(False, True)):
        fields["path"] = "rocwmma" if _C.gpu_device(torch.cuda.current_device())["has_rocwmma"] else "auto"
    size = 128 if scope.few_kernels else draw(_head_size(scope, 256))
    heads = draw(_choice(64, 32, draw(_count(70)), draw(_count(140))))
    # In scores of 64 heads.
    scores = (2**17 if scope.is_gpu else 2**11) / math.ceil(heads / 64)
    batch = draw(_count(3))
    tokens = draw(_count(scores / batch / 128))
    keys = draw(_count(scores / batch / tokens * 2))
    if scope.is_gpu and draw(_mostly(False, True)):
        # More tiles than the GPU runs at once, so that a workgroup takes several tokens.
        tokens = draw(st.integers(300, 1200)) // batch
        keys = draw(_count(2 * scores / batch / tokens))
    elif heads <= 64 and draw(_mostly(False, True, odds=3 if scope.is_gpu else 30)):
        # A row that top-k shares among workgroups.
        batch, tokens = 1, draw(_count(4 if scope.is_gpu else 1))
        keys = draw(st.integers(2**15, 2**18 if scope.is_gpu else 2**15 + 99))
    sizes = {"batch": batch, "tokens": tokens, "keys": keys, "heads": heads, "size": size}
    if empty := draw(_mostly(None, *sizes, odds=20)):
        sizes[empty] = 0
    return {
        **fields,
        **sizes,
        "key_dtype": draw(_choice(None, None, *FP8)) if dtype in FP8 else None,
        "weight_dtype": draw(_choice(float32, *FLOATS, dtype)),
        "spread": draw(_mostly(1.0, 30.0, 1.0 if dtype in FP8 else 300.0)),
        "scale": draw(_choice(1.0, 1.0, 0.011, 0.011, -3.0, 0.0)),
        "has_key_scales": draw(st.booleans()),
        "out_of_range": draw(_mostly(False, True)),
        "topk": draw(st.none() | _count(keys + 70, least=0)),
        "sorts": draw(st.booleans()),
    }


@st.composite
def indexer(draw, scope):
    fields = _indexer(draw, scope, ("k_start", "k_end"))
    if draw(st.booleans()):
        ratio = draw(_choice(1, 1, 4, 7))
        last = max(fields["keys"] * ratio - fields["tokens"], 0)
        pos0 = draw(_choice(0, last, last, draw(st.integers(-3, last + 3)), 2**40))
        fields.update(causal=True, pos0=pos0, ratio=ratio)
    return Indexer(**fields, bounds=draw(_choice((), (), ("k_end",), ("k_start",), ("k_start", "k_end"))))


@st.composite
def paged_indexer(draw, scope):
    fields = _indexer(draw, scope, ("k_cache", "block_table", "seqlens_k"))
    if fields["dtype"] in FP8 and draw(st.booleans()):
        fields.update(
            packing=draw(_choice(0, 0, 0, 4, 12, 1)), has_key_scales=True, has_whole_pages=draw(st.booleans())
        )
        # Hopper's fp8 units take only some layouts of a packed cache.
        fields["repeats_dense"] &= not fields["use_fast_accum"]
    return PagedIndexer(
        **fields,
        page_size=draw(_choice(1, 2, 3, 16, 24, 64, 64, 784, draw(_count(300)))),
        shuffled=fields["dtype"] in FP8 and draw(_mostly(False, True, odds=2)),
        has_token_lengths=draw(st.booleans()),
        max_keys=draw(_mostly(None, draw(_count(fields["keys"] + 300, least=0)))),
    )


@st.composite
def trained_indexer(draw, scope):
    fields = _common(draw, scope, (*OPERANDS, "k_scale", "k_start", "k_end", "indices", "grad_scores"))
    heads = draw(_choice(64, 32, draw(_count(70)), draw(_count(140))))
    # In scores of 64 heads.
    scores = (2**17 if scope.is_gpu else 2**10) / math.ceil(heads / 64)
    batch = draw(_count(3))
    tokens = draw(_count(scores / batch / 128))
    keys, topk = (draw(_count(scores / batch / tokens)) for _ in range(2))
    sizes = {"batch": batch, "tokens": tokens, "keys": keys, "heads": heads}
    sizes["size"] = draw(_head_size(scope, 256))
    if draw(st.booleans()):
        sizes["topk"] = topk
    if empty := draw(_mostly(None, *sizes, odds=20)):
        sizes[empty] = 0
    ratio = draw(_choice(1, 1, 4))
    return TrainedIndexer(
        **fields,
        **sizes,
        weight_dtype=draw(_choice(float32, float32, bfloat16)),
        scale=draw(_choice(1.0, 0.011, -0.3)),
        has_key_scales=draw(st.booleans()),
        out_of_range=draw(_mostly(False, True)),
        causal=draw(st.booleans()),
        pos0=draw(_choice(0, max(keys * ratio - tokens, 0), draw(st.integers(-3, keys)))),
        ratio=ratio,
        bounds=draw(_subsets(("k_start", "k_end"))),
        wanted=draw(st.just(OPERANDS) | _subsets(OPERANDS)),
    )


def _row_sizes(draw, scope):
    """For an op that takes each row alone."""
    size = draw(_head_size(scope, 512) | _count(4200))
    rows = (2**24 if scope.is_gpu else 2**16) / max(size, 32)
    heads = draw(_count(min(rows, 70)))
    queries = draw(_count(rows / heads))
    sizes = {"batch": draw(_count(rows / heads / queries)), "queries": queries, "heads": heads, "size": size}
    if empty := draw(_mostly(None, *sizes, odds=20)):
        sizes[empty] = 0
    return sizes


@st.composite
def merge(draw, scope):
    fields = _common(draw, scope, (*PARTS, "out", "grad_out", "grad_lse"))
    sizes = _row_sizes(draw, scope)
    if draw(st.booleans()):
        sizes["batch"] = None
    types = {"out_a": fields["dtype"], "out_b": draw(_mostly(fields["dtype"], *FLOATS, odds=2))}
    writable = [name for name, dtype in types.items() if dtype == torch.promote_types(*types.values())]
    into = draw(_choice(None, None, "out", *writable))
    spread = draw(_choice(1.0, 1.0, 5.0, 100.0, 1e9))
    return Merge(
        **fields,
        **sizes,
        dtype_b=types["out_b"],
        spread=spread,
        empty_share=draw(_choice(0.0, 0.3, 0.9)),
        into=into,
        wanted=() if into else draw(st.just(PARTS) | _subsets(PARTS)),
    )


@st.composite
def rotary(draw, scope):
    fields = _common(draw, scope, ("x", "cos", "sin", "seqlen_offsets", "cu_seqlens", "grad_out"))
    sizes = _row_sizes(draw, scope)
    most = sizes["size"] // 2
    inplace = draw(st.booleans())
    return Rotary(
        **fields,
        **sizes,
        pairs=draw(_choice(most, most // 2) | st.integers(0, most)),
        table_dtype=draw(_mostly(fields["dtype"], *FLOATS, odds=1)),
        is_packed=draw(st.booleans()),
        first=draw(_choice(0, 5, torch.int32, torch.int64)),
        interleaved=draw(st.booleans()),
        conjugate=draw(st.booleans()),
        inplace=inplace,
        wanted=() if inplace else draw(_subsets(("x",))),
    )


def _sparse_common(draw, scope, names):
    if scope.few_kernels:
        scope = replace(scope, targets=("gfx942", "gfx1151"))
    return _common(draw, scope, names, (bfloat16, *FLOATS))


def _listed(draw, scope, names):
    """The fields of `Listed`."""
    fields = _sparse_common(draw, scope, ("q", "k", "indices", "sinks", *names))
    size, value_size = draw(_choice((576, 512), (512, 512), (192, 128)) | st.tuples(_count(576), _count(512)))
    group = draw(_choice(1, 16, 64) | _count(140 if scope.is_gpu else 70))
    # In pairs of 16 rows and a key, for a head size of 576.
    pairs = (2**16 if scope.is_gpu else 2**9) / math.ceil(group / 16)
    batch, key_heads = draw(_count(9 if scope.is_gpu else 3)), draw(_mostly(1, 2, 3))
    tokens = draw(_count(pairs / batch / key_heads / 64))
    topk = draw(_count(min(pairs / batch / key_heads / tokens, 2200)))
    sizes = {"batch": batch, "tokens": tokens, "keys": draw(_count(400)), "group": group, "topk": topk}
    sizes.update(size=size, value_size=value_size)
    if empty := draw(_mostly(None, *sizes, odds=20)):
        sizes[empty] = 0
    return {
        **fields,
        **sizes,
        "key_heads": key_heads,
        "is_ragged": draw(_mostly(True, False)),
        "out_of_range": draw(_mostly(False, True)),
        "sinks": draw(_mostly(None, *FLOATS, odds=1)),
        "spread": draw(_mostly(1.0, 0.1, 2.0)),
        "scale": draw(_mostly(None, 0.05, -0.1, 0.0)),
    }


@st.composite
def sparse(draw, scope):
    fields = _listed(draw, scope, ("v", "grad_out", "grad_lse"))
    names = ("q", "k", "v", "sinks")
    if not fields["out_of_range"]:
        fields.update(wanted=draw(st.just(names) | _subsets(names)), incoming=draw(_incoming))
    return Sparse(**fields, shares_values=draw(st.booleans()))


@st.composite
def mla_prefill(draw, scope):
    fields = _listed(draw, scope, ("lengths",))
    fields.update(batch=fields["batch"] * fields["tokens"], tokens=1, scale=draw(_choice(0.04, -0.1, 0.0)))
    return MlaPrefill(**{**fields, "key_heads": 1}, has_lengths=draw(st.booleans()))


@st.composite
def mla_decode(draw, scope):
    tables = ("block_table", "cache_seqlens", "lengths", "extra_k", "extra_indices", "extra_lengths")
    fields = _listed(draw, scope, tables)
    page_size = _choice(64, 1, 2, 3) | _count(70)
    if record := draw(_choice(None, V32, V4)):
        fields.update(
            record=record, key_heads=1, codes=draw(_choice(*FP8)), has_any_scales=draw(st.booleans())
        )
    if draw(_choice(False, False, True)):
        fields.update(keys=fields["topk"], has_table=True, causal=draw(st.booleans()))
    else:
        extra = st.builds(Extra, _count(100, least=0), _count(70, least=0), page_size, _choice(*FP8))
        fields.update(has_lengths=draw(st.booleans()), extra=draw(st.none() | extra))
    return MlaDecode(**fields, page_size=draw(page_size))


@st.composite
def mla_append(draw, scope):
    return MlaAppend(
        **_sparse_common(draw, scope, ("k", "k_cache", "slot_mapping")),
        tokens=draw(_count(4000 if scope.is_gpu else 30, least=0)),
        padding=draw(_mostly(0, 1, 70)),
        record=draw(_choice(V32, V4)),
        codes=draw(_choice(*FP8)),
        spread=draw(_mostly(1.0, 2**-12, 2.0**60)),
        page_size=draw(_page_size),
        slot_dtype=draw(_choice(torch.int64, torch.int32)),
    )


_ATTENTION_OPS = (attention, sdpa, varlen, paged_varlen, kv_cache, sparse, mla_prefill, mla_decode)
_OTHER_OPS = (slot_append, mla_append, conv1x1, indexer, paged_indexer, merge, rotary, trained_indexer)
OPS = {op.__name__: op for op in (*_ATTENTION_OPS, *_OTHER_OPS)}
