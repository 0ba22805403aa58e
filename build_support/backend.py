"""setuptools' build backend, made to see the user's own torch from inside pip's isolated environment.

Listing torch as a build requirement would download another torch, and build against that one.
"""

import importlib.util
import os
import site
import sys
from collections.abc import Mapping
from typing import Any

from setuptools.build_meta import (  # noqa: F401  (pip calls these hooks)
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

from build_support import BuildError
from build_support.targets import amd_variable


def _torch_is_visible() -> bool:
    return importlib.util.find_spec("torch") is not None


def _expose_installed_packages() -> None:
    """Put the interpreter's own packages behind those of the build environment."""
    if _torch_is_visible():
        return
    # pip turns the user site off. It applies wherever the base interpreter's packages do, ahead of them.
    shared_site = site.getsitepackages([sys.base_prefix])
    folders = site.getsitepackages()
    if shared_site[0] in folders:
        folders.insert(folders.index(shared_site[0]), site.getusersitepackages())
    for folder in folders:
        site.addsitedir(folder)


def _runs_in_the_users_environment(environ: Mapping[str, str]) -> bool:
    """pip runs the user's interpreter. uv and others make a new environment, with no trace of the user's."""
    return "PIP_BUILD_TRACKER" in environ and "pip-build-env" not in sys.prefix


def torch_requirement(has_torch: bool, environ: Mapping[str, str]) -> list[str]:
    if has_torch:
        return []
    if not _runs_in_the_users_environment(environ):
        raise BuildError(
            "hipattn must be built against the torch that it will run with, and this build can't see one. "
            "Install torch, then turn build isolation off. With uv:\n"
            "    uv pip install setuptools ninja\n"
            "    uv pip install --no-build-isolation .\n"
            "pip takes the same options, and `python -m build` takes --no-isolation."
        )
    if environ.get(variable := amd_variable(environ), "").strip():
        raise BuildError(
            f"{variable} is set, but the build can't see a torch, and the one pip would download is "
            "not a ROCm build. Install a ROCm torch, then run: pip install --no-build-isolation ."
        )
    return ["torch>=2.7"]


def get_requires_for_build_wheel(config_settings: Mapping[str, Any] | None = None) -> list[str]:
    return torch_requirement(_torch_is_visible(), os.environ)


get_requires_for_build_editable = get_requires_for_build_wheel

_expose_installed_packages()
