"""The fake and CPU implementations of `torch.ops.hipattn._indexer_scores`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hipattn._ops.common.registration import refuse_gradients, register_op
from hipattn._ops.indexer.reference import Inputs, scores, top_keys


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


register_op("indexer_scores", fake=_allocate, cpu=_compute, known_as=_name)
refuse_gradients(
    "indexer_scores",
    "hipattn's indexer has no gradient: detach q, k and weights, or call it under torch.no_grad()",
)

dense_indexer: Callable[..., Tensor] = torch.ops.hipattn.indexer_scores.default
paged_indexer: Callable[..., Tensor] = torch.ops.hipattn._paged_indexer.default
