"""`python -m hipattn info`: the build, the devices, and the path that each op takes."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch

import hipattn
from hipattn import _C
from hipattn._cli import machine, text, tuning_file

if TYPE_CHECKING:
    from hipattn._C import _Device

_BACK_ENDS = {"rocm": "ROCm", "cuda": "CUDA", "cpu": "CPU only"}

# The shapes of a typical call of each op.
_OPS: dict[str, list[tuple[int, ...]]] = {
    "flash_attn": [(1, 256, 4, 128)] * 3,
    "conv1x1": [(1, 128, 16, 16), (128, 128, 1, 1)],
    "indexer_scores": [(1, 16, 64, 128), (1, 256, 128), (1, 16, 64)],
}


def run() -> int:
    report = _Report()
    report.add_build()
    report.add_gpus()
    report.add_emulator()
    print(text.table(report.facts))
    if report.paths:
        print(f"\nThe path that each op takes for {', '.join(text.TYPE_NAMES.values())}:")
        print(text.table([["device", "family", *_OPS], *report.paths]))
    return 0


class _Report:
    """Whatever does not work becomes a fact too, with its reason."""

    def __init__(self) -> None:
        self.facts: list[tuple[str, str]] = []
        self.paths: list[list[str]] = []

    def add_build(self) -> None:
        self.facts += [
            ("versions", machine.describe_versions()),
            ("package", str(Path(hipattn.__file__).parent)),
            ("back end", _BACK_ENDS[_C.BACKEND]),
            ("targets built", _C.TARGETS.replace(";", ", ") or f"none: {_C.CPU_REASON}"),
            ("rocWMMA targets", _C.ROCWMMA_TARGETS.replace(";", ", ") or "none"),
        ]

    def add_gpus(self) -> None:
        if not torch.cuda.is_available():
            self.facts.append(("GPU", f"none: {machine.why_no_gpu()}"))
            return
        for index in range(torch.cuda.device_count()):
            label = f"GPU {index}"
            try:
                properties = torch.cuda.get_device_properties(index)
                self.facts.append((label, f"{properties.name}, {properties.total_memory / 2**30:.0f} GiB"))
                with torch.cuda.device(index):
                    device = _C.gpu_device(index)
                    tuning = tuning_file.describe(index)
                self.facts.append(
                    ("", "{target}, {compute_units} compute units, waves of {wave_size}".format(**device))
                )
                self.facts.append(("", tuning))
                self._add_paths(label, device, torch.device("cuda", index))
            except RuntimeError as error:
                self.facts.append((label, f"can't be used: {error}"))

    def add_emulator(self) -> None:
        try:
            compiler, cache = _C.emulator_settings()
            found = machine.find_compiler(compiler) or "not found: install it, or set CXX"
            self.facts += [("emulator compiler", f"{compiler} ({found})"), ("emulator cache", cache)]
            for target in hipattn.testing.emulated_targets():
                with hipattn.testing.emulate(target):
                    device = _C.emulated_device()
                    assert device is not None
                    self._add_paths(f"emulated {target}", device, torch.device("cpu"))
        except (RuntimeError, ValueError) as error:
            self.facts.append(("emulator", f"can't be used: {error}"))

    def _add_paths(self, label: str, properties: "_Device", device: torch.device) -> None:
        cells = [" ".join(_path(op, dtype, device) for dtype in text.TYPE_NAMES) for op in _OPS]
        self.paths.append([label, properties["family"], *cells])


def _path(op: str, dtype: torch.dtype, device: torch.device) -> str:
    operands = [torch.empty(size, dtype=dtype, device=device) for size in _OPS[op]]
    return hipattn.explain(getattr(torch.ops.hipattn, op), *operands).path
