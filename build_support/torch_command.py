"""torch's build_ext command, compiling in the order of the extension's sources."""

from typing import Any

from setuptools import Distribution, Extension
from setuptools.command.build_ext import build_ext


def torch_build_command(distribution: Distribution) -> build_ext:
    # Importing this module fixes where torch looks for ROCm and CUDA, so it waits until they are found.
    from torch.utils.cpp_extension import BuildExtension

    class InOrder(BuildExtension):
        def build_extension(self, ext: Extension) -> None:
            # setuptools sorts the sources by name, and ninja starts them in the order it is given.
            compile_sources = self.compiler.compile

            def compile_in_order(_sorted: list[str], **options: Any) -> Any:
                return compile_sources(ext.sources, **options)

            self.compiler.compile = compile_in_order
            super().build_extension(ext)

    return InOrder(distribution)
