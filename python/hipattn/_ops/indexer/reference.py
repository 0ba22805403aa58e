"""The indexer in PyTorch, on any device, a chunk of rows at a time."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_CHUNK_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Inputs:
    """The arguments of `torch.ops.hipattn._indexer_scores`, in order. indexer.h explains them."""

    q: Tensor
    k: Tensor
    weights: Tensor
    scale: float = 1.0
    causal: bool = False
    pos0: int = 0
    ratio: int = 1
    k_start: Tensor | None = None
    k_end: Tensor | None = None
    k_scale: Tensor | None = None
    round_to_half: bool = False
    use_fast_accum: bool = False
    block_table: Tensor | None = None
    positions: Tensor | None = None
    paged_keys: int = 0
    packed_dtype: torch.dtype | None = None
    topk: int | None = None
    sorted: bool = True
    shuffled: bool = False

    @property
    def keys(self) -> int:
        return self.k.size(1) if self.block_table is None else self.paged_keys

    @property
    def stored_keys(self) -> int:
        """The keys of a row that have a slot in k."""
        if self.block_table is None:
            return self.keys
        return min(self.keys, self.capacity) if self.k.size(0) else 0

    @property
    def capacity(self) -> int:
        """The keys of a sequence that k or the block table has room for."""
        return self.k.size(1) * (1 if self.block_table is None else self.block_table.size(1))


def scores(inputs: Inputs, dtype: torch.dtype) -> Tensor:
    """[B, T, N], computed in `dtype`."""
    out = inputs.q.new_empty((*inputs.q.shape[:2], inputs.keys), dtype=dtype)
    invalid = _invalid_sequences(inputs, inputs.keys)
    for rows, chunk, masked in _row_chunks(inputs, dtype):
        out[rows] = chunk if invalid is None else chunk.masked_fill_(invalid[rows[0]] & ~masked, torch.nan)
    return out


def top_keys(inputs: Inputs, dtype: torch.dtype, topk: int) -> Tensor:
    out = inputs.q.new_full((*inputs.q.shape[:2], topk), -1, dtype=torch.int32)
    for rows, chunk, masked in _row_chunks(inputs, dtype):
        order = chunk.argsort(dim=2, descending=True, stable=True)
        # A visible key may score -inf too, so the masked ones are moved behind it.
        is_masked, ranks = masked.gather(2, order).sort(dim=2, stable=True)
        listed, is_masked = order.gather(2, ranks[..., :topk]), is_masked[..., :topk]
        if not inputs.sorted:
            listed = listed.masked_fill(is_masked, inputs.keys).sort(dim=2).values
        out[rows][..., : listed.size(2)] = listed.masked_fill(is_masked, -1)
    invalid = _invalid_sequences(inputs, None)
    return out if invalid is None else out.masked_fill_(invalid, -1)


def _invalid_sequences(inputs: Inputs, keys_that_matter: int | None) -> Tensor | None:
    """[B, 1, 1]: whether each sees a key with no slot in a paged cache, among that many keys or all."""
    if inputs.block_table is None or inputs.q.size(1) == 0:
        return None
    batch, tokens = inputs.q.shape[:2]
    ends = _ends(inputs, (slice(0, batch), slice(0, tokens))).amax(1, keepdim=True)
    first_keys = torch.arange(inputs.block_table.size(1), device=ends.device) * inputs.k.size(1)
    is_seen = first_keys < ends.clamp(max=inputs.keys)
    is_missing = (inputs.block_table < 0) | (inputs.block_table >= inputs.k.size(0))
    overruns = (ends if keys_that_matter is None else ends.clamp(max=keys_that_matter)) > inputs.capacity
    return (overruns | (is_seen & is_missing).any(1, keepdim=True)).unsqueeze(2)


def _row_chunks(inputs: Inputs, dtype: torch.dtype) -> Iterator[tuple[tuple[slice, slice], Tensor, Tensor]]:
    """Some rows at a time: which they are, their scores, and which keys are masked from them."""
    batch, tokens, heads, head_size = inputs.q.shape
    if 0 in (batch, tokens, inputs.keys):
        return
    row_count = max(1, _CHUNK_ELEMENTS // max(inputs.keys, 256 * heads))
    token_step = min(tokens, row_count)
    batch_step = min(batch, row_count // token_step)
    key_step = max(1, _CHUNK_ELEMENTS // (batch_step * max(token_step * heads, head_size, 1)))

    for b, t in itertools.product(range(0, batch, batch_step), range(0, tokens, token_step)):
        rows = slice(b, min(b + batch_step, batch)), slice(t, min(t + token_step, tokens))
        q, weights = dense_copy(inputs.q[rows], dtype), dense_copy(inputs.weights[rows], dtype)
        chunk = q.new_empty((*q.shape[:2], inputs.keys))
        for n in range(0, inputs.stored_keys, key_step):
            keys = slice(n, min(n + key_step, inputs.stored_keys))
            k, k_scale = _keys_and_scales(inputs, rows[0], keys)
            dots = torch.unflatten(q.flatten(1, 2) @ dense_copy(k, dtype).mT, 1, q.shape[1:3])
            sums = (weights.unsqueeze(2) @ dots.relu_()).squeeze(2)
            if k_scale is not None:
                sums *= k_scale.unsqueeze(1)
            chunk[..., keys] = sums * inputs.scale
        masked = masked_keys(inputs, rows)
        yield rows, chunk.masked_fill_(masked, -torch.inf), masked


def dense_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Always a copy, so that neither strides nor alignment change the order of a sum."""
    return tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)


def _keys_and_scales(inputs: Inputs, batches: slice, keys: slice) -> tuple[Tensor, Tensor | None]:
    """Part of k and of k_scale, as [batch, key, ...]."""
    k, k_scale = inputs.k, inputs.k_scale
    if inputs.block_table is None:
        return k[batches, keys], None if k_scale is None else k_scale[batches, keys]
    pages, page_size = k.shape[:2]
    key = torch.arange(keys.start, keys.stop, device=k.device)
    # The keys of a page that does not exist are masked, or else their sequence is invalid.
    page, slot = inputs.block_table[batches][:, key // page_size].clamp(0, pages - 1), key % page_size
    if inputs.packed_dtype is None:
        scales = None if k_scale is None else k_scale[page, slot]
        if not inputs.shuffled:
            # Not every torch can index fp8.
            bits = k.view(torch.uint8) if k.element_size() == 1 else k
            return bits[page, slot].view(k.dtype), scales
    head_size, slot = inputs.q.size(3), slot[:, None]
    if inputs.packed_dtype is not None:
        scale_bytes = page_size * head_size + 4 * slot + torch.arange(4, device=k.device)
        scales = _page_bytes(k, page, scale_bytes).view(torch.float32).squeeze(2)
    column = torch.arange(head_size, device=k.device)
    if inputs.shuffled:
        key_bytes = slot // 16 * 16 * head_size + column // 16 * 256 + slot % 16 * 16 + column % 16
    else:
        key_bytes = slot * head_size + column
    return _page_bytes(k, page, key_bytes).view(inputs.packed_dtype or k.dtype), scales


def _page_bytes(cache: Tensor, page: Tensor, byte: Tensor) -> Tensor:
    """[batch, key, count]: each key's bytes, counted row after row through its page."""
    rows, row_bytes = cache.view(torch.uint8).flatten(2), cache.size(-1)
    return dense_copy(rows[page[..., None], byte[None] // row_bytes, byte[None] % row_bytes], torch.uint8)


def _ends(inputs: Inputs, rows: tuple[slice, slice]) -> Tensor:
    """[batch, token]: the first key that each token does not see, which may lie past the last key."""
    shape, device = inputs.q[rows].shape[:2], inputs.q.device
    ends = torch.full(shape, torch.iinfo(torch.int64).max, device=device)
    if inputs.causal:
        position = inputs.pos0 + torch.arange(rows[1].start, rows[1].stop, device=device)
        if inputs.positions is not None:
            position = position + inputs.positions[rows[0], None]
        ends = ends.minimum((position + 1) // inputs.ratio)
    return ends if inputs.k_end is None else ends.minimum(inputs.k_end[rows])


def masked_keys(inputs: Inputs, rows: tuple[slice, slice]) -> Tensor:
    key = torch.arange(inputs.keys, device=inputs.q.device)
    masked = key >= _ends(inputs, rows).unsqueeze(-1)
    return masked if inputs.k_start is None else masked | (key < inputs.k_start[rows].unsqueeze(-1))
