"""Attention where each rank has a shard of the sequence.

diffusers' ring gathers every rank's keys too, but then attends to them a rank at a time. That takes no mask,
and with three ranks gives wrong gradients. So its templates serve only uneven shards, which have no backward.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models._modeling_parallel import gather_size_by_comm
from diffusers.models.attention_dispatch import SeqAllToAllDim, _templated_context_parallel_attention
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hipattn._compat.distributed import all_gather

_Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]
_TOKENS, _HEADS = 1, 2


def attend_across_ranks(
    attend: _Attend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, return_lse: bool, parallel: Any
) -> Any:
    config = parallel.context_parallel_config
    if config.ring_anything or config.ulysses_anything:
        return _attend_to_uneven_shards(attend, q, k, v, mask, return_lse, parallel)
    if mask is not None and mask.shape[-2:] == (1, k.size(_TOKENS)):
        mask = all_gather(mask, mask.dim() - 1, config._flattened_mesh)
    q, k, v = (_exchange(each, _HEADS, _TOKENS, config) for each in (q, k, v))
    if config.ring_degree > 1:
        attend = partial(_attend_to_ring, attend, config._ring_mesh)
        if torch.is_grad_enabled():  # or each layer would keep every rank's keys
            attend = partial(checkpoint, attend, use_reentrant=False)
    out, lse = attend(q, k, v, mask)
    out = _exchange(out, _TOKENS, _HEADS, config)
    return (out, _exchange(lse[..., None], _TOKENS, _HEADS, config)[..., 0]) if return_lse else out


def _exchange(x: Tensor, scattered: int, gathered: int, config: Any) -> Any:
    if config.ulysses_degree == 1:
        return x
    if x.size(scattered) % config.ulysses_degree != 0:
        raise ValueError(
            f"ulysses_degree must divide the {x.size(scattered)} heads, but is {config.ulysses_degree}"
        )
    return SeqAllToAllDim.apply(config._ulysses_mesh.get_group(), x, scattered, gathered)


def _attend_to_ring(
    attend: _Attend, ring: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    return attend(q, all_gather(k, _TOKENS, ring), all_gather(v, _TOKENS, ring), mask)


def _attend_to_uneven_shards(
    attend: _Attend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, return_lse: bool, parallel: Any
) -> Any:
    config = parallel.context_parallel_config
    if mask is not None and config.ring_anything:
        raise ValueError("attn_mask must be None with ring_anything: use ulysses_anything")
    # diffusers pads the heads to a multiple of the ranks, which would part queries from their keys.
    if k.size(_HEADS) != q.size(_HEADS) and k.size(_HEADS) % config.ulysses_degree != 0:
        raise ValueError(
            f"ulysses_degree must divide the {k.size(_HEADS)} key heads, but is {config.ulysses_degree}"
        )
    if mask is not None and mask.size(-1) == k.size(_TOKENS):
        mask = _gather_uneven_mask(mask, config._ulysses_mesh.get_group())

    def forward_op(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *options: Any, **_: Any
    ) -> Any:
        *_others, wants_lse = options
        out, lse = attend(q, k, v, mask)
        return (out, lse) if wants_lse else out

    return _templated_context_parallel_attention(
        q,
        k,
        v,
        mask,
        return_lse=return_lse,
        forward_op=forward_op,
        backward_op=None,
        _parallel_config=parallel,
    )


def _gather_uneven_mask(mask: Tensor, group: Any) -> Tensor:
    """diffusers would leave the padding of each short shard between the keys."""
    sizes = gather_size_by_comm(mask.size(-1), group)
    shards = all_gather(F.pad(mask, (0, max(sizes) - mask.size(-1)))[None], 0, group)
    return torch.cat([shards[rank, ..., :size] for rank, size in enumerate(sizes)], -1)
