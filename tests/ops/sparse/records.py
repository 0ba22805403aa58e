"""DeepSeek's fp8 records, from their description in docs/reference/sparse-attention.md.

A token's `row` here is its record's bytes in V3.2, and its 576 bytes and then its 8 of scales in V4.
"""

import torch
import torch.nn.functional as F

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
V32, V4 = 656, 584
HEAD_SIZES = {V32: 576, V4: 512}


def as_pages(rows, page_size):
    """`[slots, bytes]` as `[pages, page size, 1, bytes]`."""
    size = rows.size(1)
    pages = rows.unflatten(0, (len(rows) // page_size, page_size))
    if size == V4:
        pages = torch.cat([pages[..., :576].flatten(1), pages[..., 576:].flatten(1)], dim=1)
    return pages.reshape(len(pages), page_size, 1, size)


def as_rows(cache):
    pages, page_size, _, size = cache.shape
    cache = cache.view(torch.uint8)
    if size == V4:
        front, back = cache.flatten(1).split([page_size * 576, page_size * 8], dim=1)
        cache = torch.cat([front.reshape(pages, page_size, 576), back.reshape(pages, page_size, 8)], dim=2)
    return cache.reshape(pages * page_size, size)


def _viewed(tensor, dtype):
    flat = tensor.new_empty(tensor.numel()).copy_(tensor.flatten())
    return flat.view(dtype).view(len(tensor), tensor.size(1) * tensor.itemsize // dtype.itemsize)


def quantised(keys, dtype, has_any_scales=False):
    """The rows of finite keys. V3.2's scales need not be powers of two, and vLLM's are not."""
    is_v4, limit = keys.size(1) == 512, 448 if dtype == FN else 224
    groups = keys[:, :-64].double().unflatten(1, (7, 64) if is_v4 else (4, 128))
    largest = groups.abs().amax(2, keepdim=True)
    powers = torch.tensor([2.0**exponent for exponent in range(-13, 128)], dtype=torch.float64).to(
        keys.device
    )
    too_small = (largest > limit * powers).sum(2)
    scales = (largest[..., 0] / limit).float() if has_any_scales and not is_v4 else powers[too_small].float()
    codes = (groups / scales[..., None]).float().flatten(1).to(dtype).view(torch.uint8)
    rotary = _viewed(keys[:, -64:], torch.uint8)
    if is_v4:
        return torch.cat([codes, rotary, F.pad(too_small + 127 - 13, (0, 1)).to(torch.uint8)], dim=1)
    return torch.cat([codes, _viewed(scales, torch.uint8), rotary], dim=1)


def dequantised(rows, dtype):
    """The float64 keys."""
    if rows.size(1) == V4:
        codes, rotary, exponents, _ = rows.split([448, 128, 7, 1], dim=1)
        scales = _viewed(exponents.int() << 23, torch.float32).repeat_interleave(64, dim=1)
    else:
        codes, scales, rotary = rows.split([512, 16, 128], dim=1)
        scales = _viewed(scales, torch.float32).repeat_interleave(128, dim=1)
    values = codes.contiguous().view(dtype).float().double() * scales
    return torch.cat([values, _viewed(rotary, torch.bfloat16).double()], dim=1)
