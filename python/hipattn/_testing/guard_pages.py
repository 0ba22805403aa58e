"""CPU tensors beside unmapped pages, so that an access outside them ends the process."""

import ctypes
import mmap
from collections.abc import Sequence
from typing import Literal

import torch

Side = Literal["end", "start"]

FOUR_GIB = 1 << 32

_PROT_NONE = 0
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


def guarded_empty(
    size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, side: Side = "end"
) -> torch.Tensor:
    """A tensor whose last byte (or with "start", whose first) lies next to an unmapped page.

    Only the pages that are touched take memory, so the strides may be huge.
    """
    if 0 in size:
        return torch.empty_strided(size, stride, dtype=dtype)
    elements = 1 + sum((extent - 1) * step for extent, step in zip(size, stride, strict=True))
    span = elements * dtype.itemsize
    page = mmap.PAGESIZE
    usable = -(-span // page) * page
    memory, address = _reserve(usable + 2 * page)
    _forbid_access(address)
    _forbid_access(address + page + usable)
    offset = page + (usable - span if side == "end" else 0)
    return torch.frombuffer(memory, dtype=dtype, count=elements, offset=offset).as_strided(size, stride)


def guarded(tensor: torch.Tensor, side: Side = "end") -> torch.Tensor:
    """A copy of a CPU tensor, with the same strides, placed as by `guarded_empty`."""
    copy = guarded_empty(tensor.shape, tensor.stride(), tensor.dtype, side)
    distinct = tuple(slice(1) if step == 0 else slice(None) for step in tensor.stride())
    copy[distinct] = tensor.detach()[distinct]
    return copy


def fenced_bytes(size: int) -> torch.Tensor:
    """At least `size` bytes between two unmapped pages. Their middle lies at a multiple of 4 GiB."""
    page = mmap.PAGESIZE
    half = -(-size // (2 * page)) * page
    memory, address = _reserve(2 * (half + page) + FOUR_GIB)
    middle = -(-(address + page + half) // FOUR_GIB) * FOUR_GIB
    _forbid_access(middle - half - page)
    _forbid_access(middle + half)
    return torch.frombuffer(memory, dtype=torch.uint8, count=2 * half, offset=middle - half - address)


def _reserve(size: int) -> tuple[mmap.mmap, int]:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return memory, ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _forbid_access(page_address: int) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mprotect(ctypes.c_void_p(page_address), ctypes.c_size_t(mmap.PAGESIZE), _PROT_NONE) != 0:
        raise OSError(ctypes.get_errno(), "mprotect could not make a guard page")
