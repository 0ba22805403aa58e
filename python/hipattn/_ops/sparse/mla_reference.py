"""FlashMLA's functions and the append of records in torch ops. They serve CPU tensors."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hipattn._ops.common.overlap import require_own_memory
from hipattn._ops.sparse.records import write_records
from hipattn._ops.sparse.reference import (
    Gathered,
    gather,
    logits_of,
    scale_for,
    softmax,
    spoilt,
    token_chunks,
    weighted_sum,
)


class MlaCall(NamedTuple):
    """The arguments of the private op. Without pages, it is `flash_mla_sparse_fwd` on a batch of one."""

    q: Tensor
    k: Tensor
    indices: Tensor | None
    lengths: Tensor | None
    extra_k: Tensor | None
    extra_indices: Tensor | None
    extra_lengths: Tensor | None
    block_table: Tensor | None
    sinks: Tensor | None
    scale: float | None
    value_size: int
    is_paged: bool
    causal: bool

    @property
    def most_keys(self) -> int:
        if self.block_table is not None:
            return self.block_table.size(1) * self.k.size(1)
        return sum(each.size(2) for each in (self.indices, self.extra_indices) if each is not None)


def attend(call: MlaCall, out: Tensor, lse: Tensor, max_logits: Tensor) -> None:
    """Fills the results. `lse` and `max_logits` are `[B, S, H]`."""
    for at in token_chunks(call.q, call.most_keys * max(call.q.size(2), call.k.size(2) * call.q.size(3))):
        gathered = (
            _listed_keys(call, at) if call.block_table is None else _sequence_keys(call, call.block_table, at)
        )
        logits = logits_of(call.q[at], gathered, scale_for(call.q, call.scale))
        out[at] = weighted_sum(
            softmax(logits, call.sinks)[0], gathered.keys[..., : call.value_size], gathered.is_missing
        )
        log_sum = logits.logsumexp(3)
        lse[at] = spoilt(log_sum.masked_fill(log_sum == -math.inf, math.inf), gathered.is_missing)
        max_logits[at] = spoilt(
            torch.nn.functional.pad(logits, (0, 1), value=-math.inf).amax(3), gathered.is_missing
        )


def _listed_keys(call: MlaCall, at: tuple[int, slice]) -> Gathered:
    parts = []
    for cache, indices, lengths in (
        (call.k, call.indices, call.lengths),
        (call.extra_k, call.extra_indices, call.extra_lengths),
    ):
        if cache is not None and indices is not None:
            slots = indices[at]
            if lengths is not None:
                slots = slots.masked_fill(
                    torch.arange(slots.size(1)) >= lengths.expand(call.q.shape[:2])[at][:, None], -1
                )
            parts.append(gather(cache if call.is_paged else cache[at[0], None], slots))
    keys, is_seen, is_missing = zip(*parts, strict=True)
    return Gathered(torch.cat(keys, 1), torch.cat(is_seen, 1), torch.stack(is_missing).any(0) & call.is_paged)


def _sequence_keys(call: MlaCall, block_table: Tensor, at: tuple[int, slice]) -> Gathered:
    assert call.lengths is not None
    (pages, page_size), tokens, length = call.k.shape[:2], call.q.size(1), int(call.lengths[at[0], 0])
    is_invalid = not 0 <= length <= call.most_keys
    positions = torch.arange(0 if is_invalid else length)
    page = block_table[at[0], positions // page_size].long()
    is_invalid = is_invalid or bool(((page < 0) | (page >= pages)).any())
    ends = length - (tokens - 1 - torch.arange(tokens)[at[1]]) * call.causal
    keys = gather(call.k, (page * page_size + positions % page_size)[None]).keys
    return Gathered(
        keys.expand(len(ends), -1, -1, -1), positions < ends[:, None], torch.full(ends.shape, is_invalid)
    )


def append_records(k: Tensor, k_cache: Tensor, slot_mapping: Tensor, is_fnuz: bool) -> None:
    if len(slot_mapping) == 0:
        return
    require_own_memory({"k_cache": k_cache}, {"k": k, "slot_mapping": slot_mapping})
    tokens = ((slot_mapping >= 0) & (slot_mapping < k_cache.size(0) * k_cache.size(1))).nonzero()[:, 0]
    write_records(k[tokens], typed_codes(k_cache, is_fnuz), slot_mapping[tokens].long())


def typed_codes(cache: Tensor, is_fnuz: bool) -> Tensor:
    return cache.view(torch.float8_e4m3fnuz if is_fnuz else torch.float8_e4m3fn)
