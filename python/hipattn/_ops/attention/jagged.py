"""Jagged nested tensors as packed sequences, with no copy of their values and no wait for the device."""

from typing import Any

import torch
from torch import Tensor

from hipattn._compat.internals import cached_length_range, ragged_dim
from hipattn._ops.attention.op import flash_attn_varlen


def packed_values(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each as `[heads, tokens, head size]`, or with no heads."""
    given: dict[str, Any] = {"query": query, "key": key, "value": value}
    for name, tensor in given.items():
        if tensor.layout != torch.jagged:
            raise ValueError(
                f"with a nested query, {name} must have the layout torch.jagged, but has {tensor.layout}"
            )
        if tensor.dim() not in (3, 4) or ragged_dim(tensor) != tensor.dim() - 2:
            raise ValueError(
                f"{name} must be [batch, heads, ragged length, head size], but has shape {list(tensor.shape)}"
            )
        if tensor.size(0) != query.size(0):
            raise ValueError(
                f"{name} must have the query's {query.size(0)} sequences, but has {tensor.size(0)}"
            )
        if tensor.lengths() is not None:
            raise ValueError(
                f"{name} has lengths beside its offsets, and so may have holes: call .contiguous() on it "
                "before its heads are transposed"
            )
    return query.values(), key.values(), value.values()


def attend_packed(
    nested: tuple[Any, Any, Any], packed: list[Tensor], dropout_p: float, causal: bool, scale: float | None
) -> Tensor:
    """`packed` has the values of the `nested` query, key and value, as `[heads, tokens, head size]`."""
    query, key, value = nested
    offsets_k = key.offsets().int()
    if value.offsets() is not key.offsets():
        # Comparing them on the host would wait for the device. An offset out of range gives NaN.
        offsets_k = offsets_k.masked_fill(key.offsets() != value.offsets(), -1)
    offsets_q = offsets_k if query.offsets() is key.offsets() else query.offsets().int()
    q, k, v = (tensor.transpose(0, 1) for tensor in packed)
    out, _ = flash_attn_varlen(
        q, k, v, offsets_q, offsets_k, scale=scale, causal=causal, causal_top_left=True, dropout_p=dropout_p
    )
    has_heads = max(tensor.dim() for tensor in nested) == 4
    shortest, longest = cached_length_range(query)
    result = torch.nested.nested_tensor_from_jagged(
        out if has_heads else out.squeeze(1), query.offsets(), min_seqlen=shortest, max_seqlen=longest
    )
    return result.transpose(1, 2) if has_heads else result
