"""Sparse attention in torch ops, in bounded memory. It serves CPU tensors."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hipattn._ops.sparse.records import read_records

_MOST_ELEMENTS = 2**24  # of the keys that are gathered at once


class Gathered(NamedTuple):
    """The keys of some tokens."""

    keys: Tensor
    """`[tokens, topk, Hk, D]`, with zeros for those that are left out."""
    is_seen: Tensor
    """`[tokens, topk]`."""
    is_missing: Tensor
    """`[tokens]`: the list names a key that the cache lacks."""


def gather(pages: Tensor, slots: Tensor) -> Gathered:
    """From a cache `[pages, page size, Hk, D]`, or one of records. Negative slots are left out."""
    capacity = pages.size(0) * pages.size(1)
    is_seen = (slots >= 0) & (slots < capacity)
    seen = slots[is_seen].long()
    if pages.element_size() == 1:
        rows = read_records(pages, seen)[:, None]
    else:
        rows = pages[seen // max(pages.size(1), 1), seen % max(pages.size(1), 1)]
    keys = rows.new_zeros((*slots.shape, *rows.shape[1:]))
    keys[is_seen] = rows
    return Gathered(keys, is_seen, (slots >= capacity).any(1))


def token_chunks(q: Tensor, elements_of_token: int) -> Iterator[tuple[int, slice]]:
    step = max(1, _MOST_ELEMENTS // max(elements_of_token, 1))
    for sequence, first in itertools.product(range(q.size(0)), range(0, q.size(1), step)):
        yield sequence, slice(first, first + step)


def sum_type(q: Tensor) -> torch.dtype:
    return torch.promote_types(q.dtype, torch.float32)


def scale_for(q: Tensor, scale: float | None) -> float:
    return max(q.size(-1), 1) ** -0.5 if scale is None else scale


def _grouped(rows: Tensor, key_heads: int) -> Tensor:
    """`[tokens, H, ...]` as `[tokens, Hk, H / Hk, ...]`. A dense copy, as einsum sums by the strides."""
    dense = rows.to(sum_type(rows), copy=True, memory_format=torch.contiguous_format)
    return torch.unflatten(dense, 1, (key_heads, rows.size(1) // max(key_heads, 1)))


def logits_of(q: Tensor, gathered: Gathered, scale: float) -> Tensor:
    """`[tokens, Hk, H / Hk, topk]`, for q `[tokens, H, D]`."""
    keys = gathered.keys.to(sum_type(q))
    logits = torch.einsum("thgd,tnhd->thgn", _grouped(q, keys.size(2)), keys) * scale
    return logits.masked_fill(~gathered.is_seen[:, None, None], -math.inf)


def softmax(logits: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """The weights and lse. The weights have a last column for the sinks, which is 0 if there are none."""
    sink = logits.new_full(logits.shape[1:3], -math.inf) if sinks is None else sinks.view(logits.shape[1:3])
    logits = torch.cat([logits, sink.to(logits.dtype).expand(logits.shape[:3])[..., None]], dim=3)
    largest = logits.amax(3, keepdim=True)
    # An infinite sink is its row's largest logit, and takes all of the weight or none.
    weights = (logits - largest).masked_fill(logits == largest, 0).exp().masked_fill(largest == -math.inf, 0)
    total = weights.sum(3, keepdim=True)
    return weights / total.clamp(min=1), (largest + total.log())[..., 0]


def weighted_sum(weights: Tensor, values: Tensor, is_missing: Tensor) -> Tensor:
    """`[tokens, H, Dv]`."""
    out = torch.einsum("thgn,tnhd->thgd", weights[..., :-1], values.to(weights.dtype))
    return spoilt(out, is_missing)


def spoilt(rows: Tensor, is_missing: Tensor) -> Tensor:
    """`[tokens, Hk, H / Hk, ...]` as `[tokens, H, ...]`, with NaN for the tokens that miss a key."""
    return rows.masked_fill(is_missing.view(-1, *[1] * (rows.dim() - 1)), math.nan).flatten(1, 2)


def _chunks(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor
) -> Iterator[tuple[tuple[int, slice], Gathered, Tensor]]:
    elements = indices.size(2) * max(q.size(2), k.size(2) * (k.size(3) + v.size(3)))
    for sequence, tokens in token_chunks(q, elements):
        keys, values = (gather(x[sequence, None], indices[sequence, tokens]) for x in (k, v))
        yield (sequence, tokens), keys, values.keys


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    sinks: Tensor | None,
    scale: float | None,
    out: Tensor,
    lse: Tensor,
) -> None:
    for at, gathered, values in _chunks(q, k, v, indices):
        weights, log_sum = softmax(logits_of(q[at], gathered, scale_for(q, scale)), sinks)
        out[at] = weighted_sum(weights, values, gathered.is_missing)
        lse.mT[at] = spoilt(log_sum, gathered.is_missing)


def gradients(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    sinks: Tensor | None,
    scale: float | None,
) -> Sequence[Tensor]:
    """Of q, k, v and sinks, in the type of the sums."""
    dtype, key_heads, scale = sum_type(q), k.size(2), scale_for(q, scale)
    grad_q, grad_k, grad_v = (x.new_zeros(x.shape, dtype=dtype) for x in (q, k, v))
    grad_sinks = q.new_zeros(q.size(2), dtype=dtype)
    for at, gathered, values in _chunks(q, k, v, indices):
        weights, _ = softmax(logits_of(q[at], gathered, scale), sinks)
        weights[gathered.is_missing] = math.nan
        incoming = _grouped(grad_out[at], key_heads)
        grad_weights = torch.nn.functional.pad(
            torch.einsum("thgd,tnhd->thgn", incoming, values.to(dtype)), (0, 1)
        )
        grad_logits = grad_weights - (weights * grad_weights).sum(3, keepdim=True)
        if grad_lse is not None:
            grad_logits += _grouped(grad_lse.mT[at], key_heads)[..., None]
        grad_logits *= weights
        grad_sinks += grad_logits[..., -1].sum(0).flatten()
        grad_scores = grad_logits[..., :-1].masked_fill(~gathered.is_seen[:, None, None], 0) * scale
        grad_q[at] = spoilt(
            torch.einsum("thgn,tnhd->thgd", grad_scores, gathered.keys.to(dtype)), gathered.is_missing
        )
        keys = indices[at][gathered.is_seen]
        for gradient, left, right in (
            (grad_k, grad_scores, _grouped(q[at], key_heads)),
            (grad_v, weights[..., :-1], incoming),
        ):
            gradient[at[0]].index_add_(
                0, keys, torch.einsum("thgn,thgd->tnhd", left, right)[gathered.is_seen]
            )
    return grad_q, grad_k, grad_v, grad_sinks
