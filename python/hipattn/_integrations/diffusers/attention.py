"""The backend that diffusers calls, with q, k and v as `[B, S, H, D]` and `lse` as `[B, S, H]`."""

from typing import Any

from torch import Tensor

from hipattn._integrations.diffusers.context_parallel import attend_across_ranks
from hipattn._ops.attention.op import flash_attn


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,  # The heads tell, but diffusers' checks warn if a backend lacks it.
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Any:
    query_batch, key_batch = query.size(0), key.size(0)
    attn_mask = _with_rows(attn_mask, query, key)
    if query_batch != key_batch and 1 in (query_batch, key_batch):  # as torch's attention broadcasts
        query, key, value = (each.expand(query_batch * key_batch, -1, -1, -1) for each in (query, key, value))

    def attend_here(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        mask = _with_rows(mask, q, k)
        out, lse = flash_attn(q, k, v, mask, scale, is_causal, causal_top_left=is_causal, dropout_p=dropout_p)
        return out, lse.mT

    if _parallel_config is None:
        out, lse = attend_here(query, key, value, attn_mask)
        return (out, lse) if return_lse else out
    if is_causal:
        raise ValueError("is_causal must be False with context parallelism, whose shards may be in any order")
    return attend_across_ranks(attend_here, query, key, value, attn_mask, return_lse, _parallel_config)


def _with_rows(mask: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
    """As in diffusers' own backend, a mask of `[B, Sk]` is one of keys."""
    return mask[:, None, None] if mask is not None and mask.shape == (query.size(0), key.size(1)) else mask
