"""The options of an attention call: hipattn's call with them, and what they do to each score."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hipattn._cli.masks import BLOCK
from hipattn._ops.attention.flash_api import keyword_options

NO_WINDOW = (-1, -1)

Rule = Callable[..., Tensor]
"""Its last arguments are tensors that number the sequence, head, query and key, as in FlexAttention."""


@dataclass(frozen=True)
class Scoring:
    mask: Tensor | None = None
    causal: bool = False
    window: tuple[int, int] = NO_WINDOW
    softcap: float = 0.0
    slopes: Tensor | None = None
    dropout: float = 0.0
    blocks: Tensor | None = None
    """A block mask, in place of `mask`."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        """hipattn's `out` and `lse`."""
        options = keyword_options(self.window, self.softcap, self.slopes, None, self.dropout)
        if self.blocks is not None:
            options.update(block_mask=self.blocks, block_size=(BLOCK, BLOCK))
        return tuple(torch.ops.hipattn.flash_attn(q, k, v, self.mask, None, self.causal, **options))

    def visibility(self, offset: int) -> Rule | None:
        """Whether a query sees a key, or None if all do. `offset` is the first query's position."""
        left, right = self.window[0], 0 if self.causal else self.window[1]
        rules: list[Rule] = []
        if left >= 0:
            rules.append(lambda b, h, row, key: key >= row + (offset - left))
        if right >= 0:
            rules.append(lambda b, h, row, key: key <= row + (offset + right))
        if self.mask is not None and self.mask.dtype == torch.bool:
            rules.append(_lookup(self.mask))
        if self.blocks is not None:
            kept = _lookup(self.blocks)
            rules.append(lambda b, h, row, key: kept(b, h, row // BLOCK, key // BLOCK))

        def visible(b: Tensor, h: Tensor, row: Tensor, key: Tensor) -> Tensor:
            seen = rules[0](b, h, row, key)
            for rule in rules[1:]:
                seen = seen & rule(b, h, row, key)
            return seen

        return visible if rules else None

    def biasing(self, offset: int) -> Rule | None:
        """Adds the biases to its first argument, a score. None if there are none."""
        slopes = self.slopes
        bias = None if self.mask is None or self.mask.dtype == torch.bool else _lookup(self.mask)

        def biased(score: Tensor, b: Tensor, h: Tensor, row: Tensor, key: Tensor) -> Tensor:
            if slopes is not None:
                slope = slopes[h].double() if score.dtype == torch.float64 else slopes[h]
                score = score - slope * (row + offset - key).abs()
            return score if bias is None else score + bias(b, h, row, key)

        return None if slopes is None and bias is None else biased

    def as_mask(self, offset: int, dtype: torch.dtype, *indices: Tensor) -> Tensor | None:
        """All but softcap and dropout as one mask, for the scores at `indices` alone: see `on_grid`."""
        visible, biased = self.visibility(offset), self.biasing(offset)
        seen = None if visible is None else on_grid(visible, *indices)
        if biased is None:
            return seen
        zero = indices[0].new_zeros((1, 1, 1, 1), dtype=dtype)
        bias = on_grid(lambda *index: biased(zero, *index), *indices)
        return bias if seen is None else torch.where(seen, bias, -torch.inf)


def on_grid(rule: Rule, sequences: Tensor, heads: Tensor, rows: Tensor, keys: Tensor) -> Tensor:
    """The rule for each combination, in 4 dimensions. Any but the keys' has size 1 if the rule ignores it."""
    result = rule(*(x.view(-1, *[1] * (3 - dim)) for dim, x in enumerate((sequences, heads, rows, keys))))
    return result[(None,) * (4 - result.dim())]


def _lookup(mask: Tensor) -> Rule:
    """It leaves out the dimensions that broadcast, as FlexAttention's indices must all be tensors."""
    sizes = (1,) * (4 - mask.dim()) + tuple(mask.shape)
    dims = [dim for dim in range(4) if sizes[dim] > 1 or dim == 3]
    values = mask.view([sizes[dim] for dim in dims])
    return lambda *index: values[tuple([index[dim] for dim in dims])]
