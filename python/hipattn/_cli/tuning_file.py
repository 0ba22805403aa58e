"""Writes the file of tuned choices. Its place and format are csrc/host/tuning_file.cpp's."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hipattn import _C


def location() -> Path:
    if path := _C.tuning_file_path():
        return Path(os.fsdecode(path))
    raise OSError("there is no home folder for the file of tuned choices: set HIPATTN_TUNING_FILE")


def describe(place: int | None) -> str:
    choices, problem = _C.read_tuning(place)
    if problem:
        return os.fsdecode(problem)
    if choices is None:
        return "not tuned"
    listed = " ".join(f"{choice}={candidate}" for choice, candidate in choices.items())
    return f"tuned in {location()}: {listed or 'the defaults won'}"


def require_writable() -> None:
    with _draft() as (draft, _):
        draft.touch()


def save(place: int | None, choices: dict[str, str]) -> None:
    """A reader sees the old file or the new one, even if this is interrupted."""
    with _draft() as (draft, final):
        with draft.open("xb") as file:
            file.write(_C.tuning_file_with(place, choices))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(final)
    _C.forget_saved_tuning()


@contextmanager
def _draft() -> Iterator[tuple[Path, Path]]:
    """A new name beside the file, and the file's own, past any link."""
    final = Path(os.path.realpath(location()))
    if final.exists() and not final.is_file():
        raise OSError(f"{final} is not a file: set HIPATTN_TUNING_FILE to one")
    draft = final.with_name(f".{final.name}.{uuid.uuid4().hex}")
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft, final
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(f"can't write {final} ({error.strerror}): HIPATTN_TUNING_FILE moves it") from error
