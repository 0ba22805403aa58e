"""Chooses the back end and its targets from the torch, the environment and the GPUs present."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from build_support import BuildError
from build_support.targets import (
    OLDEST_SM,
    amd_variable,
    parse_amd_targets,
    parse_nvidia_targets,
    split_list,
    without_features,
)

Backend = Literal["rocm", "cuda", "cpu"]

OLDEST_TORCH, NEWEST_TORCH = (2, 7), (2, 14)
# Containers leave PYTORCH_ROCM_ARCH as their torch was built with it. Each target takes minutes to compile.
_MOST_CHOSEN_TARGETS = 4


@dataclass(frozen=True)
class InstalledTorch:
    version: str
    backend: Backend
    # Names such as "gfx942:sramecc+:xnack-" or "sm_90". Asking wakes the driver, so it waits until needed.
    list_gpus: Callable[[], list[str]]


@dataclass(frozen=True)
class Selection:
    backend: Backend
    targets: tuple[str, ...] = ()
    cpu_reason: str = ""


def select(torch: InstalledTorch, environ: Mapping[str, str]) -> Selection:
    _check_version(torch.version)
    variable = amd_variable(environ)
    amd_list = environ.get(variable, "")
    if torch.backend == "rocm":
        return _select_rocm(torch, variable, amd_list)
    if amd_list.strip():
        raise BuildError(
            f"{variable} is {amd_list!r}, but torch {torch.version} is a {torch.backend.upper()} "
            f"build, not a ROCm one. Install a ROCm torch, or unset {variable}."
        )
    if torch.backend == "cuda":
        return _select_cuda(torch, environ.get("TORCH_CUDA_ARCH_LIST", ""))
    return Selection("cpu", cpu_reason=f"it was built against torch {torch.version}, which is CPU-only")


def select_exactly(backend: str, listed: str) -> Selection:
    """From CMake's HIPATTN_BACKEND and HIPATTN_TARGETS."""
    if backend not in ("cpu", "rocm", "cuda"):
        raise BuildError(f"HIPATTN_BACKEND must be cpu, rocm or cuda, but is {backend!r}")
    if backend == "cpu":
        if split_list(listed):
            raise BuildError("HIPATTN_TARGETS is set, so HIPATTN_BACKEND must be rocm or cuda, but it is cpu")
        return Selection("cpu", cpu_reason="HIPATTN_BACKEND was cpu")
    if not split_list(listed):
        raise BuildError("Set HIPATTN_TARGETS to the GPUs to build for, such as gfx942;gfx1201 or sm_90")
    if backend == "rocm":
        return Selection("rocm", tuple(parse_amd_targets(listed, "HIPATTN_TARGETS")))
    return Selection("cuda", tuple(parse_nvidia_targets(listed, "HIPATTN_TARGETS")))


def _check_version(version: str) -> None:
    release = tuple(map(int, version.split(".")[:2]))
    message = "hipattn supports torch {}.{} to {}.{}, but this is torch {}.".format(
        *OLDEST_TORCH, *NEWEST_TORCH, version
    )
    if release < OLDEST_TORCH:
        raise BuildError(f"{message} Install a newer torch first.")
    if release > NEWEST_TORCH:
        warnings.warn(f"{message} After the build, run: python -m hipattn check", stacklevel=1)


def _select_rocm(torch: InstalledTorch, variable: str, listed: str) -> Selection:
    targets = parse_amd_targets(listed, variable)
    present = sorted({without_features(gpu) for gpu in torch.list_gpus()})
    if not targets:
        targets = present
    elif present and variable == "PYTORCH_ROCM_ARCH":
        targets = _suited_to(present, targets)
    if not targets:
        raise BuildError(
            f"torch {torch.version} is a ROCm build, but it sees no GPU. Set PYTORCH_ROCM_ARCH to the "
            'targets to build for, such as "gfx942" or "gfx1100;gfx1201".'
        )
    return Selection("rocm", tuple(targets))


def _suited_to(present: list[str], listed: list[str]) -> list[str]:
    """A container's preset may be long, and may lack the GPU that the container runs on."""
    advice = "HIPATTN_ROCM_ARCH takes an exact list."
    if len(listed) > _MOST_CHOSEN_TARGETS:
        print(f"hipattn: PYTORCH_ROCM_ARCH has {len(listed)} targets, so only those here are built. {advice}")
        return present
    if set(present).isdisjoint(map(without_features, listed)):
        print(f"hipattn: PYTORCH_ROCM_ARCH names no GPU that is here, so those are added. {advice}")
        return [*listed, *present]
    return listed


def _select_cuda(torch: InstalledTorch, listed: str) -> Selection:
    targets = parse_nvidia_targets(listed, "TORCH_CUDA_ARCH_LIST") or _nvidia_gpus(torch)
    if not targets:
        return Selection("cpu", cpu_reason="the build saw no GPU, and TORCH_CUDA_ARCH_LIST named no target")
    return Selection("cuda", tuple(targets))


def _nvidia_gpus(torch: InstalledTorch) -> list[str]:
    present = sorted({int(gpu.removeprefix("sm_")) for gpu in torch.list_gpus()})
    if present and present[-1] < OLDEST_SM:
        raise BuildError(
            f"The newest GPU here is sm_{present[-1]}, but hipattn needs sm_{OLDEST_SM} or newer. "
            'Set CUDA_VISIBLE_DEVICES="" to build only the CPU ops and the emulator.'
        )
    return [f"sm_{sm}" for sm in present if sm >= OLDEST_SM]
