"""Admits "hipattn" to transformers' continuous batching, which has hooks for the attention function alone.

Every wrapper here only passes the call on for another attention.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.generation import continuous_batching

from hipattn._integrations.transformers import paged_releases as releases
from hipattn._integrations.transformers.paged_attention import PAGED, attend_to_pages, leave_to_attention
from hipattn._integrations.transformers.paged_cache import read_step

_NAMES = ("hipattn", PAGED)


@functools.cache
def adapt_continuous_batching() -> None:
    manager = continuous_batching.ContinuousBatchingManager
    _wrap(manager, "__init__", _start_manager)
    if not _is_served():
        return
    transformers.AttentionInterface.register(PAGED, attend_to_pages)
    _wrap(manager, "switch_to_cb_friendly_attn", _keep_attention)
    for name in releases.MODULES_THAT_FAVOUR_FLASH:
        _wrap(getattr(continuous_batching, name), "is_flash_attention_requested", _is_like_flash)
    _wrap(continuous_batching.initialization, releases.BLOCK_TABLE_CHECK, _keep_block_tables)
    _wrap(continuous_batching.PagedAttentionCache, "__init__", _make_cache)
    for name in ("__init__", "reset"):
        _wrap(continuous_batching.continuous_api.ContinuousBatchProcessor, name, _clear_inputs)
    _wrap(continuous_batching.model_runner.ModelRunner, "compute_batch", _compute_batch)
    releases.budget_staging(_is_ours)


def is_paged_step(inputs: dict[str, Any]) -> bool:
    return "read_index" in inputs and hasattr(inputs.get("cache"), "hipattn_layout")


def run_paged_step(forward: Callable[..., Any], model: Any, args: Any, inputs: dict[str, Any]) -> Any:
    sizes = inputs[releases.MOST_QUERIES], inputs[releases.MOST_KEYS]
    step = read_step(inputs["cache"].hipattn_layout, inputs, *sizes)
    outputs = forward(model, *args, **inputs, hipattn_step=step)
    step.require_every_layer(model)
    return outputs


def _is_served() -> bool:
    return releases.OLDEST <= releases.installed_release() <= releases.NEWEST


def _is_ours(config: Any) -> bool:
    return config.get_text_config()._attn_implementation in _NAMES


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` takes the original function before its arguments."""
    original = getattr(owner, name)
    setattr(
        owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    )


def _start_manager(
    original: Callable[..., None], manager: Any, model: Any, *args: Any, **kwargs: Any
) -> None:
    is_ours = _is_ours(model.config)
    if is_ours:
        _check_start(model)
    original(manager, model, *args, **kwargs)
    if is_ours and model.device.type == "cpu":  # transformers only asks whether the machine has a GPU
        options = manager.continuous_batching_config
        options.use_cuda_graph, options.use_async_batching = (False, False), False


def _check_start(model: Any) -> None:
    if not _is_served():
        oldest, newest = (".".join(map(str, each)) for each in (releases.OLDEST, releases.NEWEST))
        raise NotImplementedError(
            f'continuous batching with "hipattn" needs transformers {oldest} to {newest}, but this is '
            f'{transformers.__version__}. Install one of those, or use generate() or "sdpa".'
        )
    if getattr(model.config.get_text_config(), "kv_lora_rank", None) is not None:
        raise NotImplementedError(
            f'{type(model).__name__} has latent attention, whose paged cache "hipattn" can\'t read in place: '
            "use generate()"
        )


def _keep_attention(
    original: Callable[..., None], manager: Any, model: Any, *args: Any, **kwargs: Any
) -> None:
    """transformers would swap it for flash-attn, or refuse it."""
    if not _is_ours(model.config):
        original(manager, model, *args, **kwargs)
    elif releases.MASKS_PAGED_STEPS and model.config._attn_implementation != PAGED:
        manager._original_attn_impl = model.config._attn_implementation
        model.set_attn_implementation(PAGED)


def _is_like_flash(original: Callable[..., Any], config: Any, version: Any = None) -> Any:
    """Any other attention has memory set aside for its masks, and by default gets no graphs."""
    return version is None if _is_ours(config) else original(config, version=version)


def _keep_block_tables(original: Callable[..., None], config: Any, *args: Any, **kwargs: Any) -> None:
    """transformers would turn them off for all but flash-attn."""
    if not _is_ours(config):
        original(config, *args, **kwargs)


def _make_cache(original: Callable[..., None], cache: Any, *args: Any, **kwargs: Any) -> None:
    original(cache, *args, **kwargs)
    if not _is_ours(cache.config):
        return
    layout = releases.lay_out(cache)
    rings = (layer for layer in layout.layers.values() if layout.windows[layer.group] is not None)
    rows = max((layer.pages * layout.page_stride for layer in rings), default=0)
    if rows > torch.iinfo(torch.int32).max:
        raise ValueError(
            f"the cache has {rows} rows of keys and values, more than a sliding layer's int32 table can "
            "name: lower num_blocks or max_memory_percent"
        )
    cache.hipattn_layout, cache.update = layout, leave_to_attention


def _clear_inputs(original: Callable[..., None], processor: Any, *args: Any, **kwargs: Any) -> None:
    original(processor, *args, **kwargs)
    _await_inputs(processor.cache)


def _compute_batch(original: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
    if not runner.cb_config.use_async_batching:  # whose inputs have a stream and events of their own
        _await_inputs(runner.cache)
    original(runner, *args, **kwargs)


def _await_inputs(cache: Any) -> None:
    """transformers writes them on the current stream, for which its others don't wait."""
    if hasattr(cache, "hipattn_layout") and cache.device.type == "cuda":
        torch.cuda.current_stream(cache.device).synchronize()
