"""Attention over listed keys in torch's ops, which gather the keys of a few tokens at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hipattn._cli import calls, fp8_records

_MOST_GATHERED_BYTES = 1 << 29

Attend = Callable[[Tensor, Tensor, Tensor, Tensor], calls.Outputs]
"""Takes q `[tokens, H, D]`, each token's k and v `[tokens, listed, size]`, and their slots."""


@dataclass(frozen=True)
class Gathering:
    q: Tensor
    """`[B, S, H, D]`."""
    cache: Tensor
    """`[sequences or pages, rows, 1, size]`, of keys or fp8 records. The values are a key's first columns."""
    slots: Tensor
    """`[B, S, listed]`. They number the rows through the whole cache, and a negative one is no key."""
    value_size: int

    def of_tokens(self, tokens: tuple[Tensor, Tensor]) -> "Gathering":
        """They become one sequence."""
        return replace(self, q=self.q[tokens][None], slots=self.slots[tokens][None])

    def forward(self, attend: Attend, dtype: torch.dtype) -> calls.Outputs:
        parts = [attend(q, k, v, slots) for _, (q, k, v), slots in self._chunks(dtype)]
        return [torch.unflatten(torch.cat(each), 0, self.q.shape[:2]) for each in zip(*parts, strict=True)]

    def with_gradients(self, attend: Attend, dtype: torch.dtype, grad: Tensor) -> calls.Outputs:
        """out, and the gradients of q and of the cache."""
        of_tokens = [x.new_empty(x.shape, dtype=dtype) for x in (grad, self.q)]
        total = self.q.new_zeros(self.cache.shape, dtype=torch.promote_types(dtype, torch.float32))
        for chunk, operands, slots in self._chunks(dtype):
            out, dq, terms = calls.with_gradients(
                lambda q, k, slots=slots: attend(q, k, k[..., : self.value_size], slots)[0],
                operands[:2],
                grad.flatten(0, 1)[chunk].to(dtype),
            )
            for whole, part in zip(of_tokens, (out, dq), strict=True):
                whole.flatten(0, 1)[chunk] = part
            total.flatten(0, 2).index_add_(0, _rows(slots), terms.flatten(0, 1).to(total.dtype))
        return [*of_tokens, total.to(dtype)]

    def _chunks(self, dtype: torch.dtype) -> Iterator[tuple[slice, list[Tensor], Tensor]]:
        q, slots = self.q.flatten(0, 1), self.slots.flatten(0, 1)
        step = max(_MOST_GATHERED_BYTES // (slots.size(1) * q.size(2) * dtype.itemsize), 1)
        for first in range(0, len(q), step):
            chunk = slice(first, first + step)
            k = self._keys(_rows(slots[chunk])).to(dtype).view(*slots[chunk].shape, -1)
            yield chunk, [q[chunk].to(dtype), k, k[..., : self.value_size]], slots[chunk]

    def _keys(self, rows: Tensor) -> Tensor:
        # torch copies 8-byte elements fastest.
        stored = self.cache.flatten(0, 2).view(torch.int64).index_select(0, rows).view(self.cache.dtype)
        return fp8_records.keys_of(stored) if stored.dtype == torch.uint8 else stored


def _rows(slots: Tensor) -> Tensor:
    return slots.clamp(min=0).flatten()
