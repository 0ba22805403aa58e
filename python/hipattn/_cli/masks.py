"""The kinds of mask that `bench` times."""

from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 128  # rows and keys in an element of a block mask

# Each kind, and the amount that it takes by default, if it takes one.
KINDS: dict[str, float | None] = {
    "padding": 0.25,
    "causal": None,
    "documents": 700,
    "random": 0.5,
    "blocks": 0.2,
    "bias": None,
    "shared-bias": None,
}


class Mask(NamedTuple):
    kind: str
    amount: float = 0
    """The most padding as a share of the keys, a document's tokens, or the share kept at random."""

    @property
    def is_additive(self) -> bool:
        return self.kind in ("bias", "shared-bias")

    @property
    def is_causal(self) -> bool:
        return self.kind in ("causal", "documents")

    @property
    def is_random(self) -> bool:
        return self.kind in ("random", "blocks")

    def shape(self, batch: int, heads: int, queries: int, keys: int) -> tuple[int, ...]:
        return {
            "padding": (batch, 1, 1, keys),
            "blocks": (batch, heads, -(-queries // BLOCK), -(-keys // BLOCK)),
            "bias": (1, heads, queries, keys),
        }.get(self.kind, (queries, keys))

    def bounds(self, batch: int, queries: int, keys: int) -> tuple[Tensor, Tensor]:
        """A row sees no key before the first or from the second on. Both broadcast to `[B, 1, Sq, 1]`."""
        positions = torch.arange(keys - queries, keys)[:, None]
        first, end = torch.tensor(0), positions + 1 if self.is_causal else torch.tensor(keys)
        if self.kind == "documents":
            first = positions - positions % int(self.amount)
        if self.kind == "padding":
            # The last sequence has the most, as its gradients are the ones judged.
            hidden = torch.linspace(self.amount * keys, 0, batch).flip(0).round().long()
            end = (keys - hidden).clamp(min=1).view(batch, 1, 1, 1)
        return first, end

    def __str__(self) -> str:
        return self.kind if KINDS[self.kind] is None else f"{self.kind}:{self.amount:.10g}"
