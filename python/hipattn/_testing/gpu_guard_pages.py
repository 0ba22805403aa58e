"""GPU tensors beside unmapped pages, through the virtual-memory API that HIP and CUDA share."""

import ctypes
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache

import torch

from hipattn._compat import internals
from hipattn._testing.guard_pages import FOUR_GIB

_PINNED, _ON_DEVICE, _READ_WRITE, _SMALLEST = 1, 1, 3, 0
# On some Radeon drivers, kernels read zeros from a new mapping and lose their writes for about 2 ms.
_SECONDS_TO_SETTLE = 0.02


class _Properties(ctypes.Structure):
    _fields_ = (
        ("kind", c_int),
        ("handle_types", c_int),
        ("location", c_int),
        ("device", c_int),
        ("windows_metadata", c_void_p),
        ("flags", c_uint64),
    )


class _Access(ctypes.Structure):
    _fields_ = (("location", c_int), ("device", c_int), ("flags", c_int))


class _Mapping:
    """The memory of `fenced_bytes`. torch keeps it alive as long as a tensor views it."""

    def __init__(self, size: int, device: int) -> None:
        properties = _Properties(kind=_PINNED, location=_ON_DEVICE, device=device)
        page, base, handle = c_size_t(), c_void_p(), c_uint64()
        _call("MemGetAllocationGranularity", byref(page), byref(properties), _SMALLEST)
        half = -(-size // (2 * page.value)) * page.value
        mapped, reserved = c_size_t(2 * half), c_size_t(2 * (half + page.value) + FOUR_GIB)
        with ExitStack() as undo:
            # Never freed: a range that is mapped a second time may keep its first translation.
            _call("MemAddressReserve", byref(base), reserved, c_size_t(0), None, c_uint64(0))
            self.address = -(-((base.value or 0) + page.value + half) // FOUR_GIB) * FOUR_GIB - half
            start = c_void_p(self.address)
            _call("MemCreate", byref(handle), mapped, byref(properties), c_uint64(0))
            undo.callback(_status_of, "MemRelease", handle)
            _call("MemMap", start, mapped, c_size_t(0), handle, c_uint64(0))
            undo.callback(_status_of, "MemUnmap", start, mapped)
            _call("MemSetAccess", start, mapped, byref(_Access(_ON_DEVICE, device, _READ_WRITE)), c_size_t(1))
            undo.callback(_finish_work, device)
            weakref.finalize(self, undo.pop_all().close).atexit = False
        if torch.version.hip:
            time.sleep(_SECONDS_TO_SETTLE)
        self.__cuda_array_interface__ = {
            "shape": (mapped.value,),
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 2,
        }


def fenced_bytes(size: int, device: torch.device) -> torch.Tensor:
    """At least `size` bytes between two unmapped pages. Their middle lies at a multiple of 4 GiB.

    Raises OSError if the driver can't map memory page by page, or what it maps does not keep what is written.
    """
    mapping = _Mapping(size, device.index)
    try:
        memory = torch.as_tensor(mapping, device=device)
    except RuntimeError as error:  # It needs NumPy, for one.
        raise OSError(f"torch can't view mapped memory: {error}") from error
    if memory.data_ptr() != mapping.address:
        raise OSError("torch copied the mapped memory in place of viewing it")
    for byte in (0x55, 0xAA):
        if any(extreme != byte for extreme in memory.fill_(byte).aminmax()):
            raise OSError("the mapped memory does not keep what torch writes to it")
    return memory


def guarded(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, which ends at an unmapped page. The tensor is not empty or expanded."""
    elements = 1 + sum(
        (extent - 1) * step for extent, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    memory = fenced_bytes(elements * tensor.element_size(), tensor.device).view(tensor.dtype)
    return memory[-elements:].as_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _finish_work(device: int) -> None:
    # After a kernel has faulted this raises again, though the fault has been reported already.
    with suppress(RuntimeError):
        torch.cuda.synchronize(device)


@cache
def _driver_function(name: str) -> Callable[..., int]:
    library, prefix = (internals.LIBRARY_PATH, "hip") if torch.version.hip else ("libcuda.so.1", "cu")
    if sys.platform == "win32":  # A DLL does not lend out the functions of those that it needs.
        library = f"amdhip64_{torch.version.hip.split('.')[0]}.dll" if torch.version.hip else "nvcuda.dll"
    function: Callable[..., int] | None = getattr(ctypes.CDLL(library), prefix + name, None)
    if function is None:
        raise OSError(f"the driver has no {prefix}{name}")
    return function


def _status_of(name: str, *args: object) -> int:
    status = _driver_function(name)(*args)
    if status != 0 and torch.version.hip:
        _driver_function("GetLastError")()  # HIP keeps the error, and torch's next launch would raise it.
    return status


def _call(name: str, *args: object) -> None:
    if (status := _status_of(name, *args)) != 0:
        raise OSError(f"the driver's {name} failed with status {status}")
