"""`python -m hipattn info`: the build, the devices, and the path that each op takes."""

from collections.abc import Iterator
from pathlib import Path

import torch

import hipattn
from hipattn import _C
from hipattn._cli import machine, text, tuning_file

_BACK_ENDS = {"rocm": "ROCm", "cuda": "CUDA", "cpu": "CPU only"}

# The shapes of a typical call of each op.
_OPS: dict[str, list[tuple[int, ...]]] = {
    "flash_attn": [(1, 256, 4, 128)] * 3,
    "conv1x1": [(1, 128, 16, 16), (128, 128, 1, 1)],
    "indexer_scores": [(1, 16, 64, 128), (1, 256, 128), (1, 16, 64)],
    "sparse_attention": [(1, 16, 64, 576), (1, 256, 1, 576), (1, 256, 1, 512)],
}


def run() -> int:
    paths: list[list[str]] = []
    build = [
        ("versions", machine.describe_versions()),
        ("package", str(Path(hipattn.__file__).parent)),
        ("back end", _BACK_ENDS[_C.BACKEND]),
        ("targets built", _C.TARGETS.replace(";", ", ") or f"none: {_C.CPU_REASON}"),
        ("rocWMMA targets", _C.ROCWMMA_TARGETS.replace(";", ", ") or "none"),
    ]
    print(text.table([*build, *_describe_gpus(paths), *_describe_emulator(paths)]))
    if paths:
        print(f"\nThe path that each op takes for {', '.join(text.TYPE_NAMES.values())}:")
        print(text.table([["device", "family", *_OPS], *paths]))
    return 0


def _describe_gpus(paths: list[list[str]]) -> Iterator[tuple[str, str]]:
    """Adds a row to `paths` for each that works, and gives the reason for each that does not."""
    if not torch.cuda.is_available():
        yield "GPU", f"none: {machine.why_no_gpu()}"
        return
    for index in range(torch.cuda.device_count()):
        label = f"GPU {index}"
        try:
            properties = torch.cuda.get_device_properties(index)
            yield label, f"{properties.name}, {properties.total_memory / 2**30:.0f} GiB"
            with torch.cuda.device(index):
                device, tuning = _C.gpu_device(index), tuning_file.describe(index)
            yield "", "{target}, {compute_units} compute units, wavefronts of {wave_size}".format(**device)
            yield "", tuning
            paths.append([label, device["family"], *_paths_on(torch.device("cuda", index))])
        except RuntimeError as error:
            yield label, f"can't be used: {error}"


def _describe_emulator(paths: list[list[str]]) -> Iterator[tuple[str, str]]:
    try:
        compiler, cache = _C.emulator_settings()
        found = machine.find_compiler(compiler) or "not found: install it, or set CXX"
        yield "emulator compiler", f"{compiler} ({found})"
        yield "emulator cache", cache
        for target in hipattn.testing.emulated_targets():
            with hipattn.testing.emulate(target):
                device = _C.emulated_device()
                assert device is not None
                paths.append([f"emulated {target}", device["family"], *_paths_on(torch.device("cpu"))])
    except (RuntimeError, ValueError) as error:
        yield "emulator", f"can't be used: {error}"


def _paths_on(device: torch.device) -> list[str]:
    return [" ".join(_path(op, dtype, device) for dtype in text.TYPE_NAMES) for op in _OPS]


def _path(op: str, dtype: torch.dtype, device: torch.device) -> str:
    operands = [torch.empty(size, dtype=dtype, device=device) for size in _OPS[op]]
    if op == "sparse_attention":
        operands.append(torch.empty((1, 16, 64), dtype=torch.int32, device=device))
    return hipattn.explain(getattr(torch.ops.hipattn, op), *operands).path
