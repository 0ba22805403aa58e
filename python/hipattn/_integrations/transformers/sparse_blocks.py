"""What MiniMax M3's layers hide beside the blocks that they leave out.

From transformers 5.26 they give attention no mask, so its padding is read where it enters the model.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from hipattn._integrations.transformers.pattern import Pattern


def read_real_keys(mask: Any) -> Tensor | None:
    """Bool `[B, keys]` from a model's `attention_mask`, or None if it has no padding to read."""
    counts = mask.get("indexed_attention") if isinstance(mask, Mapping) else None
    if isinstance(counts, Tensor) and counts.dim() == 2:
        # `generate` counts the real tokens. A static cache's spare places come first, and are negative.
        is_real = counts.diff() > 0
        places = torch.arange(is_real.size(1), device=counts.device) - counts[:, :1]
        is_real = is_real.gather(1, places % is_real.size(1))
    elif isinstance(mask, Tensor) and mask.dim() == 2:
        is_real = mask != 0
    else:
        return None
    return is_real if is_tracing(is_real) or not is_real.all() else None


def pattern_of_blocks(k: Tensor, query_places: Tensor, is_real: Tensor | None) -> Pattern:
    """`query_places` says where the queries lie among the keys `[B, Sk, Hk, D]`."""
    pattern = Pattern(causal=True, seqlens_k=(query_places[-1] + 1).int().repeat(k.size(0)))
    if is_real is not None:
        is_real = torch.nn.functional.pad(is_real.to(k.device), (0, k.size(1) - is_real.size(1)))
        pattern.visible = is_real[:, None, None]
    return pattern
