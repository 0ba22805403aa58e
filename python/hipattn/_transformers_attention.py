"""The function for transformers' `AttentionInterface`."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hipattn._attention_op import flash_attn
from hipattn._flash_api import flash_attn_varlen_func
from hipattn._transformers_masks import Pattern, pattern_of

# Models pass on all their keywords, most of which are not about attention. These are, and have no kernel.
_REFUSED = ("block_indices", "head_mask", "cache")


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes `[B, H, S, D]` and gives `[B, Sq, H, Dv]`. A mask overrides `is_causal` and `sliding_window`."""
    _check_keywords(kwargs)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    needs_mask = position_bias is not None or indices is not None
    if attention_mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        reach = -1 if sliding_window is None else sliding_window - 1
        pattern = Pattern(causal, reach, reach)
    else:
        pattern = _read(attention_mask, q.size(1), k.size(1), needs_mask)

    mask = _combine(pattern.visible, None if indices is None else _selected(indices, k.size(1)))
    offsets_q = offsets_k = pattern.offsets
    if cu_seq_lens_q is not None and cu_seq_lens_k is not None:
        starts_q, starts_k = (each.to(q.device, torch.int32) for each in (cu_seq_lens_q, cu_seq_lens_k))
        if mask is None and pattern.seqlens_k is None and not needs_mask:
            offsets_q, offsets_k = starts_q, starts_k
        else:
            of_query, of_key = _sequence_ids(q, starts_q), _sequence_ids(k, starts_k, pattern.seqlens_k)
            mask = _combine(mask, of_query[:, None, :, None] == of_key[:, None, None, :])
            offsets_q = offsets_k = None
    out: Any
    if offsets_q is not None and offsets_k is not None:
        out = flash_attn_varlen_func(
            q.flatten(0, 1),
            k.flatten(0, 1),
            v.flatten(0, 1),
            offsets_q,
            offsets_k,
            q.size(1),
            k.size(1),
            dropout,
            scaling,
            pattern.causal,
            (pattern.window_left, pattern.window_right),
            softcap or 0.0,
            sinks=s_aux,
        )
        return out.unflatten(0, q.shape[:2]), None
    out, _ = flash_attn(
        q,
        k,
        v,
        _combine(mask, position_bias),
        scaling,
        pattern.causal,
        seqlens_k=pattern.seqlens_k,
        window_left=pattern.window_left,
        window_right=pattern.window_right,
        softcap=softcap or 0.0,
        sinks=s_aux,
        dropout_p=dropout,
    )
    return out, None


def _check_keywords(keywords: dict[str, Any]) -> None:
    for name in _REFUSED:
        if keywords.get(name) is not None:
            raise NotImplementedError(
                f'the model passes {name} to attention, which "hipattn" can\'t honour: use "sdpa" or "eager"'
            )
    if keywords.get("output_attentions") and not torch.compiler.is_compiling():
        warnings.warn('hipattn never stores attention weights: output_attentions needs "eager"', stacklevel=3)


def _read(mask: Tensor, queries: int, keys: int, needs_mask: bool) -> Pattern:
    pattern = pattern_of(mask)
    if pattern is not None and mask.shape[2:] == (queries, keys):
        if not (needs_mask and pattern.offsets is not None):
            return pattern
        return replace(pattern, visible=mask[...], offsets=None)
    return Pattern(visible=mask[..., :keys])


def _selected(indices: Tensor, keys: int) -> Tensor:
    """The mask of sparse attention's `[B, Sq, top k]`. An index of -1 goes to a column that is dropped."""
    mask = indices.new_zeros((*indices.shape[:2], keys + 1), dtype=torch.bool)
    return mask.scatter_(-1, indices.long() + 1, True)[:, None, :, 1:]


def _sequence_ids(x: Tensor, starts: Tensor, filled: Tensor | None = None) -> Tensor:
    """For each token of x `[B, S, ...]`. `starts` counts along the rows' filled parts, laid end to end."""
    rows = torch.arange(x.size(0), device=x.device) * (x.size(1) if filled is None else filled)
    return torch.bucketize(rows[:, None] + torch.arange(x.size(1), device=x.device), starts, right=True)


def _combine(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """One mask with the effect of both. Each is bool or additive."""
    if first is None or second is None:
        return second if first is None else first
    if first.dtype == torch.bool:
        return first & second if second.dtype == torch.bool else torch.where(first, second, -torch.inf)
    return torch.where(second, first, -torch.inf) if second.dtype == torch.bool else first + second
