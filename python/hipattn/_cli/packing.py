"""Masks in the terms of flash-attn and aiter, which take lengths and offsets."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from hipattn._cli.scoring import NO_WINDOW
from hipattn._cli.workloads import Attention

Attend = Callable[..., Tensor]


def with_causal_flag(shape: Attention) -> Attention:
    """The same call, where the flag stands for the triangle of a causal mask."""
    if not shape.mask or not shape.mask.is_causal:
        return shape
    return replace(shape, causal=True, mask=None if shape.mask.kind == "causal" else shape.mask)


def key_lengths(shape: Attention) -> list[int]:
    """Of each sequence, without its padding."""
    if not shape.mask:
        return [shape.keys] * shape.batch
    if shape.mask.kind != "padding":
        raise NotImplementedError(f"it takes no mask such as {shape.mask.kind}")
    if shape.window != NO_WINDOW or shape.alibi or (shape.causal and shape.queries > 1):
        raise NotImplementedError("without the padding, causal, a window or ALiBi would align to another key")
    return shape.mask.bounds(shape.batch, shape.queries, shape.keys)[1].flatten().tolist()


def packed(varlen: Attend, shape: Attention, device: torch.device) -> Attend:
    """`varlen` as a function of a batch's q, k and v. Its offsets are made here, and its copies in it."""
    kept = None
    if shape.mask and shape.mask.kind == "documents":
        key_ends = [*range(int(shape.mask.amount), shape.keys, int(shape.mask.amount)), shape.keys]
        query_ends = [max(end - shape.keys + shape.queries, 0) for end in key_ends]
        queries, keys = (
            [end - start for start, end in pairwise([0, *ends])] * shape.batch
            for ends in (query_ends, key_ends)
        )
    else:
        queries, keys = [shape.queries] * shape.batch, key_lengths(shape)
        if shape.mask:
            is_kept = torch.arange(shape.keys) < torch.tensor(keys)[:, None]
            kept = is_kept.flatten().nonzero()[:, 0].to(device)
    starts = [torch.tensor([0, *accumulate(each)], dtype=torch.int32).to(device) for each in (queries, keys)]
    longest = max(queries), max(keys)

    def attend(*operands: Tensor) -> Tensor:
        q, k, v = (operand.flatten(0, 1) for operand in operands)
        if kept is not None:
            k, v = k.index_select(0, kept), v.index_select(0, kept)
        return torch.unflatten(varlen(q, k, v, *starts, *longest), 0, (shape.batch, shape.queries))

    return attend
