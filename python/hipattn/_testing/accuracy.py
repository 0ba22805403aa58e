"""What results are judged against: float64, and the PyTorch reference's error in the input type."""

import math
from typing import Any

import torch
from torch import Tensor

from hipattn._ops.attention.reference import Options, attend


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    *,
    dtype: torch.dtype = torch.float64,
    block_size: tuple[int, int] | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """`torch.ops.hipattn.flash_attn` by the reference in `dtype`, on the tensors' device."""
    batch, length, heads, _ = q.shape
    out = q.new_empty((batch, length, heads, v.size(3)), dtype=dtype)
    lse = q.new_empty((batch, heads, length), dtype=dtype)
    if block_size is not None:
        options["block_rows"], options["block_keys"] = block_size
    attend(q, k, v, Options(mask=mask, scale=scale, causal=causal, **options), dtype, out, lse)
    return out, lse


def largest_error(actual: Tensor, expected: Tensor) -> float:
    """The largest absolute difference. Equal infinities differ by 0, and a NaN differs by infinity."""
    if actual.shape != expected.shape:
        raise ValueError(f"the result has shape {list(actual.shape)}, not {list(expected.shape)}")
    if actual.numel() == 0:
        return 0.0
    actual, expected = actual.detach().double(), expected.detach().double()
    difference = (actual - expected).abs().masked_fill(actual == expected, 0)
    return difference.nan_to_num(math.inf, math.inf).max().item()


def torch_error(low_precision: Tensor, expected: Tensor) -> float:
    """The error of `low_precision`, a result of torch's ops in the input type.

    A few elements can round well by luck, so it counts as at least one rounding of the largest element.
    """
    largest = expected.detach().nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0.0
    return max(largest_error(low_precision, expected), torch.finfo(low_precision.dtype).eps / 2 * largest)
