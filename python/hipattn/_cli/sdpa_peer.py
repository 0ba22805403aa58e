"""torch's `scaled_dot_product_attention` as a peer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hipattn._cli.scoring import NO_WINDOW, Scoring

_MOST_MASK_ELEMENTS = 1 << 30


def prepare(q: Tensor, k: Tensor, scoring: Scoring) -> Callable[..., Tensor]:
    """Returns a function of q, k and v with heads first, as these two have them."""
    if scoring.softcap:
        raise NotImplementedError("SDPA has no softcap")
    return partial(
        F.scaled_dot_product_attention,
        dropout_p=scoring.dropout,
        enable_gqa=q.size(1) != k.size(1),
        **_masking(q, k, scoring),
    )


def _masking(q: Tensor, k: Tensor, scoring: Scoring) -> dict[str, Any]:
    queries, keys = q.size(2), k.size(2)
    if scoring.window == NO_WINDOW and scoring.slopes is None and scoring.blocks is None:
        if not scoring.causal or queries == 1:
            return {"attn_mask": scoring.mask}
        if scoring.mask is None and queries == keys:
            return {"is_causal": True}
        if scoring.mask is None and queries < keys:
            from torch.nn.attention.bias import causal_lower_right  # It imports all of dynamo.

            return {"attn_mask": causal_lower_right(queries, keys)}

    sequences, heads, rows, columns = (torch.arange(size, device=q.device) for size in (*q.shape[:3], keys))
    mask_of = partial(scoring.as_mask, keys - queries, q.dtype, sequences, heads)
    one_row = mask_of(rows[:1], columns)
    if one_row is not None and (size := one_row.numel() * queries) > _MOST_MASK_ELEMENTS:
        raise NotImplementedError(f"SDPA would need a mask of {size:,} elements")
    mask = mask_of(rows, columns)
    return {"attn_mask": mask.to(q.dtype) if mask is not None and mask.is_floating_point() else mask}
