"""Calls of sparse attention and FlashMLA's functions that can judge their own results against float64."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import hipattn
from hipattn._cli import calls
from hipattn._cli.calls import Call, Expected, Outputs
from hipattn._cli.gathering import Gathering
from hipattn._testing import accuracy


def in_sequences(q: Tensor, k: Tensor, indices: Tensor, value_size: int) -> Gathering:
    """For `indices` that number the keys within each sequence of k."""
    starts = k.size(1) * torch.arange(k.size(0), device=k.device)[:, None, None]
    return Gathering(q, k, torch.where(indices < 0, -1, indices + starts), value_size)


def attention(inputs: Gathering, indices: Tensor) -> Call:
    """`sparse_attention`, whose `indices` are the slots `in_sequences`."""

    def run() -> Outputs:
        out, lse = hipattn.sparse_attention(
            inputs.q, inputs.cache, inputs.cache[..., : inputs.value_size], indices, return_lse=True
        )
        return out, lse.mT

    return Call(run, partial(_expected, inputs))


def attention_gradients(inputs: Gathering, indices: Tensor, grad: Tensor) -> Call:
    """`sparse_attention`, and the gradients of q and of the keys, whose first columns are the values."""
    return Call(
        lambda: calls.with_gradients(
            lambda q, k: hipattn.sparse_attention(q, k, k[..., : inputs.value_size], indices),
            (inputs.q, inputs.cache),
            grad,
        ),
        partial(expected_gradients, inputs, grad),
        calls.lse_bytes(inputs.q),
    )


def prefill(inputs: Gathering, indices: Tensor) -> Call:
    """`flash_mla_sparse_fwd`, on a batch of one."""
    (q,), (kv,), lists = inputs.q, inputs.cache, indices.transpose(0, 1)

    def run() -> Outputs:
        out, _, lse = hipattn.flash_mla_sparse_fwd(q, kv, lists, q.size(2) ** -0.5, inputs.value_size)
        return out[None], lse[None]

    return Call(run, partial(_expected, inputs), calls.lse_bytes(q))


def decode(
    inputs: Gathering,
    table: Tensor | None = None,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
) -> Call:
    """`flash_mla_with_kvcache`, which finds the slots by `table` and `lengths`, or by `indices`."""
    arguments = inputs.q, inputs.cache, table, lengths, inputs.value_size, hipattn.get_mla_metadata()[0]

    def run() -> Outputs:
        out, lse = hipattn.flash_mla_with_kvcache(
            *arguments, is_fp8_kvcache=inputs.cache.dtype == torch.uint8, indices=indices
        )
        return out, lse.mT

    return Call(run, partial(_expected, inputs))


def expected_gradients(inputs: Gathering, grad: Tensor) -> list[Expected]:
    """out and dq on a sample of tokens. The keys' gradient is whole, since any token may add to it."""
    tokens = _sample_tokens(inputs.q)
    parts: list[Any] = [tokens, tokens, ...]

    def reference(dtype: torch.dtype) -> Outputs:
        results = inputs.with_gradients(_reference, dtype, grad)
        return [result[part] for result, part in zip(results, parts, strict=True)]

    return _with_limits(reference, inputs.q.dtype, [0, *[calls.GRADIENT_SLACK] * 2], parts)


def _expected(inputs: Gathering) -> list[Expected]:
    """out, and lse as `[B, S, H]`, on a sample of tokens."""
    tokens = _sample_tokens(inputs.q)

    def reference(dtype: torch.dtype) -> Outputs:
        return [result[0] for result in inputs.of_tokens(tokens).forward(_reference, dtype)]

    return _with_limits(reference, inputs.q.dtype, [0, calls.LSE_SLACK], [tokens, tokens])


def _with_limits(
    reference: Callable[[torch.dtype], Outputs], dtype: torch.dtype, slacks: list[float], parts: list[Any]
) -> list[Expected]:
    results = zip(reference(torch.float64), reference(dtype), slacks, parts, strict=True)
    return [
        Expected(exact, calls.limit_for(rounded, exact) + slack, part)
        for exact, rounded, slack, part in results
    ]


def _sample_tokens(q: Tensor) -> tuple[Tensor, Tensor]:
    """The sequence of each, and its place there."""
    rows = calls.sample_rows(q.size(0) * q.size(1)).to(q.device)
    return rows // q.size(1), rows % q.size(1)


def _reference(q: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> Outputs:
    """Each token is a sequence, and its heads are the queries of one head."""
    mask = (slots >= 0)[:, None, None]
    out, lse = accuracy.attention(q[:, :, None], k[:, :, None], v[:, :, None], mask, dtype=q.dtype)
    return out[:, :, 0], lse[:, 0]
