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

def exchange_path(name: str, /) -> str: ...
def set_explaining(explaining: bool, /) -> None: ...
def take_explained() -> list[dict[str, Any]]: ...
