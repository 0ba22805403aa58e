"""The function for transformers' `AttentionInterface`."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from hipattn._integrations.transformers.masks import PatternMask
from hipattn._integrations.transformers.packing import (
    has_several_samples,
    ids_from_offsets,
    offsets_of,
    running,
    starts_from_positions,
)
from hipattn._integrations.transformers.paged_attention import attend_to_pages
from hipattn._integrations.transformers.pattern import Pattern
from hipattn._integrations.transformers.snapshot import snapshot
from hipattn._integrations.transformers.sparse_blocks import pattern_of_blocks
from hipattn._ops.attention.flash_api import keyword_options
from hipattn._ops.attention.op import flash_attn, flash_attn_varlen, refuse_learned

# Models pass on all their keywords, most of which are not about attention. These are, and have no kernel.
_REFUSED = ("head_mask", "cache")


def attend(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return (attend_to_pages if "hipattn_step" in kwargs else _attend_to_tensors)(*args, **kwargs)


def _attend_to_tensors(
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
    block_indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes `[B, H, S, D]` and gives `[B, Sq, H, Dv]`. A mask overrides `is_causal` and `sliding_window`."""
    _check_keywords(kwargs)
    refuse_learned("scaling", scaling)
    refuse_learned("softcap", softcap)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    needs_mask = position_bias is not None or indices is not None or block_indices is not None
    if attention_mask is None and block_indices is not None and "cache_position" in kwargs:
        pattern = pattern_of_blocks(k, kwargs["cache_position"], kwargs.get("hipattn_real_keys"))
    elif attention_mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        uses_positions = cu_seq_lens_q is None and (causal or not _has_cross_attention(module))
        positions = kwargs.get("position_ids") if uses_positions else None
        pattern = _without_mask(causal, sliding_window, q, k, positions)
        packing = running.packing
        if packing is not None and not packing.is_honoured:
            packing.is_honoured = pattern.offsets is not None or cu_seq_lens_q is not None
    else:
        pattern = _read(attention_mask, q, k, dropout)
    if needs_mask and pattern.offsets is not None:
        pattern = Pattern(
            pattern.causal, visible=pattern.full_mask(q.size(0), q.size(1), k.size(1), q.device)
        )

    mask = _combine(pattern.visible, None if indices is None else _selected(indices[:, None], k.size(1)))
    offsets_q = offsets_k = pattern.offsets
    if cu_seq_lens_q is not None and cu_seq_lens_k is not None:
        starts_q, starts_k = (
            snapshot(each.to(q.device, torch.int32)) for each in (cu_seq_lens_q, cu_seq_lens_k)
        )
        if mask is None and pattern.seqlens_k is None and not needs_mask:
            offsets_q, offsets_k = starts_q, starts_k
        else:
            of_query = ids_from_offsets(starts_q, *q.shape[:2])
            of_key = ids_from_offsets(starts_k, k.size(0), k.size(1), pattern.seqlens_k)
            mask = _combine(mask, of_query[:, None, :, None] == of_key[:, None, None, :])
            offsets_q = offsets_k = None
    options = keyword_options(
        (pattern.window_left, pattern.window_right), softcap or 0.0, None, s_aux, dropout
    )
    if offsets_q is not None and offsets_k is not None:
        packed = (q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), offsets_q, offsets_k)
        out, _ = flash_attn_varlen(*packed, scale=scaling, causal=pattern.causal, **options)
        return out.unflatten(0, q.shape[:2]), None
    mask = _combine(mask, position_bias)
    if block_indices is not None:
        options.update(_selected_blocks(module, block_indices, q.size(2), k.size(1)))
    out, _ = flash_attn(q, k, v, mask, scaling, pattern.causal, seqlens_k=pattern.seqlens_k, **options)
    return out, None


def _check_keywords(keywords: dict[str, Any]) -> None:
    for name in _REFUSED:
        if keywords.get(name) is not None:
            raise NotImplementedError(
                f'the model passes {name} to attention, which "hipattn" can\'t honour: use "sdpa" or "eager"'
            )
    if keywords.get("output_attentions") and not torch.compiler.is_compiling():
        warnings.warn('hipattn never stores attention weights: output_attentions needs "eager"', stacklevel=3)


def _has_cross_attention(module: torch.nn.Module) -> bool:
    config = getattr(module, "config", None)
    return getattr(config, "is_encoder_decoder", False) or getattr(config, "add_cross_attention", False)


def _without_mask(causal: bool, window: int | None, q: Tensor, k: Tensor, position_ids: Any) -> Pattern:
    """Layers that are called by hand, as for flash attention, tell their samples by `position_ids` alone."""
    radius = -1 if window is None else window - 1
    pattern, (batch, length) = Pattern(causal, radius, radius), q.shape[:2]
    if position_ids is not None and 1 < length == k.size(1) and position_ids.shape[1:] == (length,):
        starts = starts_from_positions(position_ids.to(q.device)).expand(batch, -1)
        if is_tracing(starts) or has_several_samples(starts):
            pattern.offsets = offsets_of(starts)
    return pattern


def _read(mask: Tensor, q: Tensor, k: Tensor, dropout: float) -> Pattern:
    if isinstance(mask, PatternMask) and mask.shape == (q.size(0), 1, q.size(1), k.size(1)):
        pattern = mask.pattern_for(dropout)
        if pattern is not None:
            return pattern
    mask = mask[..., : k.size(1)]
    return Pattern(visible=snapshot(mask) if torch.is_grad_enabled() else mask)


def _selected(indices: Tensor, columns: int) -> Tensor:
    """The mask of sparse attention's `[..., top k]`. An index of -1 goes to a column that is dropped."""
    mask = indices.new_zeros((*indices.shape[:-1], columns + 1), dtype=torch.bool)
    return mask.scatter_(-1, indices.long() + 1, True)[..., 1:]


def _selected_blocks(module: torch.nn.Module, indices: Tensor, heads: int, keys: int) -> dict[str, Any]:
    """The op's keywords for MiniMax M3's blocks of keys, `[B, groups of heads, Sq, top k]`."""
    size = getattr(getattr(module, "indexer", None), "block_size", None)
    if size is None:
        raise NotImplementedError(
            'the model passes block_indices to attention, but has no indexer.block_size: use "eager"'
        )
    if indices.dim() != 4 or indices.size(1) == 0 or heads % indices.size(1) != 0:
        raise ValueError(
            f"block_indices must be [batch, a divisor of the {heads} heads, queries, top k], "
            f"but has shape {list(indices.shape)}"
        )
    mask = _selected(indices, (keys + size - 1) // size)
    if mask.size(1) not in (1, heads):
        mask = mask.repeat_interleave(heads // mask.size(1), 1)
    return {"block_mask": mask, "block_size": (1, size)}


def _combine(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """One mask with the effect of both. Each is bool or additive."""
    if first is None or second is None:
        return second if first is None else first
    if first.dtype == torch.bool:
        return first & second if second.dtype == torch.bool else torch.where(first, second, -torch.inf)
    return torch.where(second, first, -torch.inf) if second.dtype == torch.bool else first + second
