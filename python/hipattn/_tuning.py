"""The file of tuned choices, which the ops read at a device's first call.

docs/reference/command-line.md has its format.
A `gpu_index` is the current GPU's index, or None for this thread's emulator.
"""

import hashlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from hipattn import _C
from hipattn._compat.dynamo import only_inline

_TITLE = "hipattn tuning 1"
_MOST_BYTES = 2**20
_LOCATIONS = {
    "HIPATTN_TUNING_FILE": "",
    "XDG_CONFIG_HOME": "hipattn/tuning.txt",
    "LOCALAPPDATA": "hipattn/tuning.txt",
    "HOME": ".config/hipattn/tuning.txt",
}
_ENTRY = re.compile(r"([^|]*[^| ]) ?\| ?([^|]*[^| ]) ?\|((?: ?[^ =#]*=[^ #]*(?![^ #]))*) ?(#.*)?")
# The first release's digests lack the prefix. Every candidate that its files can name still exists.
_FIRST_RELEASE_DIGEST = re.compile("[0-9a-f]{12,}")


class Saved(NamedTuple):
    choices: dict[str, str] | None = None  # None if the file has no usable line for the device
    problem: str = ""  # a warning, if the file is stale or damaged


class _Entry(NamedTuple):
    device: str
    digest: str
    choices: dict[str, str]
    comment: str = ""

    def __str__(self) -> str:
        choices = [f"{name}={candidate}" for name, candidate in sorted(self.choices.items())]
        return " ".join([self.device, "|", self.digest, "|", *choices, self.comment]).rstrip()


class _File:
    """Raises ValueError if it can be neither used nor added to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines = self._text().split("\n")
        if not self.lines[-1]:
            self.lines.pop()
        self.has_title = False
        self.entries: dict[int, _Entry] = {}  # by index in `lines`
        self.damaged: list[int] = []
        for index, line in enumerate(self.lines):
            line = " ".join(line.removeprefix("\ufeff").split())
            if not line or line.startswith("#"):
                continue
            if line == _TITLE:
                self.has_title = True
            elif re.fullmatch(r"hipattn tuning \S+", line):
                raise self._refusal("has the format of another version of hipattn")
            elif not self.has_title:
                raise self._refusal(f"does not start with the line `{_TITLE}`, in UTF-8")
            elif match := _ENTRY.fullmatch(line):
                choices = dict(word.split("=", 1) for word in match[3].split())
                self.entries[index] = _Entry(match[1], match[2], choices, match[4] or "")
            else:
                self.damaged.append(index)

    def _text(self) -> str:
        try:
            with self.path.open("rb") as file:
                data = file.read(_MOST_BYTES)
        except OSError:
            if os.path.exists(self.path):
                raise self._refusal("can't be read") from None
            return ""
        if len(data) == _MOST_BYTES:
            raise self._refusal("is far too large")
        return data.decode(errors="surrogateescape")

    def _refusal(self, fault: str) -> ValueError:
        advice = "Move it away or set HIPATTN_TUNING_FILE, and run `python -m hipattn tune` again."
        return ValueError(f"{self.path} {fault}. {advice}")


def location() -> Path:
    for variable, rest in _LOCATIONS.items():
        if value := os.environ.get(variable):
            return Path(value, rest)
    raise OSError("there is no home folder for the file of tuned choices: set HIPATTN_TUNING_FILE")


@only_inline
def read(gpu_index: int | None) -> Saved:
    """csrc/torch/common/saved_tuning.cpp calls it from an op, which may be inside a compiled function."""
    # Where nothing can be tuned, no run of `tune` would end a warning.
    if not _C.tuning_choices(gpu_index):
        return Saved()
    try:
        return Saved(_choices_in(_File(location()), gpu_index))
    except OSError:
        return Saved()
    except ValueError as error:
        return Saved(problem=f"hipattn uses its default kernels, because {error}")


def contents_with(gpu_index: int | None, choices: dict[str, str]) -> bytes:
    """What the file should hold once `choices` are saved. Other devices and builds keep their lines."""
    if not _are_known(choices, gpu_index):
        raise ValueError(f"{_device(gpu_index)} does not have all of the choices {choices}")
    file = _File(location())
    own = _Entry(_device(gpu_index), _digest(gpu_index), choices)
    lines, is_written = list(file.lines), False
    for index, entry in file.entries.items():
        if (entry.device, entry.digest) != (own.device, own.digest):
            continue
        if is_written or not _are_known(entry.choices, gpu_index):
            lines[index] = f"# {entry}"  # No call has used it.
        else:
            lines[index], is_written = str(own._replace(comment=entry.comment)), True
    if not file.has_title:
        lines.append(_TITLE)
    if not is_written:
        lines.append(str(own))
    ending = "\r\n" if file.lines and file.lines[0].endswith("\r") else "\n"
    text = "".join(line + ("\n" if line.endswith("\r") else ending) for line in lines)
    return text.encode(errors="surrogateescape")


def _choices_in(file: _File, gpu_index: int | None) -> dict[str, str] | None:
    def outdated(fault: str) -> ValueError:
        return ValueError(f"{file.path} {fault}. Run `python -m hipattn tune` to write this device's line.")

    device = _device(gpu_index)
    entries = [entry for entry in file.entries.values() if entry.device == device]
    if not entries:
        if file.damaged:  # That line may have been this device's.
            raise outdated(f"is damaged in line {file.damaged[0] + 1}")
        return None
    digest = _digest(gpu_index)
    for entry in entries:
        if entry.digest == digest:
            if not _are_known(entry.choices, gpu_index):
                raise outdated(f"names an unknown choice for {device}")
            return entry.choices
    for entry in reversed(entries):
        if _FIRST_RELEASE_DIGEST.fullmatch(entry.digest) and _are_known(entry.choices, gpu_index):
            return entry.choices
    raise outdated(f"was tuned for {device} with the kernels of another build")


def _device(gpu_index: int | None) -> str:
    return " ".join(_C.tuning_key(gpu_index).replace("|", " ").split())


def _digest(gpu_index: int | None) -> str:
    """It changes with the tiles, so that no version number need be kept up with them."""
    return "tiles-" + hashlib.sha256(_C.candidate_plans(gpu_index).encode()).hexdigest()[:16]


def _are_known(choices: dict[str, str], gpu_index: int | None) -> bool:
    known = {name: candidates for name, *_, candidates in _C.tuning_choices(gpu_index)}
    return all(candidate in known.get(name, ()) for name, candidate in choices.items())
