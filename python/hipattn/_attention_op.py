"""The fake and CPU implementations of `torch.ops.hipattn._flash_attn`."""

import itertools
from typing import Any

import torch
from torch import Tensor

from hipattn._plain_attention import Options, attend
from hipattn._registration import refuse_gradients, register_op


def _allocate(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    *batch, length, heads, _ = q.shape
    out_order = arguments[-1]
    size = (*batch, length, heads, v.size(-1))
    out = torch.empty_permuted(size, (*out_order, q.dim() - 1), dtype=q.dtype, device=q.device)
    return out, q.new_empty((*batch, heads, length), dtype=torch.promote_types(q.dtype, torch.float32))


def _compute(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *arguments: Any) -> tuple[Tensor, Tensor]:
    out, lse = _allocate(q, k, v, mask, *arguments)
    if mask is not None:
        mask = mask.expand(*lse.shape, k.size(-3))
    for outer in itertools.product(*map(range, q.shape[:-4])):
        options = Options(None if mask is None else mask[outer], *arguments[:-1])
        attend(q[outer], k[outer], v[outer], options, lse.dtype, out[outer], lse[outer])
    return out, lse


register_op("flash_attn", fake=_allocate, cpu=_compute)
refuse_gradients("flash_attn", "hipattn's attention has no backward pass yet")

flash_attn = torch.ops.hipattn.flash_attn.default
