"""Reads a packed batch's samples, or a step of continuous batching, once, where they enter a model.

transformers looks for samples only if there is no cache and no `attention_mask`, and many models hand their
`position_ids` to neither the mask nor the attention function. There is no hook for a model's inputs that sees
every model, so each class's `forward` is wrapped. For another attention, the wrapper only passes the call on.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel
from transformers.utils.import_utils import is_tracing

from hipattn._compat.internals import assert_async
from hipattn._integrations.transformers.batching import is_paged_step, run_paged_step
from hipattn._integrations.transformers.masks import PatternMask
from hipattn._integrations.transformers.packing import (
    Packing,
    has_several_samples,
    ids_from_offsets,
    running,
    starts_from_ids,
    starts_from_positions,
)
from hipattn._integrations.transformers.snapshot import snapshot
from hipattn._integrations.transformers.sparse_blocks import read_real_keys
from hipattn._integrations.transformers.towers import pass_offsets_in_module_of

_OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k")
_LENGTHS = (*_OFFSETS, "max_length_q", "max_length_k")
# In these, tokens meet only where the mask lets them.
_MASKED_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "deepseek_sparse_attention")
_NGRAM_OPTIONS = ("trigram_input", "encoder_hash_byte_group_size")  # MobileBERT's and BLT's
_RELATIVE_POSITION_OPTIONS = ("rope_parameters", "relative_attention_num_buckets")


@functools.cache
def watch_models() -> None:
    """Both the classes that exist, and those that are imported later."""
    init_subclass = PreTrainedModel.__init_subclass__.__func__

    def init_and_watch(cls: Any, /, **options: Any) -> None:
        init_subclass(cls, **options)
        _watch(cls)

    PreTrainedModel.__init_subclass__ = classmethod(init_and_watch)
    for each in PreTrainedModel.__subclasses__():
        _watch(each)


def _watch(cls: Any) -> None:
    pass_offsets_in_module_of(cls)
    owner = next(each for each in cls.__mro__ if "forward" in vars(each))
    if owner is not torch.nn.Module and getattr(cls.forward, "hipattn_wraps", None) is None:
        cls.forward = _watched(cls.forward, "ALL_ATTENTION_FUNCTIONS" in dir(inspect.getmodule(owner)))
    for each in cls.__subclasses__():
        _watch(each)


def _watched(forward: Callable[..., Any], uses_interface: bool) -> Callable[..., Any]:
    names = tuple(inspect.signature(forward).parameters)[1:]

    @functools.wraps(forward)
    def forward_by_samples(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "hipattn_step" not in kwargs and is_paged_step(kwargs):
            return run_paged_step(forward, self, args, kwargs)
        if "hipattn_step" in kwargs or self.config._attn_implementation != "hipattn":
            return forward(self, *args, **kwargs)
        outer, packing = running.packing, None
        if "input_ids" in names or "position_ids" in names:
            # The layers read these again when a checkpoint recomputes them.
            kwargs.update({name: snapshot(kwargs[name]) for name in _OFFSETS if kwargs.get(name) is not None})
            inputs = {**{names[index]: each for index, each in enumerate(args[: len(names)])}, **kwargs}
            if hasattr(self.config, "index_block_size"):
                kwargs["hipattn_real_keys"] = read_real_keys(inputs.get("attention_mask"))
            has_own_attention = not (uses_interface or self._supports_attention_backend)
            packing = _read_packing(self, inputs, "position_ids" in names, has_own_attention)
        elif outer is not None:  # a vision or audio tower, which has been handed the text's offsets
            kwargs = {name: value for name, value in kwargs.items() if name not in _LENGTHS}
        if packing is None and outer is None:
            return forward(self, *args, **kwargs)
        running.packing = packing
        try:
            outputs = forward(self, *args, **kwargs)
        finally:
            running.packing = outer
        if packing is not None:
            _finish(self, packing, outer, outputs)
        return outputs

    # Dynamo limits the recompilations of each code object, so the classes must not share one.
    wrapper: Any = forward_by_samples
    wrapper.__code__, wrapper.hipattn_wraps = wrapper.__code__.replace(), forward
    return forward_by_samples


def _read_packing(
    model: Any, inputs: dict[str, Any], takes_positions: bool, has_own_attention: bool
) -> Packing | None:
    """None if each row is one sample, or if the caller's own mask or offsets say what the queries see."""
    # transformers 5.24 has renamed `past_key_values`, and takes both names.
    mask, cache = inputs.get("attention_mask"), inputs.get("cache", inputs.get("past_key_values"))
    cache = cache if isinstance(cache, Cache) else None
    has_offsets = all(inputs.get(name) is not None for name in _OFFSETS)
    if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
        for each in mask.values() if isinstance(mask, dict) else (mask,):
            if isinstance(each, PatternMask) and each.is_untouched() and not has_offsets:
                _check_cache(model, cache)
                _check_prepared_mask(model, each, inputs.get("position_ids"))
        return None
    if not has_offsets:
        _check_cache(model, cache)
    packing = _find_samples(inputs, cache, has_offsets)
    if packing is None:
        return None

    is_packed = has_several_samples(packing.starts)
    if not has_offsets and not is_tracing(is_packed) and not is_packed:
        return None
    obstacle = _obstacle(model, inputs, takes_positions, packing.starts.size(1))
    if obstacle is None and cache is not None and not _is_empty(cache):
        if has_offsets and not has_own_attention:  # they place the samples among the cached keys too
            return None
        obstacle = "its cache is not empty" + (", or is static" if is_tracing(is_packed) else "")
    if obstacle is None:
        packing.has_own_attention = has_own_attention
        return packing
    _refuse(model, is_packed, obstacle)
    return None


def _find_samples(inputs: dict[str, Any], cache: Any, has_offsets: bool) -> Packing | None:
    tokens = inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]
    if has_offsets and tokens is not None:
        offsets = inputs["cu_seq_lens_q"].to(tokens.device, torch.int32)
        return Packing(starts_from_ids(ids_from_offsets(offsets, tokens.size(0), tokens.size(1))), offsets)
    if inputs.get("seq_idx") is not None:
        return Packing(starts_from_ids(inputs["seq_idx"]))
    positions, mask = inputs.get("position_ids"), inputs.get("attention_mask")
    if not _may_restart(positions):
        return None
    length = positions.size(-1)
    if mask is not None and mask.size(1) != length:
        # A static cache's mask may go on past the new tokens.
        first = cache.get_seq_length() if cache is not None else mask.size(1) - length
        mask = mask[:, (torch.arange(length, device=mask.device) + first).clamp(0, mask.size(1) - 1)]
    return Packing(starts_from_positions(positions, None if mask is None else mask.bool()))


def _may_restart(positions: Any) -> TypeGuard[Tensor]:
    return isinstance(positions, Tensor) and 1 <= positions.dim() <= 3 and positions.size(-1) > 1


def _obstacle(model: Any, inputs: dict[str, Any], takes_positions: bool, length: int) -> str | None:
    """Why no mask can give each sample the results that it has alone."""
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder or inputs.get("encoder_hidden_states") is not None:
        return "every sample would attend to all of the encoder's states"
    layers = getattr(config, "layer_types", None) or ()
    is_stateful = getattr(model, "_is_stateful", False)  # From transformers 5.25, only the layers' types say.
    if is_stateful or any(layer not in _MASKED_LAYERS for layer in layers):
        return "its recurrent, convolutional, compressing or indexing layers mix tokens outside attention"
    if any(getattr(config, option, None) for option in _NGRAM_OPTIONS):
        return "its embeddings mix neighbouring tokens"
    is_relative = any(getattr(config, option, None) for option in _RELATIVE_POSITION_OPTIONS)
    if not is_relative and not (takes_positions and inputs.get("position_ids") is not None):
        return "it needs position_ids for that" if takes_positions else "it takes no position_ids"
    if getattr(config, "attn_temperature_tuning", False) and length >= config.floor_scale:
        return f"it scales queries by their place in the row from token {config.floor_scale} on"
    return None


def _is_empty(cache: Any) -> bool:
    """False if that can't be read."""
    length = cache.get_seq_length()
    return not (isinstance(length, Tensor) and is_tracing(length)) and bool(length == 0)


def _check_cache(model: Any, cache: Any) -> None:
    is_packed = getattr(cache, "hipattn_is_packed", None)
    if is_packed is not None:
        obstacle = "a packed batch has filled its cache, and new tokens would see every sample"
        _refuse(model, is_packed & (cache.get_seq_length() > 0), obstacle)
        cache.hipattn_is_packed = None


def _check_prepared_mask(model: Any, mask: PatternMask, positions: Any) -> None:
    """`generate` makes the masks for a static cache itself, before any model has seen `position_ids`."""
    pattern, (_, _, queries, keys) = mask.contents.pattern, mask.shape
    if pattern.is_packed or not _may_restart(positions) or is_tracing(positions):
        return
    if positions.size(-1) == queries <= keys:
        is_real = None
        if pattern.visible is not None:
            diagonal = pattern.diagonal_keys(queries, keys, mask.device)
            is_real = pattern.visible.take_along_dim(diagonal, 3)[:, 0, :, 0]
        is_packed = has_several_samples(starts_from_positions(positions, is_real))
        _refuse(model, is_packed, "its mask was made beforehand, without them")


def _finish(model: Any, packing: Packing, outer: Packing | None, outputs: Any) -> None:
    is_packed = has_several_samples(packing.starts)
    if not packing.is_honoured:
        _refuse(model, is_packed, "it does not attend through a mask that hipattn has made")
        return
    if outer is not None:
        outer.is_honoured = True
    results = tuple(outputs.values()) if isinstance(outputs, dict) else outputs
    for each in results if isinstance(results, tuple) else ():
        if isinstance(each, Cache):
            each.hipattn_is_packed = is_packed


def _refuse(model: Any, is_packed: Tensor, obstacle: str) -> None:
    message = (
        f'{type(model).__name__} with "hipattn" can\'t keep the samples of a packed batch apart: {obstacle}. '
        "Give each sample a row of its own."
    )
    if is_tracing(is_packed):
        assert_async(~is_packed, message)
    elif is_packed:
        raise ValueError(message)
