"""Copies of a 4-dimensional tensor with other strides."""

import math

import torch


def placed(tensor, stride, offset=0):
    """A copy with these strides, in a buffer that is NaN everywhere else."""
    span = offset + 8 + sum((size - 1) * step for size, step in zip(tensor.shape, stride, strict=True))
    return tensor.new_full((span,), math.nan).as_strided(tensor.shape, stride, offset).copy_(tensor)


def permuted(tensor, *order):
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def with_padded_rows(tensor, padding):
    return placed(tensor, torch.empty(*tensor.shape[:-1], tensor.size(-1) + padding).stride())


LAYOUTS = {
    "heads first": lambda x, _: permuted(x, 0, 2, 1, 3),
    "length first": lambda x, _: permuted(x, 1, 0, 2, 3),
    "length innermost": lambda x, _: permuted(x, 0, 2, 3, 1),
    "batch innermost": lambda x, _: permuted(x, 3, 2, 1, 0),
    "every other element": lambda x, _: placed(x, [2 * step for step in x.stride()]),
    "odd rows": lambda x, _: with_padded_rows(x, 3),
    "aligned rows": lambda x, _: with_padded_rows(x, 16 - x.size(-1) % 8),
    "storage offset": lambda x, index: placed(x, x.stride(), index + 1),
}
