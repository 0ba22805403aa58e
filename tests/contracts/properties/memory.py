"""Puts each input, output and workspace of a call in a block of its own, between unmapped pages.

A tensor touches one of its two guard pages, or lies across a 4 GiB address boundary. The rest of the block,
with the gaps between the tensor's elements, is NaN: a read there spoils the result, and a write is found
afterwards.
"""

import collections
import warnings
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hipattn._testing import gpu_guard_pages, guard_pages
from tests.contracts.properties.record import Record

SIDES = ("end", "start", "across")

_NAN_BYTE = 0xFF
_BAD_INTEGER_BYTE = 0x80  # top-k writes -1
_WORKSPACE_ALIGNMENT = 16
_SMALLEST_BLOCK, _LARGEST_KEPT_BLOCK = 1 << 13, 1 << 24
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_clean_blocks = collections.defaultdict(list)


def bits(tensor):
    return tensor.view(_BITS[tensor.element_size()])


@dataclass(frozen=True, repr=False)
class Layout(Record):
    """Where a tensor's elements lie. Dimensions count from the last, -1, so a layout suits any rank."""

    order: tuple = ()
    """The innermost dimensions, from the inside out."""
    gaps: tuple = ()
    """What is added to each stride, from the inside out."""
    alignment: int = 1
    """Strides other than the innermost are multiples of it."""
    offset: int = 0
    """Elements between the tensor and its guard page."""
    side: str = "end"
    expanded: tuple = ()
    """Dimensions with the stride 0."""
    far: tuple = ()
    """A dimension and a stride. The stride is cut to what takes the last index well past 32 bits."""

    def strides(self, tensor):
        far_dim, far_stride = self.far or (None, None)
        dims = [dim for dim in dict.fromkeys((*self.order, *range(-1, -8, -1))) if dim >= -tensor.dim()]
        dims.sort(key=lambda dim: dim == far_dim)
        strides, extent = [0] * tensor.dim(), 1
        for place, dim in enumerate(dims):
            size = tensor.size(dim)
            if size > 1 and tensor.stride(dim) == 0:
                continue
            gap = min(self.gaps[place], extent) if place < len(self.gaps) else 0
            strides[dim] = _round_up(extent + gap, self.alignment if place else 1)
            if dim == far_dim and size > 1:
                # On the CPU, pages that are not touched cost nothing.
                capacity = max(2**31, 2**32 // tensor.element_size()) if tensor.is_cuda else 2**33
                strides[dim] = max(strides[dim], min(far_stride, _round_up(capacity // (size - 1) + 1, 16)))
            extent = strides[dim] * max(size, 1)
        return strides


class Arena:
    """The memory of one call. Outputs and workspace go to `output_side`."""

    def __init__(self, device, output_side):
        self._device, self._output_side = device, output_side
        self._residents = []

    def place(self, name, tensor, layout):
        """A copy. Dimensions that are expanded stay so."""
        strides = layout.strides(tensor)
        if not layout.far or tensor.numel() == 0:
            copy = self._empty(name, tensor.shape, strides, tensor.dtype, layout.side, offset=layout.offset)
        elif tensor.is_cuda:
            copy = tensor.new_empty_strided(tensor.shape, strides)
        else:
            side = "start" if layout.side == "start" else "end"
            copy = guard_pages.guarded_empty(tensor.shape, strides, tensor.dtype, side)
        bits(_distinct(copy)).copy_(bits(_distinct(tensor)))
        return copy

    def guarding_outputs(self):
        """A context in which hipattn's kernels get their outputs and workspace from here."""
        return _Redirect(self._output, self._device)

    def close(self):
        """Asserts that nothing was written but the tensors' own elements, which it destroys."""
        for _, _, tensor in self._residents:
            bits(_distinct(tensor)).fill_(-1)
        if not self._residents:
            return
        lowest = torch.stack([block.min() for _, block, _ in self._residents]).tolist()
        for (name, block, _), byte in zip(self._residents, lowest, strict=True):
            assert byte == _NAN_BYTE, f"memory beside {name} was written"
            if len(block) <= _LARGEST_KEPT_BLOCK:
                _clean_blocks[self._device, len(block)].append(block)

    def _output(self, size, strides, dtype):
        name = f"the new {dtype} {list(size)}"
        output = self._empty(name, size, strides, dtype, self._output_side, alignment=_WORKSPACE_ALIGNMENT)
        if dtype == torch.int32:
            output.fill_(int.from_bytes([_BAD_INTEGER_BYTE] * 4, "little", signed=True))
        return output

    def _empty(self, name, size, strides, dtype, side, offset=0, alignment=1):
        if 0 in size:
            return torch.empty_strided(size, strides, dtype=dtype, device=self._device)
        elements = 1 + sum((extent - 1) * stride for extent, stride in zip(size, strides, strict=True))
        span = (elements + offset) * dtype.itemsize
        block = _clean_block(self._device, span + 32)
        spare = len(block) - span
        first = {"start": 0, "end": spare // alignment * alignment, "across": spare // 32 * 16}[side]
        # The ops take an output's storage to be its own.
        storage = block.untyped_storage()[first : first + span]
        tensor = torch.empty(0, dtype=dtype, device=self._device)
        tensor.set_(storage, 0 if side == "end" else offset, size, strides)
        # A view of its own, which autograd never sees.
        self._residents.append((name, block, bits(tensor).detach()))
        return tensor


class _Redirect(TorchDispatchMode):
    """Stays active inside hipattn's ops, where torch would suspend it, and serves their allocations."""

    def __init__(self, allocate, device):
        super().__init__()
        self._allocate = allocate
        self._backend = torch.DispatchKey.CUDA if device.type == "cuda" else torch.DispatchKey.CPU
        self._is_inside = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self._is_inside and op is torch.ops.aten.empty_strided.default:
            return self._allocate(*args, kwargs["dtype"])
        if self._is_inside and op is torch.ops.aten.empty.memory_format:
            return self._allocate(args[0], torch.empty(args[0], device="meta").stride(), kwargs["dtype"])
        if op.namespace != "hipattn":
            return op(*args, **kwargs)
        self._is_inside = True
        try:
            with self:
                return op.redispatch(torch.DispatchKeySet(self._backend), *args, **kwargs)
        finally:
            self._is_inside = False


def _clean_block(device, size):
    smallest = 1 << 22 if device.type == "cuda" else _SMALLEST_BLOCK  # two pages
    size = max(smallest, 1 << (size - 1).bit_length())
    if kept := _clean_blocks[device, size]:
        return kept.pop()
    if device.type != "cuda":
        return guard_pages.fenced_bytes(size).fill_(_NAN_BYTE)
    try:
        return gpu_guard_pages.fenced_bytes(size, device).fill_(_NAN_BYTE)
    except OSError as error:
        warnings.warn(f"running without guard pages, as {error}", stacklevel=1)
        return torch.full((size,), _NAN_BYTE, dtype=torch.uint8, device=device)


def _distinct(tensor):
    return tensor[tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())]


def _round_up(number, step):
    return -(-number // step) * step
