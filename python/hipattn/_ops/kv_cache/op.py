"""`flash_attn_with_kvcache`, and the fake and CPU implementations of its ops."""

from typing import Any

import torch
from torch import Tensor

from hipattn._compat.inductor_offsets import keep_offset_of
from hipattn._ops.attention.flash_api import keyword_options
from hipattn._ops.common.registration import refuse_gradients, register_op
from hipattn._ops.kv_cache.reference import CacheCall, append_and_attend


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
) -> Tensor | Any:
    """Writes k and v into the caches at `cache_seqlens`, and attends to the caches, as in flash-attn 2.8.

    q is `[B, Sq, H, D]`. The caches are `[sequences, length, Hk, D or Dv]`, or with `block_table`
    `[pages, page size, Hk, D or Dv]`. `cache_seqlens` is not advanced. Returns `out` `[B, Sq, H, Dv]`, or
    `(out, lse)` with `return_lse` or `return_softmax_lse`. `sinks` `[H]` adds one logit to the denominator
    of each row. There is no backward pass.
    """
    options = keyword_options(window_size, softcap, alibi_slopes, sinks)
    options["seqlens_k" if isinstance(cache_seqlens, Tensor) else "length"] = cache_seqlens
    appended = (k, v, rotary_cos, rotary_sin)
    layout = (cache_batch_idx, cache_leftpad, block_table)
    out, lse = _op(
        q,
        k_cache,
        v_cache,
        *appended,
        *layout,
        rotary_interleaved,
        num_splits,
        None,
        softmax_scale,
        causal,
        **options,
    )
    return (out, lse) if return_lse or return_softmax_lse else out


def _allocate(q: Tensor, k_cache: Tensor, v_cache: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    batch, length, heads, _ = q.shape
    lse = q.new_empty((batch, heads, length), dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty((batch, length, heads, v_cache.size(3))), lse


def _compute(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, lse = _allocate(*arguments)
    append_and_attend(CacheCall.of(arguments), out, lse)
    return out, lse


def _trace_append(q: Tensor, k_cache: Tensor, v_cache: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    keep_offset_of(k_cache)
    keep_offset_of(v_cache)
    return _allocate(q, k_cache, v_cache)


for _name, _fake in (("cache_attend", _allocate), ("cache_append_attend", _trace_append)):
    register_op(_name, fake=_fake, cpu=_compute, known_as=lambda *_: "flash_attn_with_kvcache")
    refuse_gradients(
        _name,
        "flash_attn_with_kvcache has no backward pass: train with flash_attn_func, or detach its output",
    )

_op = torch.ops.hipattn._flash_attn_with_kvcache.default
