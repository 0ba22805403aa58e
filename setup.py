"""The metadata is in pyproject.toml, and the build's logic in build_support."""

from setuptools import Extension, setup

from build_support.commands import EXTENSION_NAME, BuildKernels, BuildPackage

setup(
    # BuildKernels fills in the sources, which depend on the torch and the GPUs it finds.
    ext_modules=[Extension(EXTENSION_NAME, sources=[])],
    cmdclass={"build_ext": BuildKernels, "build_py": BuildPackage},
)
