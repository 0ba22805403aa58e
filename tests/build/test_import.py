"""Importing hipattn where its extension can't work gives a message that says how to rebuild."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hipattn


@pytest.fixture
def package(tmp_path):
    """A copy of the package without its extension."""
    left_out = shutil.ignore_patterns("*.so", "*.pyd", "_csrc")
    return shutil.copytree(Path(hipattn.__file__).parent, tmp_path / "hipattn", ignore=left_out)


def import_error(package):
    command = [sys.executable, "-c", "import hipattn"]
    stderr = subprocess.run(command, cwd=package.parent, capture_output=True, text=True).stderr
    assert "pip install --force-reinstall" in stderr
    assert "undefined symbol" not in stderr
    return stderr


def test_another_version_of_torch(package):
    record = package / "_built_against.txt"
    assert record.read_text().strip() == torch.__version__
    record.write_text("2.7.0+rocm6.3\n")
    assert f"against torch 2.7.0+rocm6.3, but this is torch {torch.__version__}" in import_error(package)


@pytest.mark.skipif(sys.platform != "linux", reason="builds an ELF library")
def test_another_build_of_the_same_version(package):
    source = "extern int not_in_torch; int PyInit__C() { return not_in_torch; }"
    command = ["c++", "-x", "c", "-", "-shared", "-fPIC", "-o", package / "_C.so"]
    subprocess.run(command, input=source, text=True, check=True)
    assert "another build of torch" in import_error(package)


def test_no_extension(package):
    assert "is not built for this Python" in import_error(package)
