"""Compiled FlexAttention as a peer."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hipattn._cli.masks import BLOCK
from hipattn._cli.scoring import Rule, Scoring, on_grid

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


def prepare(q: Tensor, k: Tensor, scoring: Scoring) -> Callable[..., Tensor]:
    """Returns a function of q, k and v with heads first, as these two have them. Its first call compiles."""
    if scoring.dropout:
        raise NotImplementedError("FlexAttention has no dropout")
    from torch.nn.attention.flex_attention import flex_attention  # It imports all of dynamo.

    offset = k.size(2) - q.size(2)
    visible = scoring.visibility(offset)
    return partial(
        _compiled(flex_attention),
        score_mod=_score_mod(scoring.softcap, scoring.biasing(offset)),
        block_mask=None if visible is None else block_mask(visible, q, k.size(2)),
        enable_gqa=q.size(1) != k.size(1),
    )


def block_mask(visible: Rule, q: Tensor, keys: int) -> "BlockMask":
    """What `create_block_mask` gives, but made a row of blocks at a time, as a dense mask may not fit."""
    from torch.nn.attention.flex_attention import BlockMask

    sequences, heads, rows, columns = (torch.arange(size, device=q.device) for size in (*q.shape[:3], keys))
    any_seen, all_seen = [], []
    for strip in torch.split(rows, BLOCK):
        seen = on_grid(visible, sequences, heads, strip, columns).expand(-1, -1, len(strip), -1)
        tiles = torch.unflatten(F.pad(seen, (0, -keys % BLOCK, 0, BLOCK - len(strip))), 3, (-1, BLOCK))
        any_seen.append(tiles.any(4).any(2))
        all_seen.append(tiles.all(4).all(2))
    full = torch.stack(all_seen, 2)
    mixed = torch.stack(any_seen, 2) & ~full
    return BlockMask.from_kv_blocks(
        *_listed(mixed), *_listed(full), BLOCK_SIZE=BLOCK, mask_mod=visible, seq_lengths=(len(rows), keys)
    )


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """How many blocks each row has, and their columns."""
    return blocks.sum(3).int(), blocks.int().argsort(dim=3, descending=True, stable=True).int()


def _score_mod(softcap: float, biased: Rule | None) -> Rule | None:
    def capped(score: Tensor, b: Tensor, h: Tensor, row: Tensor, key: Tensor) -> Tensor:
        score = softcap * torch.tanh(score / softcap)
        return score if biased is None else biased(score, b, h, row, key)

    return capped if softcap else biased


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Earlier rows would use up dynamo's limit on compiling one function again.
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)
