"""All that differs between transformers' releases in continuous batching.

A cache's layout is private, and one that has changed could be misread with no error. So a release is served
only once tests/integrations/test_transformers_batching.py has passed on it.
"""

import functools
from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor
from transformers.generation import continuous_batching

from hipattn._compat.dynamo import mark_static_address
from hipattn._integrations.transformers.paged_cache import Layer, Layout, Rows

OLDEST, NEWEST = (5, 16), (5, 27)  # 5.15 gives sliding layers wrong indices.


def installed_release() -> tuple[int, ...]:
    return tuple(int(number) for number in transformers.__version__.split(".")[:2])


_RELEASE = installed_release()
_HAS_SECTORS = _RELEASE >= (5, 18)

MASKS_PAGED_STEPS = _RELEASE < (5, 24)
"""Whether models make a mask in continuous batching, if their attention has a function for masks."""
MOST_QUERIES, MOST_KEYS = (
    ("max_seqlen_q", "max_seqlen_k") if _RELEASE < (5, 19) else ("max_length_q", "max_length_k")
)
BLOCK_TABLE_CHECK = (
    "ensure_decode_fast_path_is_available" if _RELEASE < (5, 27) else "ensure_block_table_is_available"
)
MODULES_THAT_FAVOUR_FLASH = ("cache", "initialization") if _RELEASE < (5, 27) else ("initialization",)


def lay_out(cache: Any) -> Layout:
    """Takes a cache that is still empty, and adds its staging rows."""
    return _lay_out_sectors(cache) if _HAS_SECTORS else _lay_out_blocks(cache)


def budget_staging(is_ours: Callable[[Any], bool]) -> None:
    """All layers share the staging of sectors. 5.27 measures it, and before that the gather's budget pays."""
    if not _HAS_SECTORS:
        handler = continuous_batching.cache.PagedAttentionMemoryHandler
        peaks = functools.partial(_peaks_with_staging, is_ours, handler.activation_peak.fget)
        handler.activation_peak = property(peaks)


def _lay_out_sectors(cache: Any) -> Layout:
    """All is in one tensor. A block has, for each layer of a group, a page of keys and one of values."""
    allocators = list(cache.cache_allocators.values())
    page_size, size = allocators[0].tokens_per_page, cache.cache_tensor.numel()
    staging_pages, first_staging_page = -(-cache.max_batch_tokens // page_size), 0
    ring = cache.cache_allocators.get("sliding_attention")
    if ring is not None:
        first_staging_page = size // ring.bytes_per_page
        # Each layer's pages start one later than those of the layer before.
        _grow(cache.cache_tensor, size + (staging_pages + ring.pages_per_block - 1) * ring.bytes_per_page)
    memory = cache.cache_tensor.view(cache.dtype)
    mark_static_address(memory)
    layers = {}
    for group, allocator in enumerate(allocators):
        heads, head_size = allocator.num_key_value_heads, allocator.head_dim
        pages = cache.cache_tensor.numel() // allocator.bytes_per_page - (allocator.pages_per_block - 1)
        for place, index in enumerate(allocator.layer_indices):
            k, v = (Rows(memory, (2 * place + half) * page_size * heads * head_size) for half in (0, 1))
            layers[index] = Layer(group, k, v, (heads, head_size), pages)
    windows = [getattr(allocator, "sliding_window", None) for allocator in allocators]
    mark = allocators[0].sentinel_index
    return Layout(layers, windows, page_size, 2 * page_size, first_staging_page, mark, cache.max_tokens_read)


def _lay_out_blocks(cache: Any) -> Layout:
    """The nth layers of all groups share a tensor of keys, and one of values."""
    (rows, heads, head_size), page_size = cache.cache_shape, cache.block_size
    windows = [getattr(allocator, "sliding_window", None) for allocator in cache.group_cache_managers]
    first_staging_page = rows // page_size
    pages = first_staging_page + (-(-cache.max_batch_tokens // page_size) if any(windows) else 0)

    def with_staging(tensor: Tensor) -> Rows:
        memory = tensor.detach()  # transformers' own tensor keeps its shape
        _grow(memory, pages * page_size * heads * head_size)
        mark_static_address(memory)
        return Rows(memory, 0)

    keys, values = ([with_staging(each) for each in half] for half in (cache.key_cache, cache.value_cache))
    layers = {
        index: Layer(group, keys[place], values[place], (heads, head_size), pages)
        for index, (group, place) in cache.layer_index_to_group_indices.items()
    }
    mark = cache.sentinel_index
    return Layout(layers, windows, page_size, page_size, first_staging_page, mark, cache.num_pages)


def _grow(tensor: Tensor, elements: int) -> None:
    """Its views stay valid. The cache takes most of the memory, so the old bytes go first."""
    if elements > tensor.numel():
        tensor.untyped_storage().resize_(0)
        tensor.resize_(elements).zero_()


def _peaks_with_staging(is_ours: Callable[[Any], bool], original: Callable[..., Any], handler: Any) -> Any:
    """The first number of each peak is its bytes for each token of a batch."""
    peaks = original(handler)
    _, layer_types = continuous_batching.cache.group_layers_by_attn_type(handler.config)
    if not is_ours(handler.config) or "sliding_attention" not in layer_types:
        return peaks
    staging = 2 * handler.group_size * handler.page_size * handler.cache_dtype.itemsize
    return {name: (per_token + staging, *others) for name, (per_token, *others) in peaks.items()}
