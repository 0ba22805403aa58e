"""`flash_attn_with_kvcache` and `append_kv_cache`, and the fake and CPU implementations of their ops."""

from typing import Any

import torch
from torch import Tensor

from hipattn._compat.inductor_offsets import keep_offset_of
from hipattn._ops.attention.flash_api import add_serving_options, checked_tensor, keyword_options
from hipattn._ops.common.overlap import require_own_memory
from hipattn._ops.common.registration import refuse_gradients, register_op
from hipattn._ops.kv_cache.reference import CacheCall, append_and_attend, append_to_slots


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    return_lse: bool = False,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Tensor | Any:
    """Writes k and v into the caches at `cache_seqlens`, and attends to the caches, as in flash-attn 2.8.

    q is `[B, Sq, H, D]`. The caches are `[sequences, length, Hk, D or Dv]`, or with `block_table`
    `[pages, page size, Hk, D or Dv]`. `cache_seqlens` is not advanced. Returns `out` `[B, Sq, H, Dv]`, or
    `(out, lse)` with `return_lse` or `return_softmax_lse`. `sinks` or `s_aux` `[H]` adds one logit to the
    denominator of each row. There is no backward pass.

    The values of fp8 caches are their codes times `k_descale` and `v_descale`, which are float32 and
    broadcast to `[B, Hk]`. With `num_splits=1`, a sequence's bits don't depend on the rest of its batch.
    """
    options = keyword_options(window_size, softcap, alibi_slopes, sinks)
    options["seqlens_k" if isinstance(cache_seqlens, Tensor) else "length"] = cache_seqlens
    add_serving_options(options, s_aux, k_descale, v_descale, num_splits)
    appended = (k, v, rotary_cos, rotary_sin)
    layout = (cache_batch_idx, cache_leftpad, block_table)
    arguments = (q, k_cache, v_cache, *appended, *layout, rotary_interleaved, None, softmax_scale, causal)
    if out is None:
        out, lse = _attend(*arguments, **options)
    else:
        lse = _attend_out(*arguments, **options, out=out)
    return (out, lse) if return_lse or return_softmax_lse else out


def append_kv_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    *,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> None:
    """Writes k and v `[tokens, Hk, D or Dv]` into the caches `[pages, page size, Hk, D or Dv]`.

    Token i goes to the slot `slot_mapping[i]`, which is `page * page size + position`. A slot outside the
    cache, such as -1, skips it. `slot_mapping` is int32 or int64, and may be shorter than k. fp8 caches get
    the values over `k_descale` and `v_descale`, saturated. Those are float32, and broadcast to
    `[len(slot_mapping), Hk]`.
    """
    descales = checked_tensor("k_descale", k_descale), checked_tensor("v_descale", v_descale)
    _append(k, v, k_cache, v_cache, slot_mapping, *descales)


def _allocate_lse(q: Tensor) -> Tensor:
    batch, length, heads, _ = q.shape
    return q.new_empty((batch, heads, length), dtype=torch.promote_types(q.dtype, torch.float32))


def _allocate(q: Tensor, k_cache: Tensor, v_cache: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:3], v_cache.size(3))), _allocate_lse(q)


def _compute(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, lse = _allocate(*arguments)
    append_and_attend(CacheCall.of(arguments), out, lse)
    return out, lse


def _compute_into(*arguments: Any) -> Tensor:
    call, out = CacheCall.of(arguments), arguments[-1]
    require_own_memory({"out": out}, vars(call))
    lse = _allocate_lse(call.q)
    append_and_attend(call, out, lse)
    return lse


def _trace(q: Tensor, k_cache: Tensor, v_cache: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    keep_offset_of(k_cache)
    keep_offset_of(v_cache)
    return _allocate(q, k_cache, v_cache)


def _trace_into(*arguments: Any) -> Tensor:
    keep_offset_of(arguments[-1])
    return _trace(*arguments)[1]


def _trace_slot_append(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, *arguments: Any) -> None:
    keep_offset_of(k_cache)
    keep_offset_of(v_cache)


for _name, _fake in (("cache_attend", _allocate), ("cache_append_attend", _trace)):
    register_op(_name, fake=_fake, cpu=_compute, known_as=lambda *_: "flash_attn_with_kvcache")
    register_op(
        f"{_name}_out", fake=_trace_into, cpu=_compute_into, known_as=lambda *_: "flash_attn_with_kvcache"
    )
    refuse_gradients(
        _name,
        "flash_attn_with_kvcache has no backward pass: train with flash_attn_func, or detach its output",
    )
register_op(
    "slot_append", fake=_trace_slot_append, cpu=append_to_slots, known_as=lambda *_: "append_kv_cache"
)

_attend = torch.ops.hipattn._flash_attn_with_kvcache.default
_attend_out = torch.ops.hipattn._flash_attn_with_kvcache_out.default
_append = torch.ops.hipattn._append_kv_cache.default
