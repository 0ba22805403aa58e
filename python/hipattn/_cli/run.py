"""`python -m hipattn run`: another program, under the patch."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path


def run(program: str, is_module: bool, arguments: Sequence[str]) -> int:
    """Starts Python anew, as this one has loaded torch before the program could set its variables."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if getattr(sys.stdout, "write_through", False):
        flags.append("-u")
    launcher = str(Path(__file__).with_name("launcher.py"))
    command = [sys.executable, *flags, launcher, "module" if is_module else "path", program, *arguments]
    # On Windows, exec returns to the shell at once.
    return subprocess.call(command) if os.name == "nt" else os.execv(sys.executable, command)
