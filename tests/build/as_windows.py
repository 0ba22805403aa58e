"""Runs setup.py through the Windows branches of hipattn, torch and setuptools.

python as_windows.py PYTHON_FOLDER HIP_VERSION ARGUMENT...
"""

import codecs
import importlib
import os
import runpy
import shutil
import sys
import sysconfig
from types import SimpleNamespace
from unittest import mock

import setuptools.command.build_ext  # noqa: F401
import torch

python, hip = sys.argv.pop(1), sys.argv.pop(1)
sys.path[:0] = [os.getcwd(), f"{python}/Lib/site-packages"]

torch.version.hip, torch.version.cuda = hip or None, None
torch.cuda._is_compiled = lambda: bool(hip)
torch.cuda.is_available = lambda: False

which, get_path = shutil.which, sysconfig.get_path
shutil.which = mock.patch("sys.platform", "linux")(which)
sysconfig.get_path = lambda name, **how: f"{python}/include" if name == "include" else get_path(name, **how)
sysconfig.get_platform = lambda: "win-amd64"
importlib.import_module("distutils.sysconfig").get_python_inc = lambda **_: f"{python}/include"
codecs.register(lambda name: codecs.lookup("cp437") if name == "oem" else None)
# pathlib can't work with another os.name, so only the modules that choose a compiler see it.
for function in ("command.build_ext.build_ext", "ccompiler.new_compiler"):
    module, name = f"distutils.{function}".rsplit(".", 1)
    owner = sys.modules[getattr(importlib.import_module(module), name).__module__]
    owner.os = SimpleNamespace(**vars(os) | {"name": "nt"})
sys.platform = "win32"

# torch finds its own files by the path of this module, as it imports it.
sys.modules["torch.utils"].__path__.insert(0, f"{python}/Lib/site-packages/torch/utils")
runpy.run_path("setup.py", run_name="__main__")
