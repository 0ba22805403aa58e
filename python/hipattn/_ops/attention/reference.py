"""The reference attention, in torch ops, a chunk at a time. It serves CPU tensors, and judges the kernels."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hipattn._ops.attention.dropout import factors

# Elements in a chunk's largest temporary, unless one row or one head's keys need more.
_CPU_CHUNK = 1 << 21
_GPU_CHUNK = 1 << 26


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `flash_attn` after q, k and v. csrc/torch/attention/options.h gives the ops these."""

    mask: Tensor | None = None
    scale: float | None = None
    causal: bool = False
    causal_top_left: bool = False
    seqlens_q: Tensor | None = None
    seqlens_k: Tensor | None = None
    window_left: int = -1
    window_right: int = -1
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    dropout_p: float = 0.0
    block_mask: Tensor | None = None
    block_rows: int = 0
    block_keys: int = 0
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    """`attend` reads neither: its callers decode the cache."""
    num_splits: int = 0

    dropout_seed: Tensor | None = None
    first_sequence: int = 0
    """Where the batch starts in a larger one. Dropout's masks depend on it."""
    is_invalid: bool = False
    """Its offsets or pages lie outside their tensors, so every result is NaN."""

    @property
    def may_hide_keys(self) -> bool:
        """From every query, though they lie within `seqlens_k`."""
        return (
            self.mask is not None
            or self.block_mask is not None
            or self.seqlens_q is not None
            or self.window_left >= 0
            or self.causal_top_left
        )


class Gradients(NamedTuple):
    """Sums to add to, each None if it is not wanted. That of the mask has 4 dimensions."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    mask: Tensor | None
    sinks: Tensor | None


class Whole(NamedTuple):
    """Of attention over more keys than the call has. Both are `[B, H, Sq]`."""

    lse: Tensor
    delta: Tensor
    """Each row's sum of the output times its gradient."""


class _Chunk(NamedTuple):
    batches: slice
    key_heads: slice
    heads: slice
    rows: slice


class _Step(NamedTuple):
    """The forward pass of a chunk, up to its weights. Heads come before rows."""

    chunk: _Chunk
    queries: Tensor
    keys: Tensor
    values: Tensor
    scores: Tensor
    """Scaled and capped, with no bias."""
    weights: Tensor
    """The last column is the sink's, if there is one."""
    lse: Tensor
    dropout: Tensor | None
    """A factor for each weight."""

    def dropped(self, tensor: Tensor) -> Tensor:
        tensor = tensor[..., : self.keys.size(2)]
        return tensor if self.dropout is None else tensor * self.dropout

    def sum_over_rows(self, factors: Tensor, by_row: Tensor) -> Tensor:
        """Shaped as the chunk's part of k."""
        return (_by_key_head(factors, self.keys).mT @ _by_key_head(by_row, self.keys)).transpose(1, 2)

    def part_of(self, mask: Tensor) -> Tensor:
        """A view of what broadcasts to the chunk's scores."""
        index = zip((self.chunk.batches, self.chunk.heads, self.chunk.rows), mask.shape, strict=False)
        return mask[tuple(slice(1) if size == 1 else each for each, size in index)]


def attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, dtype: torch.dtype, out: Tensor, lse: Tensor
) -> None:
    """Fills `out` and `lse`, computing in `dtype`. Shapes are those of `flash_attn`."""
    if options.is_invalid:
        out.fill_(math.nan)
        lse.fill_(math.nan)
        return
    with torch.autocast(q.device.type, enabled=False):
        for step in _steps(q, k, v, options, dtype):
            chunk = step.chunk
            lse[chunk.batches, chunk.heads, chunk.rows] = step.lse
            result = _grouped_product(step.dropped(step.weights).to(dtype), step.values)
            out[chunk.batches, chunk.rows, chunk.heads] = result.transpose(1, 2)


def write_signed_weights(q: Tensor, k: Tensor, v: Tensor, options: Options, weights: Tensor) -> None:
    """Into `[B, H, Sq, Sk]`: each over its row's largest, and negative where dropout drops it."""
    with torch.autocast(q.device.type, enabled=False):
        for step in _steps(q, k, v, options, torch.float32):
            relative = step.weights / step.weights.amax(3, keepdim=True).clamp_min(torch.finfo().tiny)
            signed = relative if step.dropout is None else torch.where(step.dropout == 0, -relative, relative)
            weights[step.chunk.batches, step.chunk.heads, step.chunk.rows] = signed


def add_gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    grad_out: Tensor,
    grad_lse: Tensor,
    sums: Gradients,
    whole: Whole | None = None,
) -> None:
    """The backward pass of `attend`, or of the `whole` that it is a part of, in the type of `grad_lse`."""
    if options.is_invalid:
        for total in sums:
            if total is not None:
                total.fill_(math.nan)
        return
    dtype = grad_lse.dtype
    with torch.autocast(q.device.type, enabled=False):
        for step in _steps(q, k, v, options, dtype):
            chunk, keys = step.chunk, k.size(1)
            of_queries = (chunk.batches, chunk.rows, chunk.heads)
            of_keys = (chunk.batches, slice(None), chunk.key_heads)
            of_scores = (chunk.batches, chunk.heads, chunk.rows)
            weights = step.weights[..., :keys].to(dtype)
            if whole is not None:
                lse = whole.lse[of_scores]
                weights = weights * (step.lse - lse).exp().masked_fill(lse.isinf(), 0)[..., None]
            # A row that sees no key passes nothing on, whatever it is given.
            empty_rows = (weights == 0).all(3, keepdim=True)
            incoming = _heads_first(grad_out[of_queries], dtype).masked_fill(empty_rows, 0)
            grad_weights = step.dropped(_grouped_product(incoming, step.values.mT))
            mean = (weights * grad_weights).sum(3) if whole is None else whole.delta[of_scores]
            mean, by_lse = mean[..., None], grad_lse[of_scores][..., None]
            # In a sharp softmax the first two cancel exactly, and must not take digits from the third.
            grads = (weights * (grad_weights - mean + by_lse)).masked_fill(empty_rows, 0)
            delta = mean - by_lse

            if sums.sinks is not None:
                sink_weights = step.weights[..., keys:]
                sums.sinks[chunk.heads] -= (
                    (sink_weights * delta).masked_fill(sink_weights == 0, 0).sum((0, 2, 3))
                )
            if sums.mask is not None:
                part = step.part_of(sums.mask)
                part += grads.sum_to_size(part.shape)
            if options.softcap > 0:
                grads = grads * (1 - (step.scores / options.softcap).square())
            grads = grads * _scale(options, q.size(3))
            if sums.q is not None:
                sums.q[of_queries] += _grouped_product(grads, step.keys).transpose(1, 2)
            if sums.k is not None:
                sums.k[of_keys] += step.sum_over_rows(grads, step.queries)
            if sums.v is not None:
                sums.v[of_keys] += step.sum_over_rows(step.dropped(weights), incoming)


def seen_keys(queries: int, keys: int, window_left: int) -> range:
    """Those that any of the queries sees, aligned bottom right."""
    return range(max(keys - queries - window_left, 0) if window_left >= 0 else 0, keys)


def _steps(q: Tensor, k: Tensor, v: Tensor, options: Options, dtype: torch.dtype) -> Iterator[_Step]:
    if 0 in q.shape[:3]:
        return
    for chunk in _chunks(q, k, v):
        if chunk.rows.start == 0:
            all_keys, all_values = (
                _unpadded(tensor[chunk.batches, :, chunk.key_heads], options.seqlens_k, chunk, 0, dtype)
                for tensor in (k, v)
            )
        positions, visible = _visibility(options, chunk, q.shape, all_keys)
        keys, values = all_keys, all_values
        if options.may_hide_keys:
            # A weight of 0 would not cancel NaN or infinity.
            hidden = ~_seen_by_any(visible, keys)
            keys, values = keys.masked_fill(hidden, 0), values.masked_fill(hidden, 0)
        rows = q[chunk.batches, chunk.rows, chunk.heads]
        queries = _unpadded(rows, options.seqlens_q, chunk, chunk.rows.start, dtype)
        scores = _grouped_product(queries, keys.transpose(2, 3)) * _scale(options, q.size(3))
        if options.softcap > 0:
            scores = options.softcap * torch.tanh(scores / options.softcap)
        sinks = None if options.sinks is None else options.sinks[chunk.heads]
        logits = _with_biases(scores, positions, options, chunk, q.shape).masked_fill(~visible, -math.inf)
        weights, lse = _softmax(logits, sinks)
        dropout = _dropout_factors(options, chunk, q.shape, k.size(1), dtype)
        yield _Step(chunk, queries, keys, values, scores, weights, lse, dropout)


def _scale(options: Options, head_size: int) -> float:
    return 1 / math.sqrt(max(head_size, 1)) if options.scale is None else options.scale


def _dropout_factors(
    options: Options, chunk: _Chunk, q_shape: torch.Size, keys: int, dtype: torch.dtype
) -> Tensor | None:
    if options.dropout_seed is None:
        return None
    batch, rows, heads = (torch.arange(size, device=options.dropout_seed.device) for size in q_shape[:3])
    numbered_heads = (options.first_sequence + batch[chunk.batches, None]) * len(heads) + heads[chunk.heads]
    return factors(options.dropout_p, options.dropout_seed, numbered_heads, rows[chunk.rows], keys, dtype)


def _chunks(q: Tensor, k: Tensor, v: Tensor) -> Iterator[_Chunk]:
    batch, length, heads, size = q.shape
    _, keys, key_heads, value_size = v.shape
    group = heads // key_heads
    budget = _CPU_CHUNK if k.device.type == "cpu" else _GPU_CHUNK
    per_row = group * max(keys, size, value_size, 1)
    per_head = max(length * per_row, keys * max(size, value_size))
    batch_step, head_step, row_step = (
        max(budget // cost, 1) for cost in (key_heads * per_head, per_head, per_row)
    )
    for first_batch, head, row in itertools.product(
        range(0, batch, batch_step), range(0, key_heads, head_step), range(0, length, row_step)
    ):
        yield _Chunk(
            slice(first_batch, first_batch + batch_step),
            slice(head, head + head_step),
            slice(head * group, (head + head_step) * group),
            slice(row, min(row + row_step, length)),
        )


def _heads_first(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A fresh, dense copy, so that the result does not depend on the strides or alignment of an input."""
    return tensor.transpose(1, 2).to(dtype, memory_format=torch.contiguous_format, copy=True)


def _unpadded(
    tensor: Tensor, seqlens: Tensor | None, chunk: _Chunk, first: int, dtype: torch.dtype
) -> Tensor:
    """A chunk's tokens, which start at `first`, with heads first and zeros for padding."""
    rows = _heads_first(tensor, dtype)
    if seqlens is None:
        return rows
    index = first + torch.arange(rows.size(2), device=rows.device)
    return rows.masked_fill(index[:, None] >= seqlens[chunk.batches, None, None, None], 0)


def _by_key_head(tensor: Tensor, keys: Tensor) -> Tensor:
    """[B, H, M, K] as [B, Hk, H / Hk * M, K]."""
    batch, heads, rows, columns = tensor.shape
    return tensor.reshape(batch, keys.size(1), heads // keys.size(1) * rows, columns)


def _grouped_product(left: Tensor, right: Tensor) -> Tensor:
    """[B, H, M, K] times [B, Hk, K, N], with no copy of a key head for each of its query heads."""
    return (_by_key_head(left, right) @ right).view(*left.shape[:3], right.size(3))


def _visibility(options: Options, chunk: _Chunk, q_shape: torch.Size, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Each query's position among the keys, and whether it sees each key. Both broadcast to the scores."""
    length, count = q_shape[1], keys.size(2)

    def lengths(seqlens: Tensor | None, full: int) -> Tensor | int:
        return full if seqlens is None else seqlens[chunk.batches, None, None, None].long().clamp(0, full)

    length_q, length_k = lengths(options.seqlens_q, length), lengths(options.seqlens_k, count)
    row = torch.arange(chunk.rows.start, chunk.rows.stop, device=keys.device)[None, None, :, None]
    key = torch.arange(count, device=keys.device)
    positions = row if options.causal_top_left else row + length_k - length_q

    visible = (row < length_q) & (key < length_k)
    if 0 <= options.window_left < length + count:
        visible = visible & (key >= positions - options.window_left)
    window_right = 0 if options.causal else options.window_right
    if 0 <= window_right < length + count:
        visible = visible & (key <= positions + window_right)
    if options.mask is not None:
        mask = _mask_of(options.mask, chunk, q_shape, count)
        visible = visible & (mask if mask.dtype == torch.bool else mask != -math.inf)
    if options.block_mask is not None:
        rows_of_blocks, keys_of_blocks = -(-length // options.block_rows), -(-count // options.block_keys)
        blocks = options.block_mask.expand(q_shape[0], q_shape[2], rows_of_blocks, keys_of_blocks)
        of_rows = blocks[chunk.batches, chunk.heads].index_select(2, row.flatten() // options.block_rows)
        visible = visible & of_rows.index_select(3, key // options.block_keys)
    return positions, visible


def _seen_by_any(visible: Tensor, keys: Tensor) -> Tensor:
    """Of each key of each key head. It broadcasts to `keys`."""
    seen = visible.any(2)
    if seen.size(1) > 1:
        seen = torch.unflatten(seen, 1, (keys.size(1), -1)).any(2)
    return seen[..., None]


def _mask_of(mask: Tensor, chunk: _Chunk, q_shape: torch.Size, keys: int) -> Tensor:
    batch, length, heads, _ = q_shape
    return mask.expand(batch, heads, length, keys)[chunk.batches, chunk.heads, chunk.rows]


def _with_biases(
    scores: Tensor, positions: Tensor, options: Options, chunk: _Chunk, q_shape: torch.Size
) -> Tensor:
    if options.alibi_slopes is not None:
        slopes = options.alibi_slopes.expand(q_shape[0], q_shape[2])[chunk.batches, chunk.heads, None, None]
        distances = (positions - torch.arange(scores.size(3), device=scores.device)).abs()
        scores = scores - slopes.to(torch.promote_types(slopes.dtype, scores.dtype)) * distances
    if options.mask is not None and options.mask.dtype != torch.bool:
        scores = scores + _mask_of(options.mask, chunk, q_shape, scores.size(3))
    return scores


def _softmax(logits: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Weights and log-sum-exp. A row that sees nothing has weights of 0 and a log-sum-exp of -inf."""
    if sinks is not None:
        logits = torch.cat([logits, sinks[:, None, None].expand(*logits.shape[:3], 1)], 3)
    empty_rows = (logits == -math.inf).all(3, keepdim=True)
    logits = logits.masked_fill(empty_rows, 0)
    weights = logits.softmax(3).masked_fill(empty_rows, 0)
    return weights, logits.logsumexp(3).masked_fill(empty_rows[..., 0], -math.inf)
