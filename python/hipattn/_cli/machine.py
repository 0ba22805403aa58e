"""The software and GPUs at hand."""

import platform
import shutil
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hipattn import _C, __version__


class Unusable(Exception):
    """The GPU or the emulator can't run the kernels."""


def versions() -> dict[str, str]:
    found = {
        "hipattn": __version__,
        "torch": torch.__version__,
        "ROCm": torch.version.hip,
        "CUDA": torch.version.cuda,
    }
    found["Python"] = platform.python_version()
    return {name: str(version) for name, version in found.items() if version}


def describe_versions() -> str:
    return ", ".join(f"{name} {version}" for name, version in versions().items())


def why_no_gpu() -> str:
    return "torch sees no device" if torch.version.hip or torch.version.cuda else "torch is a CPU build"


def current_gpu() -> "_C._Device":
    """Raises Unusable, with the reason, unless hipattn's kernels can run on torch's current GPU."""
    if not torch.cuda.is_available():
        raise Unusable(f"there is no GPU: {why_no_gpu()}")
    try:
        return _C.gpu_device(torch.cuda.current_device())
    except RuntimeError as error:
        raise Unusable(str(error)) from error


def announce_gpu() -> None:
    """The first lines of a benchmark, which ends here if there is no GPU."""
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    print(f"{torch.cuda.get_device_name()}, {describe_versions()}\n")


def find_compiler(command: str) -> str | None:
    """The emulator's. A path may hold blanks, and a command may have options."""
    return shutil.which(command) or shutil.which(command.split()[0])


def require_emulator() -> None:
    try:
        compiler, _ = _C.emulator_settings()
    except (RuntimeError, ValueError) as error:
        raise Unusable(f"the emulator can't be used: {error}") from error
    if not find_compiler(compiler):
        raise Unusable(
            f"the emulator needs g++ 12 or newer, and there is no {compiler}: install it, or set CXX"
        )


def with_extra_memory(call: Callable[[], Any]) -> tuple[Any, int]:
    """The result of `call`, and the most GPU memory that it held at once beyond the tensors it returns.

    That is 0 where torch's allocator keeps no count, as when its caching is off.
    """
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats().get("requested_bytes.all.current", 0)
    result = call()
    peak = torch.cuda.memory_stats().get("requested_bytes.all.peak", 0)
    outputs: Sequence[Tensor] = [result] if isinstance(result, Tensor) else result
    storages = {each.data_ptr(): each.nbytes() for each in (output.untyped_storage() for output in outputs)}
    return result, max(peak - before - sum(storages.values()), 0)
