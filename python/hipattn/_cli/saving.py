"""Changes a user's file so that a kill, a full disk or a second process loses nothing of it."""

import errno
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock


class Refused(Exception):
    """A file is not what the command takes it for."""


def is_stream(path: Path) -> bool:
    """Such as /dev/stdout, which can't be replaced, even where the shell has sent it to a file."""
    with suppress(OSError):
        if os.path.samestat(path.stat(), os.fstat(1)):
            return True
    return path.is_char_device() or path.is_fifo()


def contents(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() and not is_stream(path) else b""


def require_distinct(first: Path, second: Path, options: str) -> None:
    both_exist = first.exists() and second.exists()
    if os.path.realpath(first) == os.path.realpath(second) or (both_exist and first.samefile(second)):
        raise Refused(f"{options} both name {os.path.realpath(first)}. Give each a file of its own.")


def require_writable(path: Path) -> None:
    if not is_stream(path):
        with _draft(path) as (draft, _):
            draft.touch(exist_ok=False)


def replace(path: Path, new_contents: Callable[[], bytes]) -> None:
    """For a file that is read, changed and written back. No other process saves it in between."""
    if is_stream(path):
        write(path, new_contents())
        return
    # A file that is refused gets no lock file beside it.
    require_writable(path)
    new_contents()
    final = path.resolve()
    with FileLock(final.with_name(f".{final.name}.lock"), mode=0o666):
        write(path, new_contents())


def write(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one."""
    if is_stream(path):
        sys.stdout.flush()
        with path.open("ab") as stream:
            stream.write(data)
        return
    with _draft(path) as (draft, final):
        with draft.open("xb") as file:
            if final.exists():
                shutil.copymode(final, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(final)


@contextmanager
def _draft(path: Path) -> Iterator[tuple[Path, Path]]:
    """Yields a new name beside the file, and the file's own, past any link."""
    final = Path(os.path.realpath(path))
    draft = final.parent / f".{final.name}.{uuid.uuid4().hex}"
    try:
        if os.path.lexists(final) and not final.is_file():
            raise OSError(errno.EINVAL, "it is not a file")
        if final.exists() and not os.access(final, os.W_OK):
            raise OSError(errno.EACCES, "it is read-only")
        try:
            yield draft, final
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(f"can't write {final}: {error.strerror}") from error
