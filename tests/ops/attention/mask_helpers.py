"""Masks with the structure that models give them, which lets the kernels skip whole blocks of scores."""

import math
import random
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Each takes a column of queries, a row of keys, and a function that picks a place along a length.
_Rule = Callable[[Tensor, Tensor, Callable[[int], int]], Tensor]


def _position(query: Tensor, key: Tensor) -> Tensor:
    return query + len(key) - len(query)


def _holes(query: Tensor, key: Tensor, cut: Callable[[int], int]) -> Tensor:
    start = cut(len(key))
    return ((key < start) | (key >= start + 130)) & (key != cut(len(key)))


def _documents(query: Tensor, key: Tensor, cut: Callable[[int], int]) -> Tensor:
    starts = key.new_tensor([cut(len(key)), cut(len(key))])
    return (_position(query, key)[..., None] >= starts).sum(-1) == (key[:, None] >= starts).sum(-1)


def _one_pair(query: Tensor, key: Tensor, cut: Callable[[int], int]) -> Tensor:
    return (query == cut(len(query))) & (key == cut(len(key)))


STRUCTURES: dict[str, _Rule] = {
    "right-padding": lambda query, key, cut: key < cut(len(key)),
    "left-padding": lambda query, key, cut: key >= cut(len(key)),
    "holes": _holes,
    "triangle": lambda query, key, cut: key <= _position(query, key),
    "padded-triangle": lambda query, key, cut: (key <= _position(query, key)) & (key >= cut(len(key))),
    "padded-rows": lambda query, key, cut: (query < cut(len(query))) & (key < cut(len(key))),
    "documents": _documents,
    "band": lambda query, key, cut: (key - _position(query, key)).abs() <= cut(len(key)) // 2,
    "all-true": lambda query, key, cut: key >= 0,
    "all-false": lambda query, key, cut: key < 0,
    # One element decides what kind of block it lies in.
    "one-true": _one_pair,
    "one-false": lambda query, key, cut: ~_one_pair(query, key, cut),
}


def structured(structure: str, size: Sequence[int], integers: random.Random) -> Tensor:
    """A bool mask on the CPU. Each of its matrices has edges of its own, often at or beside a block's."""

    def cut(length: int) -> int:
        place = integers.randint(length // 5, length - length // 5)
        edge = round(place / 64) * 64 + integers.choice((0, 0, -1, 1))
        return edge if 0 < edge < length and integers.random() < 0.5 else min(place, length - 1)

    *outer, queries, keys = (1, *size)
    query, key = torch.arange(queries)[:, None], torch.arange(keys)
    visible = torch.empty(math.prod(outer), queries, keys, dtype=torch.bool)
    for matrix in visible:
        matrix.copy_(STRUCTURES[structure](query, key, cut))
    return visible.view(*size)


def in_type(visible: Tensor, dtype: torch.dtype, hiding: float = -math.inf) -> Tensor:
    """As a bool mask, or as an additive one that is 0 where a key is visible."""
    if dtype == torch.bool:
        return visible
    return torch.zeros_like(visible, dtype=torch.float32).masked_fill(~visible, hiding).to(dtype)


def blocks_over(queries: int, keys: int, block_size: Sequence[int]) -> tuple[int, int]:
    return -(-queries // block_size[0]), -(-keys // block_size[1])


def as_dense(block_mask: Tensor, block_size: Sequence[int], queries: int, keys: int) -> Tensor:
    """The bool mask with the same meaning. It shares no code with the reference."""
    mask = block_mask.expand(*block_mask.shape[:-2], *blocks_over(queries, keys, block_size))
    for dim, length in ((-2, queries), (-1, keys)):
        mask = mask.repeat_interleave(min(block_size[dim], length), dim).narrow(dim, 0, length)
    return mask
