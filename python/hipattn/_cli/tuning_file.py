"""Writes the file of tuned choices. Its location and format are hipattn._tuning's."""

import os
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hipattn import _C, _tuning
from hipattn._cli import saving


def describe(gpu_index: int | None) -> str:
    choices, problem = _tuning.read(gpu_index)
    if problem:
        return problem
    if choices is None:
        return "not tuned"
    listed = " ".join(f"{choice}={candidate}" for choice, candidate in choices.items())
    return f"tuned in {_tuning.location()}: {listed or 'the defaults won'}"


def require_writable(gpu_index: int | None) -> None:
    with _writing() as path:
        saving.require_writable(path)
        _tuning.contents_with(gpu_index, {})


def save(gpu_index: int | None, choices: dict[str, str], replacing: Container[str] | None = None) -> None:
    """The device's saved choices stay unless `replacing` names them. With None, none stays."""

    def new_contents() -> bytes:
        saved = _tuning.read(gpu_index).choices or {}
        kept = {} if replacing is None else {name: saved[name] for name in saved if name not in replacing}
        return _tuning.contents_with(gpu_index, kept | choices)

    with _writing() as path:
        saving.replace(path, new_contents)
    _C.forget_saved_tuning()


@contextmanager
def _writing() -> Iterator[Path]:
    path = _tuning.location()
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not a file: set HIPATTN_TUNING_FILE to one")
    with suppress(OSError):  # Writing then fails too, and names the file.
        Path(os.path.realpath(path)).parent.mkdir(parents=True, exist_ok=True)
    try:
        yield path
    except OSError as error:
        raise OSError(f"{error}. HIPATTN_TUNING_FILE moves it.") from error
    except ValueError as error:
        raise saving.Refused(str(error)) from error
