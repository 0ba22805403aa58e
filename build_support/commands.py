"""The setuptools commands. torch is imported only to compile, so metadata and an sdist don't need it."""

import importlib.util
from pathlib import Path

from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import SetupError

from build_support import BuildError
from build_support.recipe import emulator_headers

EXTENSION_NAME = "hipattn._C"
CSRC = Path("csrc")


class BuildKernels(build_ext):
    """Describes the extension for the installed torch, and has torch's own command compile it."""

    def run(self) -> None:
        if importlib.util.find_spec("torch") is None:
            raise SetupError(
                "hipattn builds against the installed torch, and there is none. Install it first."
            )
        import torch

        from build_support.extension import prepare_extension
        from build_support.torch_command import torch_build_command

        try:
            extension, build_temp = prepare_extension(EXTENSION_NAME, CSRC, Path(self.build_temp))
        except BuildError as error:
            raise SetupError(str(error)) from None  # setuptools prints it without a traceback
        self.distribution.ext_modules = [extension]
        command = torch_build_command(self.distribution)
        command.inplace = self.inplace
        command.build_lib = self.build_lib
        command.ensure_finalized()
        # Only now: on Windows, finalizing adds a folder, and the include paths are relative to this one.
        command.build_temp = str(build_temp)
        command.run()
        # hipattn._extension reads this before it loads the extension.
        record = Path(command.get_ext_fullpath(EXTENSION_NAME)).with_name("_built_against.txt")
        record.write_text(f"{torch.__version__}\n")


class BuildPackage(build_py):
    """Adds the kernels' headers to the package, as hipattn/_csrc, for the emulator to compile."""

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        for header in emulator_headers(CSRC):
            copy = Path(self.build_lib, "hipattn/_csrc", header)
            self.mkpath(str(copy.parent))
            self.copy_file(str(CSRC / header), str(copy))
