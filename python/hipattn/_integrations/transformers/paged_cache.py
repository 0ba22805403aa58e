"""transformers' paged cache as the kernels' pages, and a step's indices as their block tables.

A sliding layer's cache is a ring of one window, so a chunk of new tokens overwrites keys that its first
queries still see. So new tokens go first to staging slots behind the cache, and to the ring after attention.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hipattn._compat.dynamo import mark_static_address

PAGED = "paged|hipattn"
"""What transformers calls "hipattn" during continuous batching."""


class Blocks(NamedTuple):
    """A step of full attention."""

    key_starts: Tensor
    slots: Tensor
    """Of the new tokens."""
    table: Tensor


class Ring(NamedTuple):
    """A step of sliding attention, which reads pages of one token."""

    key_starts: Tensor
    slots: Tensor
    staging_slots: Tensor
    key_slots: Tensor
    """Of every sequence's keys, end to end."""
    key_numbers: Tensor
    """`[sequences, keys]`, the places in `key_slots`. All groups share it, as a table for each is large."""

    def make_table(self) -> Tensor:
        return self.key_slots.index_select(0, self.key_numbers.flatten()).view(self.key_numbers.shape)


class Step(NamedTuple):
    groups: dict[int, Blocks | Ring]
    """transformers divides the layers into groups, whose layers share their blocks' numbers."""
    cached_layers: set[int]


def staging_bytes_per_token(memory_handler: Any) -> int:
    return int(2 * memory_handler.group_size * memory_handler.page_size * memory_handler.cache_dtype.itemsize)


def add_pages(cache: Any) -> None:
    """Gives a new cache `hipattn_pages`: k and v `[blocks, block size, Hk, D]` for each layer of a group."""
    staging_blocks = (
        -(-cache.max_batch_tokens // cache.block_size) if cache.num_sliding_attention_groups else 0
    )

    def as_pages(tensors: list[Tensor], index: int) -> Tensor:
        slots, *head_shape = cache.cache_shape
        if staging_blocks:
            # The cache takes most of the memory, so the old tensor goes first. No kernel reads its zeros.
            tensors[index] = tensors[index].new_empty(0)
            memory = tensors[index].new_empty((slots + staging_blocks * cache.block_size, *head_shape))
            tensors[index] = memory[:slots]
        else:
            memory = tensors[index]
        pages = memory.view(-1, cache.block_size, *head_shape)
        mark_static_address(pages)
        return pages

    cache.hipattn_pages = [
        (as_pages(cache.key_cache, index), as_pages(cache.value_cache, index))
        for index in range(len(cache.key_cache))
    ]


def read_step(inputs: Mapping[str, Any]) -> Step:
    """Reads no tensor on the host. Its shapes depend only on what transformers' graphs are keyed by."""
    return Step(_read_groups(inputs), set())


def _read_groups(inputs: Mapping[str, Any]) -> dict[int, Blocks | Ring]:
    cache = inputs["cache"]
    if inputs["block_table"] is not None:
        starts, tables = inputs["cu_seq_lens_k"], inputs["block_table"].unbind()
        return {group: _decode_step(table, starts, cache.block_size) for group, table in enumerate(tables)}
    is_sliding = [hasattr(allocator, "sliding_window") for allocator in cache.group_cache_managers]
    full = [group for group, slides in enumerate(is_sliding) if not slides]
    sliding = [group for group, slides in enumerate(is_sliding) if slides]
    return {
        **(_full_steps(inputs, full) if full else {}),
        **(_sliding_steps(inputs, sliding) if sliding else {}),
    }


def _decode_step(table: Tensor, starts: Tensor, block_size: int) -> Blocks:
    """transformers gives a table, but no slots, when each sequence has one query. Padding has no keys."""
    lengths = starts.diff()
    last = (lengths - 1).clamp(min=0)
    blocks = table.gather(1, (last // block_size).long()[:, None])[:, 0]
    return Blocks(starts, torch.where(lengths > 0, blocks * block_size + last % block_size, -1), table)


def _full_steps(inputs: Mapping[str, Any], groups: list[int]) -> dict[int, Blocks]:
    """A sequence starts a block, so every `block_size`th of its keys names one."""
    starts, longest = _key_sizes(inputs, "full_attention")
    block_size = inputs["cache"].block_size
    numbers = _key_numbers(starts, (longest + block_size - 1) // block_size, block_size)
    steps = {}
    for group in groups:
        read, written = inputs["read_index"][group], inputs["write_index"][group]
        key_slots = read if read.numel() else written  # There is no list to read if all keys are new.
        steps[group] = Blocks(starts, written, (key_slots[numbers] // block_size).int())
    return steps


def _sliding_steps(inputs: Mapping[str, Any], groups: list[int]) -> dict[int, Ring]:
    cache, tokens = inputs["cache"], inputs["write_index"][groups[0]].size(0)
    starts, longest = _key_sizes(inputs, "sliding_attention")
    widest = cache.config.sliding_window - 1 + inputs["max_seqlen_q"]
    # For a graph, transformers cuts `longest` to the size of the cache, which a chunk of new tokens may pass.
    width = min(widest, longest if longest < cache.num_pages else longest + inputs["max_seqlen_q"])
    numbers = _key_numbers(starts, width, 1)
    first_staging = cache.cache_shape[0]
    staging = torch.arange(first_staging, first_staging + tokens, dtype=torch.int32, device=starts.device)
    steps = {}
    for group in groups:
        read, key_slots = inputs["read_index"][group], staging
        if read.numel():
            is_new = read == cache.sentinel_index
            key_slots = torch.where(is_new, is_new.cumsum(0) + (first_staging - 1), read).int()
        steps[group] = Ring(starts, inputs["write_index"][group], staging, key_slots, numbers)
    return steps


def _key_sizes(inputs: Mapping[str, Any], layer_type: str) -> tuple[Tensor, int]:
    """Where each sequence's keys start, and the most of any. A hybrid model has them by type of layer."""
    starts, longest = inputs["cu_seq_lens_k"], inputs["max_seqlen_k"]
    return (starts[layer_type], longest[layer_type]) if isinstance(starts, dict) else (starts, longest)


def _key_numbers(starts: Tensor, columns: int, step: int) -> Tensor:
    """Every `step`th key of each sequence. Columns past its end, which are not read, stay in the batch."""
    offsets = torch.arange(columns, dtype=starts.dtype, device=starts.device) * step
    return (starts[:-1, None] + offsets).clamp_(max=starts[-1] - 1)
