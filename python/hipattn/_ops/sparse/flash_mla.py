"""FlashMLA's functions and `append_mla_cache`, and the fake and CPU implementations of their ops."""

from typing import Any

import torch
from torch import Tensor

from hipattn._compat.inductor_offsets import keep_offset_of
from hipattn._ops.attention.op import refuse_learned
from hipattn._ops.common.registration import refuse_gradients, register_op
from hipattn._ops.sparse.mla_reference import MlaCall, append_records, attend, typed_codes
from hipattn._ops.sparse.reference import sum_type

_RECORD_TYPES = (torch.uint8, torch.int8, torch.float8_e4m3fn, torch.float8_e4m3fnuz)


class FlashMLASchedMeta:
    """It holds nothing: the kernels find their work on the device, in every call."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """`tile_scheduler_metadata` and `num_splits` for `flash_mla_with_kvcache`, whatever the arguments."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    *,
    k_cache_is_fnuz: bool = False,
    extra_k_cache_is_fnuz: bool = False,
) -> tuple[Tensor, Tensor]:
    """Attention of q `[B, Sq, H, D]` over pages whose values are each key's first `head_dim_v` columns.

    Each token takes its whole sequence, by `block_table` and `cache_seqlens`, or else the slots that
    `indices` `[B, Sq, topk]` lists. With `is_fp8_kvcache` the pages hold DeepSeek's records, which are
    e4m3fnuz if their type or their flag says so. Returns `out` `[B, Sq, H, head_dim_v]` and `lse` `[B, H,
    Sq]`. As in FlashMLA, `lse` leaves out `attn_sink`, and is +inf for a row with no key. There is no
    backward pass.
    """
    refuse_learned("softmax_scale", softmax_scale)
    _require_rank("q", q, "batch", "tokens", "heads", "head size")
    if num_splits is not None:
        raise ValueError(f"num_splits must be None, as get_mla_metadata gives it, but is {num_splits!r}")
    if indices is not None:
        block_table, lengths = None, _as_column("topk_length", topk_length, q)
    elif topk_length is not None:
        raise ValueError("topk_length needs indices, which is None")
    else:
        lengths = _as_column("cache_seqlens", cache_seqlens, q)
    k_cache = _as_stored("k_cache", k_cache, is_fp8_kvcache, k_cache_is_fnuz)
    if extra_k_cache is not None:
        extra_k_cache = _as_stored("extra_k_cache", extra_k_cache, is_fp8_kvcache, extra_k_cache_is_fnuz)
    extra = extra_k_cache, extra_indices_in_kvcache, _as_column("extra_topk_length", extra_topk_length, q)
    out, lse, _ = _flash_mla(
        q, k_cache, indices, lengths, *extra, block_table, attn_sink, softmax_scale, head_dim_v, True, causal
    )
    return out, lse


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attention of q `[Sq, H, D]` over the rows of kv `[Skv, 1, D]` that `indices` `[Sq, 1, topk]` lists.

    The values are each row's first `d_v` columns. An index that is negative, or Skv or more, is skipped.
    Returns `out` `[Sq, H, d_v]`, and `max_logits` and `lse`, both `[Sq, H]`. As in FlashMLA, `lse` leaves out
    `attn_sink`, and is +inf for a row with no key. To train, use `sparse_attention`.
    """
    refuse_learned("sm_scale", sm_scale)
    _require_rank("q", q, "tokens", "heads", "head size")
    _require_rank("kv", kv, "keys", "1", "head size")
    if kv.size(1) != 1:
        raise ValueError(f"kv must be [keys, 1, head size], but has shape {list(kv.shape)}")
    _require_strided("indices", indices)
    if indices.dim() != 3 or indices.size(0) != q.size(0) or indices.size(1) != 1:
        raise ValueError(f"indices must be [{q.size(0)}, 1, topk], but has shape {list(indices.shape)}")
    lengths = _as_column("topk_length", topk_length, q)
    lists = indices.transpose(0, 1), None if lengths is None else lengths.T, None, None, None
    out, lse, max_logits = _flash_mla(q[None], kv[None], *lists, None, attn_sink, sm_scale, d_v, False, False)
    return out[0], max_logits[0], lse[0]


def append_mla_cache(
    k: Tensor, k_cache: Tensor, slot_mapping: Tensor, *, k_cache_is_fnuz: bool = False
) -> None:
    """Quantises bfloat16 keys `[tokens, 576 or 512]` into the records `[pages, page size, 1, 656 or 584]`.

    Token i goes to the slot `slot_mapping[i]`, which is `page * page size + position`. A slot outside the
    cache, such as -1, skips it. The codes are e4m3fnuz if the cache's type or `k_cache_is_fnuz` says so.
    """
    _require_strided("k_cache", k_cache)
    _require_records("k_cache", k_cache)
    _append(k, k_cache, slot_mapping, k_cache_is_fnuz or k_cache.dtype == torch.float8_e4m3fnuz)


def _require_strided(name: str, tensor: object) -> None:
    """As the ops do, for the arguments that are looked at or viewed before them."""
    if tensor is None:
        raise ValueError(f"{name} must be a tensor, but is None")
    if not isinstance(tensor, Tensor):
        raise RuntimeError(f"{name} must be a tensor, but is {type(tensor).__name__}")
    if tensor.is_nested:
        raise ValueError(f"{name} must be a strided tensor, but is nested")
    if tensor.layout != torch.strided:
        layout = str(tensor.layout).removeprefix("torch.").capitalize()
        raise ValueError(f"{name} must be a strided tensor, but has the layout {layout}")


def _require_rank(name: str, tensor: Tensor, *dims: str) -> None:
    _require_strided(name, tensor)
    if tensor.dim() != len(dims):
        raise ValueError(f"{name} must be [{', '.join(dims)}], but has shape {list(tensor.shape)}")


def _as_column(name: str, lengths: Tensor | None, q: Tensor) -> Tensor | None:
    if lengths is None:
        return None
    _require_strided(name, lengths)
    if lengths.shape != q.shape[:1]:
        raise ValueError(f"{name} must have shape {list(q.shape[:1])}, but has {list(lengths.shape)}")
    return lengths[:, None]


def _require_records(name: str, cache: Tensor) -> None:
    if cache.dtype not in _RECORD_TYPES:
        raise ValueError(
            f"{name} must hold records as uint8, int8, float8_e4m3fn or float8_e4m3fnuz, but is {cache.dtype}"
        )


def _as_stored(name: str, cache: Tensor, is_fp8: bool, is_fnuz: bool) -> Tensor:
    _require_strided(name, cache)
    if is_fp8:
        _require_records(name, cache)
        return typed_codes(cache, is_fnuz or cache.dtype == torch.float8_e4m3fnuz)
    if is_fnuz or cache.dtype in _RECORD_TYPES:
        raise ValueError(f"{name} is given as fp8 records, which need is_fp8_kvcache=True")
    return cache


def _allocate(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = MlaCall(*arguments)
    batch, tokens, heads, _ = call.q.shape
    lse = call.q.new_empty(
        (batch, heads, tokens) if call.is_paged else (batch, tokens, heads), dtype=sum_type(call.q)
    )
    return (
        call.q.new_empty((batch, tokens, heads, call.value_size)),
        lse,
        lse.new_empty((0,) if call.is_paged else lse.shape),
    )


def _compute(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call, (out, lse, max_logits) = MlaCall(*arguments), _allocate(*arguments)
    rows = (lse.mT, torch.empty_like(lse.mT)) if call.is_paged else (lse, max_logits)
    with torch.autocast("cpu", enabled=False):
        attend(call, out, *rows)
    return out, lse, max_logits


def _name_of(*arguments: Any) -> str:
    return "flash_mla_with_kvcache" if MlaCall(*arguments).is_paged else "flash_mla_sparse_fwd"


register_op("mla_forward", fake=_allocate, cpu=_compute, known_as=_name_of)
refuse_gradients("mla_forward", "FlashMLA's functions have no backward pass: train with sparse_attention")
register_op(
    "record_append",
    fake=lambda k, k_cache, *_: keep_offset_of(k_cache),
    cpu=append_records,
    known_as=lambda *_: "append_mla_cache",
)

_flash_mla = torch.ops.hipattn._flash_mla.default
_append = torch.ops.hipattn._append_mla_cache.default
