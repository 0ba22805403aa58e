"""Admits "hipattn" to transformers' continuous batching, which has hooks for the attention function alone.

Every wrapper here only passes the call on for another attention.
"""

import functools
from collections.abc import Callable
from typing import Any

import transformers
from transformers.generation import continuous_batching

from hipattn._integrations.transformers.paged_attention import attend_to_pages
from hipattn._integrations.transformers.paged_cache import PAGED, add_pages, staging_bytes_per_token

# 5.15 gives sliding layers wrong indices, and 5.18 has another cache.
_RELEASES = ("5.16", "5.17")
_NAMES = ("hipattn", PAGED)


@functools.cache
def adapt_continuous_batching() -> None:
    _wrap(continuous_batching.ContinuousBatchingManager, "__init__", _start_manager)
    if not _is_served():
        return
    transformers.AttentionInterface.register(PAGED, attend_to_pages)
    cache, initialization = continuous_batching.cache, continuous_batching.initialization
    for module in (continuous_batching.continuous_api, cache, initialization):
        _wrap(module, "is_flash_attention_requested", _is_like_flash)
    _wrap(initialization, "ensure_decode_fast_path_is_available", _keep_block_tables)
    _wrap(cache.PagedAttentionCache, "__init__", _make_cache)
    handler = cache.PagedAttentionMemoryHandler
    handler.activation_peak = property(functools.partial(_peaks_with_staging, handler.activation_peak.fget))


def _is_served() -> bool:
    return ".".join(transformers.__version__.split(".")[:2]) in _RELEASES


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` takes the original function before its arguments."""
    original = getattr(owner, name)
    setattr(
        owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    )


def _start_manager(
    original: Callable[..., None], manager: Any, model: Any, *args: Any, **kwargs: Any
) -> None:
    is_ours = model.config._attn_implementation in _NAMES
    if is_ours and not _is_served():
        releases = " or ".join(_RELEASES)
        raise NotImplementedError(
            f'continuous batching with "hipattn" needs transformers {releases}, but this is '
            f'{transformers.__version__}. Install one of those, or use generate() or "sdpa".'
        )
    original(manager, model, *args, **kwargs)
    if is_ours and model.device.type == "cpu":  # transformers only asks whether the machine has a GPU
        options = manager.continuous_batching_config
        options.use_cuda_graph, options.use_async_batching = (False, False), False


def _is_like_flash(
    original: Callable[..., Any],
    config: Any = None,
    requested_attention_implementation: str | None = None,
    version: Any = None,
) -> Any:
    """Any other attention is swapped for flash-attn if that is installed, has memory set aside for its
    masks, and by default gets no graphs."""
    name = requested_attention_implementation if config is None else config._attn_implementation
    return (
        version is None if name in _NAMES else original(config, requested_attention_implementation, version)
    )


def _keep_block_tables(original: Callable[..., None], config: Any, *args: Any, **kwargs: Any) -> None:
    """transformers would turn them off for all but flash-attn."""
    if config._attn_implementation != PAGED:
        original(config, *args, **kwargs)


def _make_cache(original: Callable[..., None], cache: Any, *args: Any, **kwargs: Any) -> None:
    original(cache, *args, **kwargs)
    if cache.config._attn_implementation == PAGED:
        add_pages(cache)


def _peaks_with_staging(original: Callable[..., Any], handler: Any) -> Any:
    """The first number of each peak is its bytes for each token of a batch."""
    peaks = original(handler)
    if handler.config._attn_implementation != PAGED:
        return peaks
    _, layer_types = continuous_batching.cache.group_layers_by_attn_type(handler.config)
    staging = staging_bytes_per_token(handler) if "sliding_attention" in layer_types else 0
    return {name: (per_token + staging, *others) for name, (per_token, *others) in peaks.items()}
