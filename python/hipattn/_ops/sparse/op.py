"""`sparse_attention`, and the fake and CPU implementations of its ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hipattn._ops.attention.op import refuse_learned
from hipattn._ops.common.emulation import on_target_of_forward
from hipattn._ops.common.registration import refuse_gradients, register_op
from hipattn._ops.sparse.reference import attend, gradients, sum_type


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    *,
    scale: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | Any:
    """Attention of each token of q `[B, S, H, D]` over the keys that `indices`, int32 `[B, S, topk]`, lists.

    k is `[B, N, Hk, D]` and v `[B, N, Hk, Dv]`. Negative entries are skipped, a repeated key counts each
    time, and an entry of N or more gives its token NaN. `sinks` `[H]` adds one logit to the denominator of
    each row. Returns `out` `[B, S, H, Dv]`, or with `return_lse` also `lse` `[B, H, S]`. It is fastest where
    v is a view of k's first columns.
    """
    refuse_learned("scale", scale)
    out, lse = _sparse_attention(q, k, v, indices, scale=scale, sinks=sinks)
    return (out, lse) if return_lse else out


def _allocate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    sinks: Tensor | None,
    scale: float | None,
    for_backward: bool,
) -> tuple[Tensor, ...]:
    batch, tokens, heads, _ = q.shape
    out = q.new_empty((batch, tokens, heads, v.size(3)))
    lse = q.new_empty((batch, heads, tokens), dtype=sum_type(q))
    residual = q.new_empty(out.shape if for_backward and q.element_size() == 2 else (0,))
    return (
        out,
        lse,
        residual,
        q.new_empty((batch, tokens, heads, 2 if for_backward else 0), dtype=torch.float32),
    )


def _compute(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    sinks: Tensor | None,
    scale: float | None,
    for_backward: bool,
) -> tuple[Tensor, ...]:
    out, lse, residual, state = _allocate(q, k, v, indices, sinks, scale, for_backward)
    with torch.autocast("cpu", enabled=False):
        attend(q, k, v, indices, sinks, scale, out, lse)
    return out, lse, residual.zero_(), state.zero_()  # the reference's backward reads neither


def _allocate_gradients(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    sinks: Tensor | None,
    *others: Any,
) -> tuple[Tensor, ...]:
    joins_keys, (needs_q, needs_keys, needs_sinks) = others[-2:]
    needs_v = needs_keys and not joins_keys
    inputs = (q, needs_q), (k, needs_keys), (v, needs_v), (q if sinks is None else sinks, needs_sinks)
    return tuple(x.new_empty(x.shape if is_needed else (0,)) for x, is_needed in inputs)


def _compute_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    results = _allocate_gradients(*arguments)
    with torch.autocast("cpu", enabled=False):
        sums = gradients(*arguments[:8])
    if arguments[-2]:  # joins_keys
        sums[1][..., : sums[2].size(3)] += sums[2]
    for result, gradient in zip(results, sums, strict=True):
        if result.numel() > 0:
            result.copy_(gradient)
    return results


register_op("sparse_forward", fake=_allocate, cpu=_compute, known_as=lambda *_: "sparse_attention")
register_op(
    "sparse_backward",
    fake=_allocate_gradients,
    cpu=_compute_gradients,
    known_as=lambda *_: "sparse_attention_backward",
    around_cpu=on_target_of_forward,
)
refuse_gradients("sparse_backward", "sparse_attention has no second derivative")

_sparse_attention: Callable[..., tuple[Tensor, Tensor]] = torch.ops.hipattn.sparse_attention.default
