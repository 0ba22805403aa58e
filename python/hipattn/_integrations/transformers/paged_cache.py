"""transformers' paged cache as the kernels' pages, and a step's indices as their block tables.

transformers' indices count rows, each one token's keys or values. The kernels' slots count only the rows of a
layer's own pages, between which others may lie.

A sliding layer's cache is a ring of one window, so a chunk of new tokens overwrites keys that its first
queries still see. So new tokens go first to staging rows behind the cache, and to the ring after attention.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    """A layer's keys, or its values. Compiled code can't write inputs that alias, so it makes the views."""

    memory: Tensor
    offset: int
    """Of row 0, in elements."""


class Layer(NamedTuple):
    group: int
    """transformers divides the layers into groups, whose layers share their indices."""
    keys: Rows
    values: Rows
    head_shape: tuple[int, int]
    pages: int
    """With those for staging."""


class Layout(NamedTuple):
    layers: dict[int, Layer]
    windows: list[int | None]
    """Of each group."""
    page_size: int
    page_stride: int
    """In rows."""
    first_staging_page: int
    new_key_mark: int
    """Stands for each new token among the rows that a sliding layer reads."""
    capacity: int
    """transformers cuts a padded step's longest sequence to this many keys."""

    def pages_of(self, layer: Layer) -> tuple[Tensor, Tensor]:
        return _views(layer, layer.pages, self.page_size, self.page_stride)

    def rows_of(self, layer: Layer) -> tuple[Tensor, Tensor]:
        """As pages of one token. Those of k and v may overlap, so they can only be read."""
        return _views(layer, (layer.pages - 1) * self.page_stride + self.page_size, 1, 1)

    def slots_at(self, rows: Tensor) -> Tensor:
        return rows // self.page_stride * self.page_size + rows % self.page_size

    def rows_at(self, slots: Tensor) -> Tensor:
        return slots // self.page_size * self.page_stride + slots % self.page_size


def _views(layer: Layer, pages: int, page_size: int, page_stride: int) -> tuple[Tensor, Tensor]:
    heads, size = layer.head_shape
    shape, strides = (pages, page_size, heads, size), (page_stride * heads * size, heads * size, size, 1)
    k, v = (rows.memory.as_strided(shape, strides, rows.offset) for rows in (layer.keys, layer.values))
    return k, v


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
    key_rows: Tensor
    """Of every sequence's keys, end to end."""
    key_numbers: Tensor
    """`[sequences, keys]`, the places in `key_rows`. All groups share it, as a table for each is large."""

    def make_table(self) -> Tensor:
        return self.key_rows.index_select(0, self.key_numbers.flatten()).view(self.key_numbers.shape)


class Step(NamedTuple):
    layout: Layout
    query_starts: Tensor
    groups: dict[int, Blocks | Ring]
    cached_layers: set[int]

    def require_every_layer(self, model: Any) -> None:
        """Any other layer has seen the new tokens alone, and as one sequence."""
        if len(self.cached_layers) != len(self.layout.layers):
            raise NotImplementedError(
                f"{len(self.cached_layers)} of {type(model).__name__}'s {len(self.layout.layers)} layers "
                'attend through "hipattn", but continuous batching needs all to: use generate()'
            )


def read_step(layout: Layout, inputs: Mapping[str, Any], most_queries: int, most_keys: Any) -> Step:
    """Reads no tensor on the host. Its shapes depend only on what transformers' graphs are keyed by."""
    groups: dict[int, Blocks | Ring] = {}
    full = [group for group, window in enumerate(layout.windows) if window is None]
    sliding = [group for group in range(len(layout.windows)) if group not in full]
    if full:
        starts, longest = (_for("full_attention", each) for each in (inputs["cu_seq_lens_k"], most_keys))
        if inputs["block_table"] is None:
            groups.update(_full_steps(layout, inputs, full, starts, longest))
        else:
            groups.update({each: _decode_step(layout, inputs["block_table"][each], starts) for each in full})
    if sliding:
        starts, longest = (_for("sliding_attention", each) for each in (inputs["cu_seq_lens_k"], most_keys))
        # A chunk of new tokens may pass the size of the cache.
        width = longest if longest < layout.capacity else longest + most_queries
        widest = max(window or 0 for window in layout.windows) - 1 + most_queries
        groups.update(_sliding_steps(layout, inputs, sliding, starts, min(width, widest)))
    return Step(layout, inputs["cu_seq_lens_q"], groups, set())


def _for(layer_type: str, value: Any) -> Any:
    return value[layer_type] if isinstance(value, dict) else value


def _decode_step(layout: Layout, table: Tensor, starts: Tensor) -> Blocks:
    """transformers gives a table, but no slots, when each sequence has one query. Padding has no keys."""
    table = table // (layout.page_stride // layout.page_size)  # It counts the pages in between too.
    lengths = starts.diff().long()
    last = (lengths - 1).clamp(min=0)
    pages = table.gather(1, last[:, None] // layout.page_size)[:, 0].long()
    slots = pages * layout.page_size + last % layout.page_size
    return Blocks(starts, torch.where(lengths > 0, slots, -1), table)


def _full_steps(
    layout: Layout, inputs: Mapping[str, Any], groups: list[int], starts: Tensor, longest: int
) -> dict[int, Blocks]:
    """A sequence starts a page, so every `page_size`th of its keys names one."""
    numbers = _key_numbers(starts, (longest + layout.page_size - 1) // layout.page_size, layout.page_size)
    steps = {}
    for group in groups:
        read, written = inputs["read_index"][group], inputs["write_index"][group]
        key_rows = read if read.numel() else written  # There is no list to read if all keys are new.
        steps[group] = Blocks(
            starts, layout.slots_at(written), (key_rows[numbers] // layout.page_stride).int()
        )
    return steps


def _sliding_steps(
    layout: Layout, inputs: Mapping[str, Any], groups: list[int], starts: Tensor, width: int
) -> dict[int, Ring]:
    numbers = _key_numbers(starts, width, 1)
    first, tokens = layout.first_staging_page * layout.page_size, inputs["write_index"][groups[0]].size(0)
    staging = torch.arange(first, first + tokens, device=starts.device)
    steps = {}
    for group in groups:
        read, written = inputs["read_index"][group], inputs["write_index"][group]
        if read.numel():
            is_new = read == layout.new_key_mark
            key_rows = torch.where(is_new, layout.rows_at(is_new.cumsum(0) + (first - 1)), read)
        else:
            key_rows = layout.rows_at(staging)
        steps[group] = Ring(starts, layout.slots_at(written), staging, key_rows.int(), numbers)
    return steps


def _key_numbers(starts: Tensor, columns: int, step: int) -> Tensor:
    """Every `step`th key of each sequence. Columns past its end, which are not read, stay in the batch."""
    offsets = torch.arange(columns, dtype=starts.dtype, device=starts.device) * step
    return (starts[:-1, None] + offsets).clamp_(max=starts[-1] - 1)
