"""`python -m hipattn run`: another program, under the patch."""

import atexit
import os
import runpy
import sys
from collections.abc import Sequence

import hipattn


def run(program: str, is_module: bool, arguments: Sequence[str]) -> int:
    """The program's `SystemExit`, or any other error of its own, passes through."""
    patch = hipattn.patch().enable()
    # At exit, so that the report covers the threads that outlive the program's last line.
    atexit.register(lambda: print(f"hipattn:\n{patch.report()}", file=sys.stderr))
    sys.argv = [program, *arguments]
    if is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
        return 0
    # Python put the working folder first for `-m hipattn`, where a script has its own.
    if sys.path[0] == os.getcwd():
        sys.path[0] = os.path.dirname(os.path.realpath(program))
    runpy.run_path(os.path.abspath(program), run_name="__main__")
    return 0
