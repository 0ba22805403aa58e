"""The JSON file that `check` and `bench` share, so that one file tells all about a machine."""

import json
import math
import platform
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from hipattn import _C
from hipattn._cli import machine


class ReportFile:
    """Made before the work, so that a bad path shows at once, and a GPU that faults is already described."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        require_writable(path)
        self._header = {
            "versions": machine.versions(),
            "system": platform.platform(),
            "build": {"backend": _C.BACKEND, "targets": _C.TARGETS, "rocwmma_targets": _C.ROCWMMA_TARGETS},
            "device": _device(),
        }

    def write(self, sections: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the whole report. The file's other sections stay, if they are of this build and GPU."""
        report: dict[str, Any] = _without_infinities({**self._earlier(), **self._header, **sections})
        if self._path:
            self._path.write_text(json.dumps(report, indent=1) + "\n")
        return report

    def _earlier(self) -> dict[str, Any]:
        if self._path and self._path.is_file():
            with suppress(ValueError):
                earlier = json.loads(self._path.read_text())
                if isinstance(earlier, dict) and all(earlier.get(k) == v for k, v in self._header.items()):
                    return earlier
        return {}


def require_writable(path: Path | None) -> None:
    if path:
        path.open("a").close()


def _device() -> dict[str, object] | None:
    try:
        gpu = machine.current_gpu()
    except machine.NoUsableGpu:
        return None
    return {"name": torch.cuda.get_device_name(), **gpu}


def _without_infinities(value: Any) -> Any:
    """JSON has neither them nor NaN."""
    if isinstance(value, dict):
        return {key: _without_infinities(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_infinities, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
