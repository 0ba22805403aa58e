"""The fake and CPU implementations of the indexer's private ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hipattn._ops.common.emulation import on_target_of_forward
from hipattn._ops.common.registration import register_op
from hipattn._ops.indexer.derivatives import register_derivatives
from hipattn._ops.indexer.reference import Inputs, scores, top_keys
from hipattn._ops.indexer.training_reference import gradients, listed_scores


def _score_type(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def _allocate(*arguments: Any) -> Tensor:
    inputs = Inputs(*arguments)
    if inputs.topk is None:
        return inputs.q.new_empty((*inputs.q.shape[:2], inputs.keys), dtype=_score_type(inputs.q))
    return inputs.q.new_empty((*inputs.q.shape[:2], inputs.topk), dtype=torch.int32)


def _compute(*arguments: Any) -> Tensor:
    inputs = Inputs(*arguments)
    if abs(inputs.pos0) > 2**62:  # A compiled graph's is known only now.
        raise ValueError(f"pos0 must lie within 2^62 of 0, but is {inputs.pos0}")
    dtype = _score_type(inputs.q)
    with torch.autocast("cpu", enabled=False):
        return scores(inputs, dtype) if inputs.topk is None else top_keys(inputs, dtype, inputs.topk)


def _name(*arguments: Any) -> str:
    return "indexer_scores" if Inputs(*arguments).topk is None else "indexer_topk"


def _allocate_listed(q: Tensor, k: Tensor, weights: Tensor, indices: Tensor, *_: Any) -> Tensor:
    return q.new_empty(indices.shape, dtype=_score_type(q))


def _compute_listed(
    q: Tensor, k: Tensor, weights: Tensor, indices: Tensor, scale: float, k_scale: Tensor | None
) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return listed_scores(Inputs(q, k, weights, scale, k_scale=k_scale), indices, _score_type(q))


def _allocate_gradients(
    grad: Tensor, indices: Tensor | None, wanted: Sequence[bool], *arguments: Any
) -> tuple[Tensor, ...]:
    pairs = zip(arguments[:3], wanted, strict=True)
    return tuple(x.new_empty(x.shape if is_wanted else 0) for x, is_wanted in pairs)


def _compute_gradients(
    grad: Tensor, indices: Tensor | None, wanted: Sequence[bool], *arguments: Any
) -> tuple[Tensor, ...]:
    with torch.autocast("cpu", enabled=False):
        computed = gradients(Inputs(*arguments), indices, grad)
    outs = zip(_allocate_gradients(grad, indices, wanted, *arguments), computed, wanted, strict=True)
    return tuple(out.copy_(value) if is_wanted else out for out, value, is_wanted in outs)


register_op("indexer_scores", fake=_allocate, cpu=_compute, known_as=_name)
register_op(
    "listed_scores", fake=_allocate_listed, cpu=_compute_listed, known_as=lambda *_: "sparse_indexer_scores"
)
register_op(
    "indexer_backward", fake=_allocate_gradients, cpu=_compute_gradients, around_cpu=on_target_of_forward
)
register_derivatives()

dense_indexer: Callable[..., Tensor] = torch.ops.hipattn.indexer_scores.default
paged_indexer: Callable[..., Tensor] = torch.ops.hipattn._paged_indexer.default
sparse_indexer: Callable[..., Tensor] = torch.ops.hipattn._sparse_indexer_scores.default
