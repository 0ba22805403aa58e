"""Inputs and assertions for the attention tests.

Each (kernel, emulated target) costs a compilation, so tests keep to float16 and a head size of at most 64
unless they are about types or head sizes.
"""

import math

import torch

from hipattn._testing import accuracy
from tests import accuracy_record

flash_attn = torch.ops.hipattn.flash_attn


def make_qkv(
    backend,
    queries=37,
    keys=83,
    *,
    batch=2,
    heads=2,
    key_heads=None,
    size=64,
    value_size=None,
    dtype=torch.float16,
):
    key_heads = heads if key_heads is None else key_heads
    return (
        backend.randn(batch, queries, heads, size, dtype=dtype),
        backend.randn(batch, keys, key_heads, size, dtype=dtype),
        backend.randn(batch, keys, key_heads, size if value_size is None else value_size, dtype=dtype),
    )


def attention_errors(out, q, k, v, *args, **kwargs):
    """The error of `out`, and PyTorch's own, for a call of the op.

    Where torch ops overflow the input type, PyTorch's error is taken from float32, rounded to that type.
    """
    expected, _ = accuracy.attention(q, k, v, *args, **kwargs)
    baseline, _ = accuracy.attention(q, k, v, *args, dtype=q.dtype, **kwargs)
    if not baseline.isfinite().all():
        baseline = accuracy.attention(q, k, v, *args, dtype=torch.float32, **kwargs)[0].to(q.dtype)
    allowed = accuracy.torch_error(baseline, expected)
    assert math.isfinite(allowed), "torch ops give no finite result here, so they bound nothing"
    return accuracy.largest_error(out, expected), allowed


def assert_accurate(out, q, k, v, *args, **kwargs):
    error, torch_error = attention_errors(out, q, k, v, *args, **kwargs)
    accuracy_record.judge("output", out.dtype, error, torch_error)


def run_and_check(q, k, v, *args, **kwargs):
    """Calls the op, and judges both of its outputs against float64."""
    out, lse = flash_attn(q, k, v, *args, **kwargs)
    assert out.dtype == q.dtype
    assert out.is_contiguous()
    assert_accurate(out, q, k, v, *args, **kwargs)
    _, expected_lse = accuracy.attention(q, k, v, *args, **kwargs)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-5, atol=1e-5)
    return out, lse


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def int32(values, backend):
    return torch.tensor(values, dtype=torch.int32, device=backend.device)
