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


def as_bits(tensor: Tensor) -> Tensor:
    """torch can't index fp8."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def decoded(
    k: Tensor, v: Tensor, index: tuple[Any, ...], k_descale: Tensor | None, v_descale: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The values of `k[index]` and `v[index]`."""
    if k.element_size() > 1:
        return k[index], v[index]
    keys, values = (as_bits(cache)[index].view(cache.dtype).float() for cache in (k, v))
    return (
        keys if k_descale is None else keys * k_descale,
        values if v_descale is None else values * v_descale,
    )


def spoil_heads(out: Tensor, lse: Tensor, keys: Tensor, *descales: Tensor | None) -> None:
    """Gives NaN to the heads with a bad descale, if their sequence has a key. `out` is `[1, Sq, H, Dv]`."""
    for descale in descales:
        if descale is not None and keys.size(1) > 0 and out.size(2) > 0:
            is_bad = descale.isnan().repeat_interleave(out.size(2) // descale.size(0), 0)
            out.masked_fill_(is_bad, math.nan)
            lse.masked_fill_(is_bad, math.nan)


def encoded(values: Tensor, dtype: torch.dtype, descale: Tensor | None) -> Tensor:
    if dtype.itemsize > 1:
        return values
    largest = torch.finfo(dtype).max
    return (
        (values.float() if descale is None else values.float() / descale).clamp(-largest, largest).to(dtype)
    )
