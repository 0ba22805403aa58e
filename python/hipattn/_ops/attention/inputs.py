"""The arguments of attention's private ops, and how plain torch ops take them a dense batch at a time."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hipattn._ops.attention.reference import Options, seen_keys

Index = tuple[Any, ...]


class Inputs(NamedTuple):
    """The arguments with which `_flash_attn` and `_flash_attn_backward` begin."""

    q: Tensor
    k: Tensor
    v: Tensor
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
    dropout_p: float = 0.0
    dropout_seed: Tensor | None = None
    offsets_q: Tensor | None = None
    offsets_k: Tensor | None = None
    block_table: Tensor | None = None


def split_arguments(arguments: tuple[Any, ...]) -> tuple[Inputs, tuple[Any, ...]]:
    count = len(Inputs._fields)
    return Inputs(*arguments[:count]), arguments[count:]


class Part(NamedTuple):
    """Where a dense batch with one dimension lies in a call."""

    queries: Index
    """In q and out."""
    keys: Index
    """In k and v."""
    rows: Index
    """In lse."""
    options: Options

    def operands(self, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor, Options]:
        return inputs.q[self.queries], inputs.k[self.keys], inputs.v[self.keys], self.options


def parts_of(inputs: Inputs) -> Iterator[Part]:
    """Together they cover every query."""
    options = Options(**{name: value for name, value in inputs._asdict().items() if hasattr(Options, name)})
    if inputs.offsets_q is not None and inputs.offsets_k is not None:
        yield from _packed_parts(inputs, inputs.offsets_q.tolist(), inputs.offsets_k.tolist(), options)
        return
    *batch, queries, heads, _ = inputs.q.shape
    mask = None if inputs.mask is None else inputs.mask.expand(*batch, heads, queries, inputs.k.size(-3))
    for number, outer in enumerate(itertools.product(*map(range, batch[:-1]))):
        own = replace(options, mask=None if mask is None else mask[outer], first_sequence=number * batch[-1])
        yield Part(outer, outer, outer, own)


def _packed_parts(
    inputs: Inputs, starts_q: list[int], starts_k: list[int], options: Options
) -> Iterator[Part]:
    sequences = len(starts_q) - 1
    if _falls(starts_q) or (inputs.block_table is None and _falls(starts_k)):
        yield Part((...,), (...,), (...,), Options(is_invalid=True))
        return
    # Sequences -1 and `sequences` hold the queries before and after all the others, and have no keys.
    for index, (first, end) in enumerate(itertools.pairwise([0, *starts_q, inputs.q.size(1)]), -1):
        queries = _tokens(first, end)
        if 0 <= index < sequences:
            keys, has_keys = _packed_keys(inputs, index, end - first, starts_k[index], starts_k[index + 1])
            slopes = None if inputs.alibi_slopes is None else inputs.alibi_slopes.expand(sequences, -1)[index]
            is_invalid = not has_keys or first < 0 or end > inputs.q.size(1)
            own = replace(options, alibi_slopes=slopes, first_sequence=index, is_invalid=is_invalid)
        else:
            keys, own = (torch.zeros(1, 0, dtype=torch.long),) * 2, Options(sinks=inputs.sinks)
        yield Part((slice(None), queries), keys, (..., queries), own)


def _falls(offsets: list[int]) -> bool:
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
