"""The merge and its gradients in PyTorch, on any device. merge.h has the formula."""

import math

import torch
from torch import Tensor

_CHUNK_ELEMENTS = 1 << 22


def merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor) -> Tensor:
    """Fills `out`, which may be `out_a` or `out_b`, a chunk of rows at a time. Returns lse."""
    # Dense, because torch's sigmoid and logaddexp round otherwise for other strides.
    lse_a, lse_b = lse_a.contiguous(), lse_b.contiguous()
    if out.numel() > 0:
        columns = (_by_row(x) for x in (lse_a, lse_b, *_weights(lse_a, lse_b)))
        dim = max(range(out.dim() - 1), key=out.size)
        step = max(1, out.size(dim) * _CHUNK_ELEMENTS // out.numel())
        chunks = (torch.split(x, step, dim) for x in (out, out_a, out_b, *columns))
        for merged, a, b, row_lse_a, row_lse_b, weight_a, weight_b in zip(*chunks, strict=True):
            merged.copy_(weight_a * _counted(a, row_lse_a) + weight_b * _counted(b, row_lse_b))
    return torch.logaddexp(_log_mass(lse_a), _log_mass(lse_b))


def gradients(
    parts: tuple[Tensor, ...], grad_out: Tensor, grad_lse: Tensor, needed: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    """Of `parts`, which are out_a, lse_a, out_b and lse_b. They are differentiable in turn."""
    out_a, lse_a, out_b, lse_b = parts
    weight_a, weight_b = _weights(lse_a, lse_b)
    grads: list[Tensor | None] = [None] * 4
    if needed[0]:
        grads[0] = (_by_row(weight_a) * grad_out).to(out_a.dtype)
    if needed[2]:
        grads[2] = (_by_row(weight_b) * grad_out).to(out_b.dtype)
    if needed[1] or needed[3]:
        # From the parts and not from the result, whose rounding would swamp a small weight's share.
        difference = _counted(out_a, _by_row(lse_a)).to(weight_a.dtype) - _counted(out_b, _by_row(lse_b))
        through_out = weight_a * weight_b * (difference * grad_out).sum(-1).mT
        grads[1] = (weight_a * grad_lse + through_out).to(lse_a.dtype)
        grads[3] = (weight_b * grad_lse - through_out).to(lse_b.dtype)
    return tuple(grads)


def _weights(lse_a: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """From the difference of the parts' lse, and not from the merged one, which a huge lse rounds."""
    is_empty_a, is_empty_b = lse_a.isinf(), lse_b.isinf()
    lead = (_log_mass(lse_a) - _log_mass(lse_b)).masked_fill(is_empty_a & is_empty_b, 0)
    return lead.sigmoid().masked_fill(is_empty_a, 0), (-lead).sigmoid().masked_fill(is_empty_b, 0)


def _log_mass(lse: Tensor) -> Tensor:
    return lse.masked_fill(lse.isinf(), -math.inf)


def _counted(out: Tensor, row_lse: Tensor) -> Tensor:
    return out.masked_fill(row_lse.isinf(), 0)


def _by_row(lse: Tensor) -> Tensor:
    """A view that broadcasts over out."""
    return lse.mT.unsqueeze(-1)
