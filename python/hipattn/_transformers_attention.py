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
_REFUSED = ("indices", "block_indices", "head_mask", "cache")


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
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes `[B, H, S, D]` and gives `[B, Sq, H, Dv]`. A mask, if given, says all about what is visible."""
    _check_keywords(kwargs)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if attention_mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        reach = -1 if sliding_window is None else sliding_window - 1
        pattern = Pattern(causal, reach, reach)
    else:
        pattern = _read(attention_mask, q.size(1), k.size(1), has_bias=position_bias is not None)

    offsets_q = offsets_k = pattern.offsets
    has_no_mask = pattern.visible is None and pattern.seqlens_k is None and position_bias is None
    if cu_seq_lens_q is not None and cu_seq_lens_k is not None and has_no_mask:
        offsets_q, offsets_k = (
            cu_seq_lens_q.to(q.device, torch.int32),
            cu_seq_lens_k.to(q.device, torch.int32),
        )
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
        _with_bias(pattern.visible, position_bias),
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


def _read(mask: Tensor, queries: int, keys: int, has_bias: bool) -> Pattern:
    pattern = pattern_of(mask)
    if pattern is not None and mask.shape[2:] == (queries, keys):
        if not (has_bias and pattern.offsets is not None):
            return pattern
        return replace(pattern, visible=mask[...], offsets=None)
    return Pattern(visible=mask[..., :keys])


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask
