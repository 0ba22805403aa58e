"""Checks a call where it enters the model, and finds its packed samples. Nothing is read from the device."""

from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils as caches

from hipattn._compat.internals import assert_async
from hipattn._integrations.transformers.deepseek.layer import IMPLEMENTATION, read_counts, refusal, refuse
from hipattn._integrations.transformers.deepseek.window import read_window
from hipattn._integrations.transformers.packing import (
    has_several_samples,
    ids_from_offsets,
    starts_from_ids,
    starts_from_positions,
)

_POSITIONAL = ("input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds", "use_cache")
_CACHE_LAYERS = (
    caches.DynamicCompressedLayer,
    caches.DynamicSlidingWindowLayer,
    caches.DynamicSlidingWindowCompressedLayer,
    caches.StaticCompressedLayer,
    caches.StaticSlidingWindowLayer,
    caches.StaticSlidingWindowCompressedLayer,
)
_OWN_ROW = "Give each sample a row of its own."


def read_inputs(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook. The layers get `hipattn_starts`, as in `Packing.starts`."""
    if model.config._attn_implementation != IMPLEMENTATION:
        return None
    inputs = {**{_POSITIONAL[index]: each for index, each in enumerate(args)}, **kwargs}
    tokens = inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]
    if tokens is None:
        return None  # for the model to refuse
    mask, cache = inputs.get("attention_mask"), inputs.get("cache", inputs.get("past_key_values"))
    wants_weights = inputs.get("output_attentions")
    if model.config.output_attentions if wants_weights is None else wants_weights:
        refuse('output_attentions, which needs "eager"')
    is_causal = inputs.get("is_causal")
    if not (getattr(model.config, "is_causal", True) if is_causal is None else is_causal):
        refuse("is_causal=False")
    if cache is not None:
        _check_cache(cache)
    if mask is not None and not isinstance(mask, dict):
        _check_mask(mask, tokens, cache)

    starts = inputs["hipattn_starts"] = _find_starts(inputs, tokens)
    # With these, transformers would lay the indexer's keys out in a way that knows neither rows nor padding.
    offsets = inputs.pop("cu_seq_lens_q", None)
    if starts is not None and model.config.model_type == "deepseek_v4":
        obstacle = f"a packed batch in DeepSeek V4, whose compressors mix neighbouring tokens. {_OWN_ROW}"
        if offsets is not None or inputs.get("seq_idx") is not None:
            refuse(obstacle)
        assert_async(~has_several_samples(starts), refusal(obstacle))
    elif starts is not None and cache is not None:
        _require_empty(cache, has_several_samples(starts), "a packed batch whose cache is not empty")
    if mask is None and cache is None and inputs.get("position_ids") is not None:
        # Without one, transformers waits for the device to look for samples itself.
        inputs["attention_mask"] = tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
    return (), inputs


def _check_cache(cache: Any) -> None:
    if not isinstance(cache, (caches.DynamicCache, caches.StaticCache)):
        refuse(f"a {type(cache).__name__}: use a DynamicCache or a StaticCache")
    if cache.offloading:
        refuse("a cache that is offloaded")
    if not cache.layers or any(type(layer) not in _CACHE_LAYERS for layer in cache.layers):
        refuse(f"a {type(cache).__name__} that was not made with config=model.config")
    is_packed = getattr(cache, "hipattn_is_packed", None)
    if is_packed is not None:
        _require_empty(cache, is_packed, "more tokens for a cache that a packed batch has filled")
        cache.hipattn_is_packed = None


def _require_empty(cache: Any, is_packed: Tensor, obstacle: str) -> None:
    assert_async(~(is_packed & (cache.get_seq_length() > 0)), refusal(f"{obstacle}. {_OWN_ROW}"))


def _check_mask(mask: Any, tokens: Tensor, cache: Any) -> None:
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        refuse("an attention_mask that is not [batch, tokens]")
    past = 0 if cache is None else cache.get_seq_length()
    # A static cache keeps its length on the device, and its mask may go on past the new tokens.
    length = tokens.size(1) + (0 if isinstance(past, Tensor) else past)
    is_too_long = mask.size(1) > length and not isinstance(cache, caches.StaticCache)
    if mask.size(0) != tokens.size(0) or mask.size(1) < length or is_too_long:
        refuse(f"an attention_mask of shape {list(mask.shape)} for {tokens.size(0)} rows of {length} tokens")


def _find_starts(inputs: dict[str, Any], tokens: Tensor) -> Tensor | None:
    batch, length = tokens.shape[:2]
    if length == 1:
        return None
    if inputs.get("cu_seq_lens_q") is not None:
        return starts_from_ids(ids_from_offsets(inputs["cu_seq_lens_q"].to(tokens.device), batch, length))
    if inputs.get("seq_idx") is not None:
        return starts_from_ids(inputs["seq_idx"])
    if inputs.get("position_ids") is None:
        return None
    return starts_from_positions(inputs["position_ids"], _is_real(inputs, length))


def _is_real(inputs: dict[str, Any], length: int) -> Tensor | None:
    """Bool `[B, S]`: the new tokens that are not padding."""
    mask, cache = inputs.get("attention_mask"), inputs.get("cache", inputs.get("past_key_values"))
    if mask is None:
        return None
    if isinstance(mask, Tensor):
        past = 0 if cache is None else cache.get_seq_length()
        return mask[:, torch.arange(length, device=mask.device) + past].bool()
    # `generate` has made the layers' masks, as it does for a static cache.
    if "sliding_attention" in mask:
        return read_window(mask["sliding_attention"], length)[..., -1] >= 0
    return read_counts(mask.get("indexed_attention"), length).seen > 0
