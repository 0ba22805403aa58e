"""The scores of listed keys and the indexer's gradients in PyTorch, a chunk at a time."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hipattn._ops.indexer.reference import Inputs, dense_copy, masked_keys

_CHUNK_ELEMENTS = 1 << 22
_CHUNK_SLOTS = 2048


@dataclass(frozen=True)
class _Chunk:
    """Some tokens of one batch, and some slots of their rows of scores. A slot holds a key."""

    place: tuple[int, slice, slice]
    q: Tensor
    weights: Tensor
    """[token, head, 1]"""
    keys: Tensor
    """[token, slot], and 0 for a slot that is skipped."""
    is_skipped: Tensor
    k: Tensor
    """[token, slot, column], with zeros for a slot that is skipped."""
    scales: Tensor
    """[token, slot]"""


def listed_scores(inputs: Inputs, indices: Tensor, dtype: torch.dtype) -> Tensor:
    out = indices.new_empty(indices.shape, dtype=dtype)
    for chunk in _chunks(inputs, indices, dtype):
        out[chunk.place] = (chunk.weights * (chunk.q @ chunk.k.mT).relu_()).sum(1) * chunk.scales
    return out.masked_fill_(indices < 0, -torch.inf).masked_fill_(indices >= inputs.keys, torch.nan)


def gradients(inputs: Inputs, indices: Tensor | None, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of q, k and weights, in `grad`'s type. indexer_training.h has the formulas."""
    grad_q, grad_k, grad_weights = (grad.new_zeros(x.shape) for x in (inputs.q, inputs.k, inputs.weights))
    for chunk in _chunks(inputs, indices, grad.dtype):
        batch, tokens, _ = chunk.place
        factors = (dense_copy(grad[chunk.place], grad.dtype) * chunk.scales).masked_fill_(chunk.is_skipped, 0)
        dots = chunk.q @ chunk.k.mT
        grad_dots = (chunk.weights * factors[:, None]).masked_fill_(dots <= 0, 0)
        grad_weights[batch, tokens] += (dots.relu_() * factors[:, None]).sum(2)
        grad_q[batch, tokens] += grad_dots @ chunk.k
        terms = (grad_dots.mT @ chunk.q).masked_fill_(chunk.is_skipped[..., None], 0)
        grad_k[batch].index_add_(0, chunk.keys.flatten(), terms.flatten(0, 1))
    return grad_q, grad_k, grad_weights


def _chunks(inputs: Inputs, indices: Tensor | None, dtype: torch.dtype) -> Iterator[_Chunk]:
    batches, tokens, heads, head_size = inputs.q.shape
    slots = inputs.keys if indices is None else indices.size(2)
    if 0 in (inputs.keys, slots):
        return
    width = max(heads, head_size, 1)
    slot_step = min(slots, _CHUNK_SLOTS)
    token_step = max(1, _CHUNK_ELEMENTS // max(slot_step * width, heads * head_size, slots))
    for batch, first in itertools.product(range(batches), range(0, tokens, token_step)):
        rows = slice(first, min(first + token_step, tokens))
        if indices is None:
            skipped = masked_keys(inputs, (slice(batch, batch + 1), rows))[0]
            listed = torch.arange(slots, device=skipped.device).expand(skipped.shape)
        else:
            listed = indices[batch, rows].long()
            skipped = (listed < 0) | (listed >= inputs.keys)
        q, weights = (dense_copy(x[batch, rows], dtype) for x in (inputs.q, inputs.weights[..., None]))
        for part in (slice(slot, slot + slot_step) for slot in range(0, slots, slot_step)):
            is_skipped = skipped[:, part]
            keys = listed[:, part].masked_fill(is_skipped, 0)
            k = dense_copy(inputs.k[batch][keys], dtype).masked_fill_(is_skipped[..., None], 0)
            scales = q.new_full(keys.shape, inputs.scale)
            if inputs.k_scale is not None:
                scales *= inputs.k_scale[batch][keys]
            yield _Chunk((batch, rows, part), q, weights, keys, is_skipped, k, scales)
