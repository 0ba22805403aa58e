"""DeepSeek's fp8 records in the references. csrc/hip/sparse/records.h draws their layouts."""

from typing import NamedTuple

import torch
from torch import Tensor

from hipattn._ops.attention.fp8 import as_bits, encoded

_ROTARY_BYTES = 128
_LEAST_EXPONENT = -13


class _Layout(NamedTuple):
    codes: int
    codes_in_scale: int
    scale_bytes: int


def _layout(cache: Tensor) -> _Layout:
    return _Layout(512, 128, 16) if cache.size(3) == 656 else _Layout(448, 64, 8)


def _places(cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor, int, Tensor]:
    """The index of each slot's bytes in the cache: its codes, its scales and then its rotary columns."""
    _, page_size, _, size = cache.shape
    layout, position, byte = _layout(cache), slots[:, None] % page_size, torch.arange(size)
    if size == 656:
        return slots[:, None] // page_size, position, 0, byte
    row_bytes = layout.codes + _ROTARY_BYTES
    row = position * row_bytes + byte[:row_bytes]
    scales = page_size * row_bytes + position * layout.scale_bytes + byte[: layout.scale_bytes]
    in_page = torch.cat([row[:, : layout.codes], scales, row[:, layout.codes :]], dim=1)
    return slots[:, None] // page_size, in_page // size, 0, in_page % size


def read_records(cache: Tensor, slots: Tensor) -> Tensor:
    """The bfloat16 keys `[slots, head size]`."""
    layout = _layout(cache)
    parts = torch.split(
        as_bits(cache)[_places(cache, slots)], [layout.codes, layout.scale_bytes, _ROTARY_BYTES], dim=1
    )
    codes, scales, rotary = (part.flatten().view(-1, part.size(1)).clone() for part in parts)
    if layout.scale_bytes == 16:
        scales = scales.view(torch.float32)
    else:
        scales = scales[:, :-1].view(torch.float8_e8m0fnu).float()
    values = codes.view(cache.dtype).float() * scales.repeat_interleave(layout.codes_in_scale, dim=1)
    return torch.cat([values.bfloat16(), rotary.view(torch.bfloat16)], dim=1)


def write_records(keys: Tensor, cache: Tensor, slots: Tensor) -> None:
    layout = _layout(cache)
    groups = torch.unflatten(keys[:, : layout.codes].float(), 1, (-1, layout.codes_in_scale))
    largest = groups.abs().nan_to_num(0).amax(2)
    least = largest.double() / (224 if cache.dtype == torch.float8_e4m3fnuz else 448)
    exponents = least.log2().ceil().clamp(min=_LEAST_EXPONENT).masked_fill(groups.isinf().any(2), 127)
    scales = exponents.exp2().float()
    codes = encoded(groups, cache.dtype, scales[..., None]).flatten(1)
    if layout.scale_bytes == 8:
        scales = torch.nn.functional.pad((exponents + 127).to(torch.uint8), (0, 1))
    parts = codes, scales, keys[:, layout.codes :]
    as_bits(cache)[_places(cache, slots)] = torch.cat(
        [part.contiguous().view(torch.uint8) for part in parts], dim=1
    )
