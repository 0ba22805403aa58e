"""The derivative of attention's backward pass in torch ops, a chunk at a time, for every device."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hipattn._ops.attention.reference import (
    Gradients,
    Options,
    _by_key_head,
    _grouped_product,
    _heads_first,
    _scale,
    _Step,
    _steps,
)


class Incoming(NamedTuple):
    """What the backward pass was given, or the sums for the gradients of that."""

    grad_out: Tensor
    grad_lse: Tensor


def add_second_derivatives(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    incoming: Incoming,
    direction: Gradients,
    sums: Gradients,
    incoming_sums: Incoming,
) -> None:
    """`direction` has the incoming gradient of each result of `add_gradients`, or None for zeros.

    Their inner product is the change of `out . grad_out + lse . grad_lse` as the inputs move in `direction`.
    This adds the gradients of that change, in the type of the sums. `tangent_x` is the change of x.
    """
    if options.is_invalid:
        for total in (*sums, *incoming_sums):
            if total is not None:
                total.fill_(torch.nan)
        return
    dtype, scale, keys = incoming_sums.grad_lse.dtype, _scale(options, q.size(3)), k.size(1)
    with torch.autocast(q.device.type, enabled=False):
        for step in _steps(q, k, v, options, dtype):
            chunk = step.chunk
            of_queries = (chunk.batches, chunk.rows, chunk.heads)
            of_keys = (chunk.batches, slice(None), chunk.key_heads)
            of_scores = (chunk.batches, chunk.heads, chunk.rows)

            # A weight of 0 would not cancel NaN in padding. A sink is one more column, with no value.
            weights = step.weights.to(dtype)
            hidden = weights == 0
            empty_rows = hidden[..., :keys].all(3, keepdim=True)
            unseen = _by_key_head(hidden[..., :keys], step.keys).all(2)[..., None]
            grad_out = _seen_part(incoming.grad_out, of_queries, empty_rows, step.queries)
            grad_lse = incoming.grad_lse[of_scores][..., None].masked_fill(hidden.all(3, keepdim=True), 0)
            tangent_q = _seen_part(direction.q, of_queries, empty_rows, step.queries)
            tangent_k = _seen_part(direction.k, of_keys, unseen, step.keys)
            tangent_v = _seen_part(direction.v, of_keys, unseen, step.values)

            slope = 1 - (step.scores / options.softcap).square() if options.softcap > 0 else 1
            tangent_scores = scale * (
                _grouped_product(tangent_q, step.keys.mT) + _grouped_product(step.queries, tangent_k.mT)
            )
            tangent_logits = _with_sink_column(tangent_scores * slope, step)
            if direction.mask is not None:
                tangent_logits[..., :keys].add_(step.part_of(direction.mask))
            if direction.sinks is not None:
                tangent_logits[..., keys:].add_(direction.sinks[chunk.heads, None, None])
            tangent_logits = tangent_logits.masked_fill(hidden, 0)
            tangent_lse = _mean(tangent_logits, weights)
            tangent_logits = tangent_logits - tangent_lse

            grad_weights, tangent_grad_weights = (
                _with_sink_column(step.dropped(_grouped_product(grad_out, each.mT)), step)
                for each in (step.values, tangent_v)
            )
            centred = grad_weights - _mean(grad_weights, weights) + grad_lse
            to_weights = tangent_logits * centred + tangent_grad_weights
            to_logits = weights * (to_weights - _mean(to_weights, weights))

            if sums.sinks is not None:
                sums.sinks[chunk.heads].add_(to_logits[..., keys:].sum((0, 2, 3)))
            if sums.mask is not None:
                part = step.part_of(sums.mask)
                part.add_(to_logits[..., :keys].sum_to_size(part.shape))
            grad_scores = (weights * centred)[..., :keys] * (slope * scale)
            to_scores = to_logits[..., :keys] * (slope * scale)
            if options.softcap > 0:
                to_scores = to_scores - grad_scores * tangent_scores * step.scores * (2 / options.softcap**2)
            tangent_weights = step.dropped(weights * tangent_logits)

            incoming_sums.grad_lse[of_scores].add_(tangent_lse[..., 0])
            incoming_sums.grad_out[of_queries].add_(_sum_over_keys(tangent_weights, step.values))
            incoming_sums.grad_out[of_queries].add_(_sum_over_keys(step.dropped(weights), tangent_v))
            if sums.q is not None:
                sums.q[of_queries].add_(_sum_over_keys(to_scores, step.keys))
                sums.q[of_queries].add_(_sum_over_keys(grad_scores, tangent_k))
            if sums.k is not None:
                sums.k[of_keys].add_(step.sum_over_rows(to_scores, step.queries))
                sums.k[of_keys].add_(step.sum_over_rows(grad_scores, tangent_q))
            if sums.v is not None:
                sums.v[of_keys].add_(step.sum_over_rows(tangent_weights, grad_out))


def _seen_part(tensor: Tensor | None, index: tuple[slice, ...], hidden: Tensor, like: Tensor) -> Tensor:
    if tensor is None:
        return torch.zeros_like(like)
    return _heads_first(tensor[index], like.dtype).masked_fill(hidden, 0)


def _with_sink_column(tensor: Tensor, step: _Step) -> Tensor:
    return F.pad(tensor, (0, step.weights.size(3) - tensor.size(3)))


def _mean(tensor: Tensor, weights: Tensor) -> Tensor:
    return (weights * tensor).sum(3, keepdim=True)


def _sum_over_keys(factors: Tensor, by_key: Tensor) -> Tensor:
    return _grouped_product(factors, by_key).transpose(1, 2)
