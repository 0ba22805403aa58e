"""fp8 caches in the references. A value is a code times its head's descale."""

import math
from typing import Any

import torch
from torch import Tensor


def descales_at(descale: Tensor | None, rows: int, index: int | Tensor) -> Tensor | None:
    """Of some of the `rows`, as `[..., heads, 1]`. One that is not positive and finite becomes NaN."""
    if descale is None:
        return None
    chosen = descale.expand(rows, descale.size(-1) if descale.dim() else 1)[index]
    return chosen.where((chosen > 0) & (chosen < math.inf), math.nan)[..., None]


def stored_at(cache: Tensor, index: tuple[Any, ...]) -> Tensor:
    """`cache[index]`, which torch lacks for fp8."""
    return cache[index] if cache.element_size() > 1 else as_bits(cache)[index].view(cache.dtype)


def as_bits(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def decoded(stored: Tensor, descale: Tensor | None) -> Tensor:
    if stored.element_size() > 1:
        return stored
    return stored.float() if descale is None else stored.float() * descale


def encoded(values: Tensor, dtype: torch.dtype, descale: Tensor | None) -> Tensor:
    if dtype.itemsize > 1:
        return values
    largest = torch.finfo(dtype).max
    return (values.float() if descale is None else values.float() / descale).clamp(-largest, largest).to(dtype)
