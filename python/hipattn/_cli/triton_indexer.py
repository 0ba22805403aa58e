"""The indexer's fused peer in `bench`. A program holds one token's heads, and streams a span of keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Of keys in a step, warps and stages.
_CONFIGS = [(64, 4, 3), (128, 4, 2), (128, 4, 3), (256, 4, 2), (256, 8, 3)]
_SPAN_UNIT = max(step for step, _, _ in _CONFIGS)
_PROGRAMS_PER_UNIT = 4


@triton.autotune(
    [triton.Config({"STEP": step}, num_warps=warps, num_stages=stages) for step, warps, stages in _CONFIGS],
    key=["tokens", "keys", "span"],
)
@triton.jit(do_not_specialize=["tokens", "span", "pos0", "ratio"])
def _score(  # type: ignore[no-untyped-def]  # Triton would compile the annotations.
    q,
    k,
    weights,
    out,
    tokens,
    keys,
    span,
    pos0,
    ratio,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    heads = row * HEADS + tl.arange(0, HEADS)
    depth = tl.arange(0, SIZE)
    query = tl.load(q + heads[None, :] * SIZE + depth[:, None])
    weight = tl.load(weights + heads)
    own_keys = k + row // tokens * keys * SIZE
    scores = out + row * keys

    start = tl.multiple_of(tl.program_id(1) * span, STEP)
    end = tl.minimum(start + span, keys)
    visible = tl.minimum((pos0 + tl.program_id(0) % tokens + 1) // ratio, end)
    for first in range(start, visible, STEP):
        key = first + tl.arange(0, STEP)
        tile = tl.load(own_keys + key[:, None] * SIZE + depth[None, :], key[:, None] < keys, 0.0)
        sums = tl.sum(tl.maximum(tl.dot(tile, query), 0.0) * weight[None, :], 1)
        tl.store(scores + key, tl.where(key < visible, sums, -float("inf")), key < keys)
    for first in range(tl.maximum(start, tl.cdiv(visible, STEP) * STEP), end, STEP):
        key = first + tl.arange(0, STEP)
        tl.store(scores + key, -float("inf"), key < keys)


def scores(q: Tensor, k: Tensor, weights: Tensor, causal: bool, pos0: int, ratio: int) -> Tensor:
    """For contiguous tensors whose heads and head size are powers of two. Rounds float32 to float16."""
    if q.dtype == torch.float32:
        q, k = q.half(), k.half()
    batch, tokens, heads, size = q.shape
    keys = k.size(1)
    if not causal:
        pos0, ratio = keys, 1
    programs = _PROGRAMS_PER_UNIT * torch.cuda.get_device_properties(q.device).multi_processor_count
    span = triton.cdiv(keys, triton.cdiv(programs, batch * tokens) * _SPAN_UNIT) * _SPAN_UNIT
    out = weights.new_empty(batch, tokens, keys)
    grid = batch * tokens, triton.cdiv(keys, span)
    _score[grid](q, k, weights, out, tokens, keys, span, pos0, ratio, HEADS=heads, SIZE=size)
    return out
