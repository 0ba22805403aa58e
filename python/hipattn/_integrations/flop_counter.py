"""Formulas for `FlopCounterMode`. Like torch's own, they count matrix products, and masked keys too."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hipattn._compat.flop_counter import register_flop_formula
from hipattn._compat.internals import is_fake
from hipattn._ops.attention.inputs import Inputs, key_offsets, split_arguments
from hipattn._ops.indexer.reference import Inputs as IndexerInputs
from hipattn._ops.kv_cache.reference import CacheCall
from hipattn._ops.sparse.mla_reference import MlaCall


def _lengths(offsets: list[int]) -> list[int]:
    return [max(end - first, 0) for first, end in itertools.pairwise(offsets)]


def _capacity(k: Tensor, block_table: Tensor | None) -> int:
    return k.size(-3) * (1 if block_table is None else block_table.size(1))


def _scores(inputs: Inputs) -> int:
    q, offsets_q = inputs.q, inputs.offsets_q
    if offsets_q is None or offsets_q.is_meta or is_fake(offsets_q):
        return math.prod(q.shape[:-1]) * _capacity(inputs.k, inputs.block_table)
    lengths = zip(_lengths(offsets_q.tolist()), _lengths(key_offsets(inputs)), strict=True)
    return q.size(-2) * sum(queries * keys for queries, keys in lengths)


def _attention(by_head_size: int, by_value_size: int, *arguments: Any, out_val: Any = None) -> int:
    """The two numbers count the products whose third dimension is q's head size, and v's."""
    inputs, _ = split_arguments(arguments)
    return 2 * _scores(inputs) * (by_head_size * inputs.q.size(-1) + by_value_size * inputs.v.size(-1))


def _cached_attention(*arguments: Any, out_val: Any = None) -> int:
    call = CacheCall.of(arguments)
    scores = math.prod(call.q.shape[:-1]) * _capacity(call.k_cache, call.block_table)
    return 2 * scores * (call.q.size(-1) + call.v_cache.size(-1))


def _sparse(by_head_size: int, by_value_size: int, q: Tensor, v: Tensor, indices: Tensor) -> int:
    return 2 * indices.numel() * q.size(2) * (by_head_size * q.size(3) + by_value_size * v.size(3))


def _flash_mla(*arguments: Any, out_val: Any = None) -> int:
    call = MlaCall(*arguments[:-1])
    return 2 * math.prod(call.q.shape[:-1]) * call.most_keys * (call.q.size(3) + call.value_size)


def _conv1x1(x: Tensor, *arguments: Any, out_val: Tensor) -> int:
    return 2 * out_val.numel() * x.size(1)


def _conv1x1_backward(grad_out: Tensor, x: Tensor, *arguments: Any, out_val: Any = None) -> int:
    *_, (needs_x, needs_weight, _), _ = arguments
    return 2 * grad_out.numel() * x.size(1) * int(needs_x + needs_weight)


def _indexer(*arguments: Any, out_val: Any = None) -> int:
    inputs = IndexerInputs(*arguments[:-1])
    return 2 * inputs.q.numel() * inputs.keys


def _listed_scores(
    q: Tensor, k: Tensor, weights: Tensor, indices: Tensor, *_: Any, out_val: Any = None
) -> int:
    return 2 * q.numel() * indices.size(2)


def _indexer_backward(
    grad: Tensor, indices: Any, wanted: list[bool], q: Tensor, *_: Any, out_val: Any = None
) -> int:
    """The dot products again for q or the weights, and again for k, and one product for each of q and k."""
    of_q, of_k, of_weights = wanted
    return 2 * q.numel() * grad.size(2) * ((of_q or of_weights) + of_q + 2 * of_k)


_FORMULAS: dict[str, Callable[..., int]] = {
    "_flash_attn": partial(_attention, 1, 1),
    "_flash_attn_paged": partial(_attention, 1, 1),
    "_flash_attn_out": partial(_attention, 1, 1),
    "_flash_attn_backward": partial(_attention, 3, 2),  # S again, dQ and dK; dP and dV
    "_flash_attn_double_backward": partial(_attention, 7, 5),
    "_cache_attend": _cached_attention,
    "_cache_append_attend": _cached_attention,
    "_cache_attend_out": _cached_attention,
    "_cache_append_attend_out": _cached_attention,
    "_sparse_forward": lambda q, k, v, indices, *_, out_val: _sparse(1, 1, q, v, indices),
    "_sparse_backward": lambda grad_out, grad_lse, q, k, v, indices, *_, out_val: _sparse(
        3, 2, q, v, indices
    ),
    "_mla_forward": _flash_mla,
    "_conv1x1": _conv1x1,
    "_conv1x1_backward": _conv1x1_backward,
    "_indexer_scores": _indexer,
    "_listed_scores": _listed_scores,
    "_indexer_backward": _indexer_backward,
}
for _name, _formula in _FORMULAS.items():
    register_flop_formula(getattr(torch.ops.hipattn, _name), get_raw=True)(_formula)
