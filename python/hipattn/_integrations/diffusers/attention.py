"""The backend that diffusers calls, with q, k and v as `[B, S, H, D]` and `lse` as `[B, S, H]`."""

from typing import Any

import torch
from diffusers.models.attention_dispatch import _templated_context_parallel_attention
from torch import Tensor

from hipattn._ops.attention.op import flash_attn


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Any:
    # As in diffusers' own backend, a mask of this shape is one of keys.
    if attn_mask is not None and attn_mask.shape == (query.size(0), key.size(1)):
        attn_mask = attn_mask[:, None, None]
    if _parallel_config is None:
        out, lse = flash_attn(
            query, key, value, attn_mask, scale, is_causal, causal_top_left=is_causal, dropout_p=dropout_p
        )
        return (out, lse.mT) if return_lse else out
    _check_parallel_call(attn_mask, dropout_p, _parallel_config.context_parallel_config.ring_degree)
    return _templated_context_parallel_attention(
        *(query, key, value, attn_mask, dropout_p, is_causal, scale, False, return_lse),
        forward_op=_forward_of_rank,
        backward_op=_backward_of_rank,
        _parallel_config=_parallel_config,
    )


def _check_parallel_call(mask: Tensor | None, dropout_p: float, ring_degree: int) -> None:
    if dropout_p != 0:
        raise ValueError(f"dropout_p must be 0 with context parallelism, but is {dropout_p}")
    if mask is not None and ring_degree > 1:
        raise ValueError(
            "attn_mask must be None with ring attention, where diffusers passes keys round the ring "
            "without their mask. Use ulysses_degree in place of ring_degree."
        )
    if mask is not None and mask.requires_grad and torch.is_grad_enabled():
        raise ValueError("attn_mask requires grad, but diffusers' context parallelism gives it no gradient")


def _forward_of_rank(
    ctx: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    _save_ctx: bool = True,
    _parallel_config: Any = None,
) -> Any:
    out, lse = flash_attn(query, key, value, mask, scale)
    if _save_ctx:
        # Backward runs outside autocast, so it must know the type that autocast chose.
        ctx.save_for_backward(query, key, value, mask)
        ctx.scale, ctx.dtype = scale, out.dtype
    return (out, lse.mT) if return_lse else out


def _backward_of_rank(ctx: Any, grad_out: Tensor, **ring: Tensor) -> tuple[Tensor, ...]:
    """A ring passes one rank's `key` and `value`, with the `out` and `lse` over every rank's."""
    query, key, value, mask = ctx.saved_tensors
    inputs = [x.detach().requires_grad_() for x in (query, ring.get("key", key), ring.get("value", value))]
    with torch.enable_grad():
        out, lse = flash_attn(*(x.to(ctx.dtype) for x in inputs), mask, ctx.scale)
    if not ring:
        return torch.autograd.grad(out, inputs, grad_out)
    # The whole output is the ranks' outputs, weighted by a softmax of their `lse`.
    grad_part = grad_out * (lse.mT - ring["lse"]).exp()[..., None]
    grad_lse = (grad_part * (out.to(lse.dtype) - ring["out"])).sum(-1).mT
    return torch.autograd.grad((out, lse), inputs, (grad_part, grad_lse))
