"""What torch.utils.cpp_extension needs on Windows, beyond the flags."""

import hashlib
import os
import sysconfig
from collections.abc import MutableMapping
from pathlib import Path

from setuptools import Extension

from build_support.recipe import CONFIG_HEADER
from build_support.toolkits import Toolkit


def accept_developer_prompt(environ: MutableMapping[str, str]) -> None:
    """torch refuses to build in Visual Studio's prompt, unless setuptools is told to use its compiler."""
    if "VSCMD_ARG_TGT_ARCH" in environ:
        environ.setdefault("DISTUTILS_USE_SDK", "1")


def use_clang_cl(toolkit: Toolkit, environ: MutableMapping[str, str]) -> None:
    """It built AMD's torch. cl would import constructors of torch's errors that older builds don't export."""
    # By name, because older torches don't quote the compiler's path.
    environ["PATH"] = os.pathsep.join([str(toolkit.compiler.parent), environ["PATH"]])
    environ.setdefault("CXX", "clang-cl.exe")
    # torch would run it with no arguments, and print its failure as a traceback.
    environ.setdefault("TORCH_DONT_CHECK_COMPILER_ABI", "1")


def take_include_flags(extension: Extension) -> list[str]:
    """On ROCm, torch turns each space in an include folder into a backslash. It leaves flags whole."""
    folders = [*extension.include_dirs, sysconfig.get_path("include")]
    extension.include_dirs = []
    return [f"-I{folder}" for folder in folders]


def sources_flag(csrc: Path, generated: Path) -> str:
    """On ROCm, torch tracks no headers for the host's files. ninja compiles them again when this changes."""
    files = [generated / CONFIG_HEADER, *sorted(csrc.rglob("*.h")), *sorted(csrc.glob("torch/*/*.cpp"))]
    return f"-DHIPATTN_SOURCES={hashlib.sha256(b''.join(map(Path.read_bytes, files))).hexdigest()}"
