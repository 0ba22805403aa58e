"""The script that `run` starts. It runs a program as Python would, and patches torch when that imports it."""

import atexit
import builtins
import importlib
import io
import os
import pkgutil
import runpy
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_FOLDER = os.path.dirname(os.path.realpath(__file__))
_PACKAGES = os.path.abspath(os.path.join(__file__, "..", "..", ".."))


class _Patcher:
    """A finder of imports. A program may begin with either package, and each then brings in the other."""

    patch: Any = None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in ("torch", "hipattn"):
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        found = filter(None, (each.find_spec(name, path, target) for each in others))
        spec: Any = next(found, None) if name == "torch" else PathFinder.find_spec(name, [_PACKAGES])
        if spec is None:
            return None
        load = spec.loader.exec_module

        def load_and_patch(module: ModuleType) -> None:
            load(module)
            if name == "torch":
                importlib.import_module("hipattn")
            else:
                self.patch = module.patch().enable()

        spec.loader.exec_module = load_and_patch
        return spec  # type: ignore[no-any-return]

    def print_report(self) -> None:
        report = self.patch.report() if self.patch else "this process did not import torch"
        print(f"hipattn:\n{report}", file=sys.__stderr__)


def _put_first_on_path(folder: str) -> None:
    """In place of this script's folder, which `python -P` leaves out."""
    if sys.path[0] == _FOLDER:
        sys.path[0] = folder


if __name__ == "__main__":
    patcher = _Patcher()
    sys.meta_path.insert(0, patcher)
    # At exit, so that the report covers the threads that outlive the program's last line.
    atexit.register(patcher.print_report)
    _, kind, *sys.argv = sys.argv
    program = sys.argv[0]
    file = os.path.join(os.getcwd(), program)
    # runpy's public functions take `__main__` away at the last line, while threads may yet pickle from it.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    if kind == "module":
        _put_first_on_path(os.getcwd())
        runpy._run_module_as_main(program)  # type: ignore[attr-defined]
    elif pkgutil.get_importer(file):  # a folder or a zip file
        sys.path = [file, *(each for each in sys.path if each != _FOLDER)]
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    else:
        _put_first_on_path(os.path.dirname(os.path.realpath(file)))
        loader = SourceFileLoader("__main__", file)
        vars(main).update(__file__=file, __loader__=loader, __cached__=None)
        data = loader.get_data(file)
        exec(pkgutil.read_code(io.BytesIO(data)) or compile(data, file, "exec"), vars(main))
