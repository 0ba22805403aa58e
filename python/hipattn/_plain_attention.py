"""Attention in plain torch ops, a chunk at a time. It serves CPU tensors, and in float64 is the reference."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

# Elements in a chunk's largest temporary, unless one row or one head's keys need more.
_CPU_CHUNK = 1 << 21
_GPU_CHUNK = 1 << 26


@dataclass(frozen=True)
class Options:
    """The arguments of `flash_attn` beyond q, k and v. Causal attention is `window_right = 0`."""

    mask: Tensor | None = None
    seqlens_q: Tensor | None = None
    seqlens_k: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    scale: float | None = None
    window_left: int = -1
    window_right: int = -1
    top_left: bool = False
    softcap: float = 0.0


@dataclass(frozen=True)
class _Chunk:
    batches: slice
    key_heads: slice
    heads: slice
    rows: slice


def attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, dtype: torch.dtype, out: Tensor, lse: Tensor
) -> None:
    """Fills `out` and `lse`, computing in `dtype`. Shapes are those of `flash_attn`."""
    if lse.numel() == 0:
        return
    with torch.autocast(q.device.type, enabled=False):
        for chunk in _chunks(q, k, v):
            if chunk.rows.start == 0:
                keys, values = (_key_rows(tensor, options.seqlens_k, chunk, dtype) for tensor in (k, v))
            queries = _heads_first(q[chunk.batches, chunk.rows, chunk.heads], dtype)
            scores = _grouped_product(queries, keys.transpose(2, 3))
            scores = _logits(scores, options, chunk, q.shape)
            sinks = None if options.sinks is None else options.sinks[chunk.heads]
            weights, lse[chunk.batches, chunk.heads, chunk.rows] = _softmax(scores, sinks)
            result = _grouped_product(weights.to(dtype), values)
            out[chunk.batches, chunk.rows, chunk.heads] = result.transpose(1, 2)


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


def _key_rows(tensor: Tensor, seqlens: Tensor | None, chunk: _Chunk, dtype: torch.dtype) -> Tensor:
    rows = _heads_first(tensor[chunk.batches, :, chunk.key_heads], dtype)
    if seqlens is None:
        return rows
    index = torch.arange(rows.size(2), device=rows.device)
    return rows.masked_fill(index[:, None] >= seqlens[chunk.batches, None, None, None], 0)


def _grouped_product(left: Tensor, right: Tensor) -> Tensor:
    """[B, H, M, K] times [B, Hk, K, N], with no copy of a key head for each of its query heads."""
    batch, heads, rows, inner = left.shape
    key_heads = right.size(1)
    product = left.reshape(batch, key_heads, heads // key_heads * rows, inner) @ right
    return product.view(batch, heads, rows, right.size(3))


def _logits(scores: Tensor, options: Options, chunk: _Chunk, q_shape: torch.Size) -> Tensor:
    """Applies scale, softcap and biases, and gives -inf to each key that is not visible."""
    batch, length, heads, size = q_shape
    keys = scores.size(3)

    def lengths(seqlens: Tensor | None, full: int) -> Tensor | int:
        return full if seqlens is None else seqlens[chunk.batches, None, None, None].long().clamp(0, full)

    length_q, length_k = lengths(options.seqlens_q, length), lengths(options.seqlens_k, keys)
    row = torch.arange(chunk.rows.start, chunk.rows.stop, device=scores.device)[:, None]
    key = torch.arange(keys, device=scores.device)
    position = row if options.top_left else row + length_k - length_q

    visible = (row < length_q) & (key < length_k)
    if 0 <= options.window_left < length + keys:
        visible = visible & (key >= position - options.window_left)
    if 0 <= options.window_right < length + keys:
        visible = visible & (key <= position + options.window_right)

    scores = scores * (1 / math.sqrt(max(size, 1)) if options.scale is None else options.scale)
    if options.softcap > 0:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    if options.alibi_slopes is not None:
        slopes = options.alibi_slopes.expand(batch, heads)[chunk.batches, chunk.heads, None, None]
        scores = scores - slopes.to(torch.promote_types(slopes.dtype, scores.dtype)) * (position - key).abs()
    if options.mask is not None:
        mask = options.mask.expand(batch, heads, length, keys)[chunk.batches, chunk.heads, chunk.rows]
        if mask.dtype == torch.bool:
            visible = visible & mask
        else:
            scores = scores + mask
    return scores.masked_fill(~visible, -math.inf)


def _softmax(logits: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Weights and log-sum-exp. A row that sees nothing has weights of 0 and a log-sum-exp of -inf."""
    keys = logits.size(3)
    if sinks is not None:
        logits = torch.cat([logits, sinks[:, None, None].expand(*logits.shape[:3], 1)], 3)
    blind = (logits == -math.inf).all(3, keepdim=True)
    logits = logits.masked_fill(blind, 0)
    weights = logits.softmax(3).masked_fill(blind, 0)
    return weights[..., :keys], logits.logsumexp(3).masked_fill(blind[..., 0], -math.inf)
