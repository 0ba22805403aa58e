"""The arguments of attention's private ops, and how the reference takes them a dense batch at a time."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hipattn._compat.internals import argument_names
from hipattn._ops.attention.fp8 import decoded, descales_at
from hipattn._ops.attention.reference import Options, seen_keys

Index = tuple[Any, ...]

INPUT_NAMES = list(
    itertools.takewhile(
        lambda name: name != "out_order", argument_names(torch.ops.hipattn._flash_attn.default)
    )
)


@dataclass(frozen=True, kw_only=True)
class Inputs(Options):
    """The arguments with which `_flash_attn` and its derivatives begin."""

    q: Tensor
    k: Tensor
    v: Tensor
    offsets_q: Tensor | None = None
    offsets_k: Tensor | None = None
    block_table: Tensor | None = None

    def as_arguments(self) -> list[Any]:
        return [getattr(self, name) for name in INPUT_NAMES]


def split_arguments(arguments: Sequence[Any]) -> tuple[Inputs, Sequence[Any]]:
    return Inputs(**dict(zip(INPUT_NAMES, arguments, strict=False))), arguments[len(INPUT_NAMES) :]


class DenseBatch(NamedTuple):
    """Where a dense batch with one dimension lies in a call."""

    queries: Index
    """In q and out."""
    keys: Index
    """In k and v."""
    rows: Index
    """In lse."""
    options: Options

    def operands(self, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor, Options]:
        k, v = decoded(inputs.k, inputs.v, self.keys, self.options.k_descale, self.options.v_descale)
        return inputs.q[self.queries], k, v, self.options


def dense_batches(inputs: Inputs) -> Iterator[DenseBatch]:
    """Together they cover every query."""
    if inputs.offsets_q is not None:
        yield from _packed_sequences(inputs, inputs.offsets_q.tolist(), key_offsets(inputs))
        return
    batch = inputs.q.shape[:-3]

    def part_of(mask: Tensor | None, outer: Index) -> Tensor | None:
        return None if mask is None else mask.expand(*batch, *(1, 1, 1, *mask.shape)[-3:])[outer]

    for number, outer in enumerate(itertools.product(*map(range, batch[:-1]))):
        mask, block_mask = part_of(inputs.mask, outer), part_of(inputs.block_mask, outer)
        own = replace(inputs, mask=mask, block_mask=block_mask, first_sequence=number * batch[-1])
        yield DenseBatch(outer, outer, outer, own)


def key_offsets(inputs: Inputs) -> list[int]:
    """Of packed sequences."""
    if inputs.offsets_k is not None:
        return inputs.offsets_k.tolist()
    assert inputs.seqlens_k is not None
    return [0, *itertools.accumulate(inputs.seqlens_k.tolist())]


def _packed_sequences(inputs: Inputs, starts_q: list[int], starts_k: list[int]) -> Iterator[DenseBatch]:
    sequences = len(starts_q) - 1
    if _decreases(starts_q) or (inputs.block_table is None and _decreases(starts_k)):
        yield DenseBatch((...,), (...,), (...,), Options(is_invalid=True))
        return
    # Sequences -1 and `sequences` hold the queries before and after all the others, and have no keys.
    own: Options
    for index, (first, end) in enumerate(itertools.pairwise([0, *starts_q, inputs.q.size(1)]), -1):
        queries = _tokens(first, end)
        if 0 <= index < sequences:
            keys, has_keys = _packed_keys(inputs, index, end - first, starts_k[index], starts_k[index + 1])
            slopes = None if inputs.alibi_slopes is None else inputs.alibi_slopes.expand(sequences, -1)[index]
            is_invalid = not has_keys or first < 0 or end > inputs.q.size(1)
            own = replace(
                inputs,
                seqlens_k=None,
                alibi_slopes=slopes,
                k_descale=descales_at(inputs.k_descale, sequences, index),
                v_descale=descales_at(inputs.v_descale, sequences, index),
                first_sequence=index,
                is_invalid=is_invalid,
            )
        else:
            keys, own = (torch.zeros(1, 0, dtype=torch.long),) * 2, Options(sinks=inputs.sinks)
        yield DenseBatch((slice(None), queries), keys, (..., queries), own)


def _decreases(offsets: list[int]) -> bool:
    return any(end < first for first, end in itertools.pairwise(offsets))


def _tokens(first: int, end: int) -> slice:
    return slice(max(first, 0), max(end, 0))


def _packed_keys(inputs: Inputs, sequence: int, queries: int, first: int, end: int) -> tuple[Index, bool]:
    """A sequence's keys, and whether k has all that it sees."""
    if inputs.block_table is None:
        return (slice(None), _tokens(first, end)), first >= 0 and end <= inputs.k.size(1)
    page_count, page_size = inputs.k.shape[:2]
    capacity = inputs.block_table.size(1) * page_size if page_count else 0
    fits = 0 <= end - first <= capacity
    keys = torch.arange(end - first if fits else 0)[None]
    pages = inputs.block_table[sequence, keys // page_size]
    in_range = pages.clamp(0, page_count - 1)
    seen = seen_keys(queries, keys.size(1), inputs.window_left)
    return (in_range, keys % page_size), fits and torch.equal(
        pages[:, seen.start :], in_range[:, seen.start :]
    )
