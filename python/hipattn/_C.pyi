from typing import Any, TypedDict

class _Device(TypedDict):
    target: str
    family: str
    wave_size: int
    compute_units: int
    has_rocwmma: bool

BACKEND: str  # "rocm", "cuda" or "cpu"
TARGETS: str  # separated by ";"
ROCWMMA_TARGETS: str
CPU_REASON: str

def gpu_device(index: int, /) -> _Device:
    """The GPU must be the current one. Raises RuntimeError if the build has no code for it."""

def emulated_device() -> _Device | None: ...
def emulated_targets() -> list[str]: ...
def emulator_settings() -> tuple[str, str]:
    """The compiler and the cache folder."""

def set_emulator(target: str | None, source_root: str, compute_units: int = 0) -> None:
    """With few compute units, small calls take the kernels of large ones. 0 is a typical GPU's number."""

def note_emulator(earlier_nodes: int, /) -> None: ...
def emulated_target_of_forward() -> str | None: ...
def exchange_path(name: str, /) -> str: ...
def record_plans_in(plans: list[dict[str, Any]] | None, /) -> None:
    """Until it is given None, this thread's ops add their plans to the list, and launch nothing."""

_Layout = tuple[str, int, int, tuple[int, ...], tuple[int, ...]]

def require_own_memory(written: list[_Layout], read: list[_Layout], /) -> None:
    """Takes each tensor's name, address, element size, shape and strides. Raises ValueError on an overlap."""

# `gpu_index` is the current GPU's index, or None for this thread's emulator.
def tuning_choices(gpu_index: int | None, /) -> list[tuple[str, str, int, str, list[str]]]:
    """Each one's name, kernel, head size, type and candidates, of which the default comes first."""

def set_trial(gpu_index: int | None, choices: dict[str, str] | None, /) -> None:
    """Until it is given None, this thread plans for that device, with these choices and no saved ones."""

def tuning_key(gpu_index: int | None, /) -> str: ...
def candidate_plans(gpu_index: int | None, /) -> str: ...
def forget_saved_tuning() -> None: ...

# csrc/torch/patch/routing.h describes a routing, which is a set of these flags.
PATCHED: int
AS_FLASH: int
EMULATING: int
UNCOUNTED: int

def switch_routing(switches: int, /) -> None: ...
def exchange_fixed_routing(routing: int | None, /) -> int | None: ...
def routing_of_compiled_call() -> int: ...
def take_call_counts() -> list[tuple[str, str | None, int]]:
    """Since the last time: a function, the reason for leaving its calls if they were left, and how many."""
