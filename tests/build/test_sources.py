"""The files that a build compiles, generates and ships."""

import os
import re
import subprocess
import sys
from functools import cache

import pytest
import torch

from build_support import BuildError, extension, recipe
from build_support.selection import Selection
from tests import PROJECT

GFX942 = Selection("rocm", ("gfx942",))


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


def configure(selection, csrc, folder, compiler="true", platform="linux", rocwmma_include=""):
    options = {"platform": platform, "rocwmma_include": rocwmma_include}
    return recipe.configure(
        selection, csrc, compiler=[compiler], header_dir=folder, log_dir=folder, **options
    )


@cache
def project_files_read_by(unit):
    command = ["c++", "-MM", "-MG", "-nostdinc", "-Icsrc", "-Icsrc/include", unit.relative_to(PROJECT)]
    words = subprocess.check_output(command, cwd=PROJECT, text=True).split()
    return {word: (PROJECT / word).read_text("utf-8") for word in words if word.startswith("csrc/")}


def test_the_header_of_a_rocm_build():
    selection = Selection("rocm", ("gfx90a:xnack-", "gfx90a:xnack+", "gfx1151"))
    assert macros(recipe.config_header(selection, selection.targets[:2])) == {
        "WITH_GPU": "1",
        "BACKEND": '"rocm"',
        "TARGETS": '"gfx90a:xnack-;gfx90a:xnack+;gfx1151"',
        "CPU_REASON": '""',
        "ROCWMMA_TARGETS": '"gfx90a:xnack-;gfx90a:xnack+"',
        "IS_ROCWMMA_TARGET": "(__gfx90a__ || __gfx90a__)",
    }


def test_the_header_of_a_cuda_build_has_no_macro_for_each_target():
    defined = macros(recipe.config_header(Selection("cuda", ("sm_80+PTX",)), ["sm_80+PTX"]))
    assert {name: value for name, value in defined.items() if "ROCWMMA" in name} == {
        "ROCWMMA_TARGETS": '"sm_80+PTX"',
        "IS_ROCWMMA_TARGET": "(0)",
    }


def test_the_header_of_a_cpu_build_quotes_its_reason():
    defined = macros(recipe.config_header(Selection("cpu", cpu_reason='no "GPU"'), []))
    assert (defined["WITH_GPU"], defined["ROCWMMA_TARGETS"]) == ("0", '""')
    assert defined["CPU_REASON"] == r'"no \"GPU\""'


def test_rocwmma_files_are_compiled_only_with_rocwmma(tmp_path):
    csrc = tmp_path / "rocwmma-checkout"
    write(csrc, {"hip/op/matrix.hip": "", "hip/op/op_rocwmma_f16.hip": ""})
    for compiler, names in (("false", ["matrix.hip"]), ("true", ["matrix.hip", "op_rocwmma_f16.hip"])):
        assert [path.name for path in configure(GFX942, csrc, tmp_path, compiler).kernels] == names


def test_the_rocwmma_variable_must_name_an_include_folder(tmp_path):
    with pytest.raises(BuildError, match="HIPATTN_ROCWMMA_INCLUDE"):
        configure(GFX942, tmp_path, tmp_path, rocwmma_include=str(tmp_path))
    write(tmp_path, {"rocwmma/rocwmma-version.hpp": ""})
    assert f"-I{tmp_path}" in configure(GFX942, tmp_path, tmp_path, rocwmma_include=str(tmp_path)).flags


def test_every_device_file_is_in_one_list_and_every_target_in_the_flags(tmp_path):
    device = configure(Selection("rocm", ("gfx90a:xnack-", "gfx1201")), PROJECT / "csrc", tmp_path)
    listed = [*device.runtime, *device.kernels]
    assert sorted(listed) == sorted(PROJECT.glob("csrc/hip/**/*.hip"))
    assert device.flags[-2:] == ["--offload-arch=gfx90a:xnack-", "--offload-arch=gfx1201"]


@pytest.mark.parametrize("selection", [GFX942, Selection("cuda", ("sm_90",))], ids=["rocm", "cuda"])
def test_windows_gets_no_posix_flag_or_library(selection, tmp_path):
    host, device, libraries = extension.extension_flags(selection.backend, "win32")
    device += configure(selection, tmp_path, tmp_path, platform="win32").flags
    assert all(flag.startswith("/") for flag in host)
    assert not [flag for flag in device if "PIC" in flag or "visibility" in flag]
    assert not libraries
    # CMake adds no flag of its own for the C runtime.
    assert {"-fms-runtime-lib=dll", "-Xcompiler=/MD"} & set(device)


def test_every_source_of_the_torch_layer_is_in_a_translation_unit():
    csrc = PROJECT / "csrc"
    units = "".join(unit.read_text() for unit in extension.host_sources(csrc, "linux"))
    sources = [path.relative_to(csrc).as_posix() for path in csrc.glob("torch/*/*.cpp")]
    assert sorted(re.findall(r'#include "(torch/.*\.cpp)"', units)) == sorted(sources)


def test_windows_gets_no_posix_source():
    unportable = re.compile(
        r"<(sys/\w+|unistd|dlfcn|pthread)\.h>|__attribute__|__builtin_|__u?int128|ssize_t"
    )

    def offenders(units):
        files = (item for unit in units for item in project_files_read_by(unit).items())
        return {name for name, text in files if unportable.search(text)}

    assert offenders(recipe.emulator_sources(PROJECT / "csrc", "linux"))
    assert not offenders(extension.host_sources(PROJECT / "csrc", "win32"))


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("iterator", r"\w*inserter|distance"),
        ("numeric", "accumulate|gcd|lcm|iota"),
        ("cmath", "isnan|isfinite|sqrt"),
    ],
)
def test_host_code_includes_what_only_libstdcxx_would_bring_along(header, names):
    for unit in extension.host_sources(PROJECT / "csrc", "win32"):
        text = "".join(project_files_read_by(unit).values())
        assert f"<{header}>" in text or not re.search(rf"std::({names})\b", text), unit


def test_a_device_unit_changes_with_the_headers_that_any_target_reads_and_no_others(hipcc, tmp_path):
    write(tmp_path, {"op.hip": '#ifdef __gfx942__\n#include "mfma.h"\n#endif\n', "mfma.h": ""})
    command = [hipcc, "--offload-arch=gfx1201", "--offload-arch=gfx942"]

    def is_rewritten_after(edits):
        write(tmp_path, edits)
        unit = extension.write_device_unit("rocm", command, tmp_path, tmp_path / "units", tmp_path / "op.hip")
        rewritten = unit.stat().st_mtime != 0
        os.utime(unit, (0, 0))
        return rewritten

    assert is_rewritten_after({})
    assert not is_rewritten_after({"other.h": "int other;"})
    assert is_rewritten_after({"mfma.h": "int edited;"})


def test_cmakes_recipe_needs_only_the_standard_library(tmp_path):
    command = [sys.executable, "-S", "-m", "build_support.for_cmake", "cpu", "", "linux", "", tmp_path]
    subprocess.run(command, cwd=PROJECT, check=True)
    assert "csrc/host/common/device.cpp" in (tmp_path / "recipe.cmake").read_text()
    assert macros((tmp_path / "generated" / recipe.CONFIG_HEADER).read_text())["WITH_GPU"] == "0"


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
