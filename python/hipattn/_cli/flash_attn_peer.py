"""flash-attn 2.8 as a peer. Each function sets a call up, and returns what is timed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hipattn._cli import packages, packing
from hipattn._cli.paged_step import PagedStep
from hipattn._cli.scoring import Scoring
from hipattn._cli.workloads import Attention


def dense(shape: Attention, scoring: Scoring, device: torch.device) -> packing.Attend:
    package = packages.flash_attn()
    shape = packing.with_causal_flag(shape)
    options: dict[str, Any] = {
        "causal": shape.causal,
        "window_size": shape.window,
        "softcap": shape.softcap,
        "alibi_slopes": scoring.slopes,
    }
    has_documents = shape.mask and shape.mask.kind == "documents"
    if shape.queries == 1 and not (shape.backward or shape.dropout or has_documents):
        # On ROCm, only this function splits the keys.
        lengths = torch.tensor(packing.key_lengths(shape), dtype=torch.int32, device=device)
        return partial(package.flash_attn_with_kvcache, cache_seqlens=lengths, **options)
    options["dropout_p"] = shape.dropout
    if shape.mask:
        return packing.packed(partial(package.flash_attn_varlen_func, **options), shape, device)
    return partial(package.flash_attn_func, **options)


def paged(step: PagedStep) -> Callable[[], Tensor]:
    package = packages.flash_attn()
    if step.descales:
        raise NotImplementedError("it takes no fp8 cache")
    options: dict[str, Any] = {"causal": True, "block_table": step.table}
    queries, keys = step.shape.queries, step.shape.keys
    if len(set(queries)) > 1:
        offsets = step.query_starts, step.key_starts, max(queries), max(keys)
        return partial(package.flash_attn_varlen_func, step.q, *step.caches, *offsets, **options)
    q = torch.unflatten(step.q, 0, (len(queries), -1))
    options["cache_seqlens"] = step.lengths
    return lambda: package.flash_attn_with_kvcache(q, *step.caches, **options).flatten(0, 1)
