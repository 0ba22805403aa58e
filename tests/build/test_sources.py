"""The files that a build compiles, generates and ships."""

import os
import re
import subprocess
import sys

import pytest
import torch
from setuptools import Distribution, Extension
from setuptools.command.build_ext import build_ext

from build_support import commands, extension, sources, torch_command
from build_support.flags import flags_for
from build_support.selection import Selection
from tests import PROJECT


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def macros(header):
    lines = [line.split(maxsplit=2) for line in header.splitlines() if line.startswith("#define")]
    return {name.removeprefix("HIPATTN_"): value for _, name, value in lines}


def run_setup(*arguments, **environ):
    command = [sys.executable, "setup.py", *arguments]
    return subprocess.run(command, cwd=PROJECT, env=os.environ | environ, capture_output=True, text=True)


def test_the_header_of_a_rocm_build():
    selection = Selection("rocm", ("gfx90a:xnack-", "gfx90a:xnack+", "gfx1151"))
    assert macros(sources.config_header(selection, selection.targets[:2])) == {
        "WITH_GPU": "1",
        "BACKEND": '"rocm"',
        "TARGETS": '"gfx90a:xnack-;gfx90a:xnack+;gfx1151"',
        "CPU_REASON": '""',
        "WITH_ROCWMMA": "1",
        "ROCWMMA_TARGETS": '"gfx90a:xnack-;gfx90a:xnack+"',
        "ROCWMMA_gfx90a": "1",
    }


def test_the_header_of_a_cuda_build_has_no_macro_for_each_target():
    defined = macros(sources.config_header(Selection("cuda", ("sm_80+PTX",)), ["sm_80+PTX"]))
    assert {name: value for name, value in defined.items() if "ROCWMMA" in name} == {
        "WITH_ROCWMMA": "1",
        "ROCWMMA_TARGETS": '"sm_80+PTX"',
    }


def test_the_header_of_a_cpu_build_quotes_its_reason():
    defined = macros(sources.config_header(Selection("cpu", cpu_reason='no "GPU"'), []))
    assert (defined["WITH_GPU"], defined["WITH_ROCWMMA"]) == ("0", "0")
    assert defined["CPU_REASON"] == r'"no \"GPU\""'


def test_rocwmma_files_are_compiled_only_with_rocwmma(tmp_path):
    csrc = tmp_path / "rocwmma-checkout"
    write(csrc, {"hip/op/matrix.hip": "", "hip/op/op_rocwmma_f16.hip": ""})
    assert [path.name for path in sources.device_sources(csrc, with_rocwmma=False)] == ["matrix.hip"]
    assert len(sources.device_sources(csrc, with_rocwmma=True)) == 2


def test_a_build_for_scalar_targets_has_no_alternative_tiles():
    csrc = PROJECT / "csrc"
    for targets in (["gfx1030"], ["gfx908:xnack-", "gfx1250"], ["gfx110"]):
        assert not sources.has_matrix_target(csrc, targets)
    for targets in (["gfx1030", "gfx1151"], ["gfx90a:xnack-"], ["sm_80+PTX"]):
        assert sources.has_matrix_target(csrc, targets)
    left_out = set(sources.device_sources(csrc, True)) - set(sources.device_sources(csrc, True, False))
    assert left_out == set((csrc / "hip/alternatives").iterdir())


def test_windows_gets_no_posix_source_flag_or_library():
    flags = flags_for("win32")
    assert all(flag.startswith("/") for flag in flags.host)
    assert not [flag for flag in (*flags.hipcc, *flags.nvcc) if "PIC" in flag or "visibility" in flag]
    assert not flags.libraries

    csrc = PROJECT / "csrc"
    unportable = re.compile(
        r"<(sys/\w+|unistd|dlfcn|pthread)\.h>|__attribute__|__builtin_|__u?int128|ssize_t"
    )

    def offenders(platform):
        units = sources.host_sources(csrc, platform)
        files = {file for unit in units for file in sources.included_files(unit, [csrc, csrc / "include"])}
        return [file.name for file in files if unportable.search(file.read_text(encoding="utf-8"))]

    assert offenders("linux")
    assert offenders("win32") == []


def test_ninja_runs_where_the_include_paths_start_on_windows_too(tmp_path, monkeypatch):
    class AsOnWindows(build_ext):
        def finalize_options(self):
            super().finalize_options()
            self.build_temp = os.path.join(self.build_temp, "Release")

        def run(self):
            folders.append(self.build_temp)

    folders = []
    prepared = Extension("_C", []), tmp_path / "objects"
    monkeypatch.setattr(extension, "prepare_extension", lambda *args: prepared)
    monkeypatch.setattr(torch_command, "torch_build_command", AsOnWindows)
    command = commands.BuildKernels(Distribution())
    command.build_lib = str(tmp_path)
    command.ensure_finalized()
    (tmp_path / "hipattn").mkdir()
    command.run()
    assert folders == [str(tmp_path / "objects")]


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("iterator", r"\w*inserter|distance"),
        ("numeric", "accumulate|gcd|lcm|iota"),
        ("cmath", "isnan|isfinite|sqrt"),
    ],
)
def test_host_code_includes_what_only_libstdcxx_would_bring_along(header, names):
    csrc = PROJECT / "csrc"
    for unit in sources.host_sources(csrc, "win32"):
        text = "".join(
            file.read_text("utf-8") for file in sources.included_files(unit, [csrc, csrc / "include"])
        )
        assert f"<{header}>" in text or not re.search(rf"std::({names})\b", text), unit


def test_a_device_unit_changes_with_the_headers_it_may_read_and_no_others(tmp_path):
    write(
        tmp_path,
        {
            "hip/op.hip": '#include "hip/body.h"\n#include <cstdint>\n',
            "hip/body.h": '#ifdef __gfx942__\n#  include "mfma.h"\n#endif\n',
            "hip/mfma.h": '#include "hip/body.h"\n',
        },
    )
    unit = tmp_path / "generated/op.hip"

    def is_rewritten_after(edits):
        write(tmp_path, edits)
        sources.write_device_unit(tmp_path / "hip/op.hip", tmp_path, [tmp_path], unit)
        rewritten = unit.stat().st_mtime != 0
        os.utime(unit, (0, 0))
        return rewritten

    assert is_rewritten_after({})
    assert not is_rewritten_after({"hip/other.h": "int other;"})
    assert is_rewritten_after({"hip/mfma.h": "int edited;"})


def test_the_package_ships_the_emulators_headers_and_its_type_marker(tmp_path):
    result = run_setup("build_py", "--build-lib", str(tmp_path))
    assert result.returncode == 0, result.stderr
    package = tmp_path / "hipattn"
    for name in ("py.typed", "_csrc/hip/arch/entry.h", "_csrc/emulator/device/hip/hip_runtime.h"):
        assert (package / name).is_file()
    assert not (package / "_csrc/torch").exists()


@pytest.mark.skipif(torch.version.hip is not None, reason="needs a torch that is not a ROCm build")
def test_setup_reports_a_mistake_in_one_line_and_builds_nothing(tmp_path):
    folders = ("--build-lib", str(tmp_path / "lib"), "--build-temp", str(tmp_path / "temp"))
    result = run_setup("build_ext", *folders, PYTORCH_ROCM_ARCH="gfx942")
    assert result.returncode != 0
    assert result.stderr.splitlines()[-1].startswith("error: PYTORCH_ROCM_ARCH is 'gfx942'")
    assert not list(tmp_path.iterdir())
