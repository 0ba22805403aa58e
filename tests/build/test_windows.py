"""setup.py as on Windows, with compilers that only record their arguments. Each path has a space."""

import os
import shutil
import subprocess
import sys
import sysconfig
from functools import partial
from pathlib import Path

import pytest
import torch

from build_support import extension
from tests import PROJECT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-ins are shell scripts")
exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)

TORCH = Path(torch.__file__).parent
SITE = "Python 3/Lib/site-packages"
# The root of each SDK, its compilers and its device libraries.
SDKS = {
    "pip": (f"{SITE}/_rocm_sdk_devel", "lib/llvm/bin", "lib/llvm/amdgcn/bitcode"),
    "hip_sdk": ("Program Files/AMD/ROCm/7.1", "bin", "amdgcn/bitcode"),
}
STAND_IN = """#!/bin/sh
printf '%s\\n' "$PWD" "$0" "$@" >"$CALLS/$$"
for word; do
  [ "$last" = -o ] && : >"$word"
  case $word in /Fo*) : >"${word#/Fo}" ;; /OUT:*) : >"${word#/OUT:}" ;; esac
  last=$word
done
echo 19.44.35207
"""


class Machine:
    def __init__(self, root, sdk):
        self.root, self.project, self.sdk = root, root / "Jane Doe/hipattn", sdk
        for name in ("build_support", "csrc", "python", "setup.py", "pyproject.toml", "README.md"):
            self.project.mkdir(parents=True, exist_ok=True)
            (shutil.copy if "." in name else shutil.copytree)(PROJECT / name, self.project / name)
        self.link("Python 3/include", sysconfig.get_path("include"))
        self.link(f"{SITE}/torch/include", TORCH / "include")
        self.link(f"{SITE}/torch/utils/cpp_extension.py", TORCH / "utils/cpp_extension.py")
        self.install("Visual Studio", "cl", "cl.exe", "link.exe")
        libraries = ["c10", "torch", "torch_cpu", "torch_python", "sleef"]
        self.environ = {
            "PATH": f"{root}/Visual Studio:{os.environ['PATH']}",
            "VSCMD_ARG_TGT_ARCH": "x64",
            "CALLS": str(root / "calls"),
        }
        if sdk:
            home, compilers, bitcode = SDKS[sdk]
            self.install(home, "bin/hipcc.exe", f"{compilers}/clang++.exe", f"{compilers}/clang-cl.exe")
            self.install(home, "include/hip/hip_runtime.h", "lib/amdhip64.lib", f"{bitcode}/ocml.bc")
            # No real SDK of this machine has that release.
            version = "#define HIP_VERSION_MAJOR 7\n#define HIP_VERSION_MINOR 99\n"
            (root / home / "include/hip/hip_version.h").write_text(version)
            libraries += ["c10_hip", "torch_hip"]
            self.environ["HIPATTN_ROCM_ARCH"] = "gfx1151"
        if sdk == "hip_sdk":
            self.environ["HIP_PATH"] = f"{root / home}/"
        self.install(f"{SITE}/torch/lib", *(f"{name}.lib" for name in libraries))
        self.calls = self.build()

    def link(self, name, target):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).symlink_to(target)

    def install(self, folder, *names):
        for path in (self.root / folder / name for name in names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(STAND_IN)
            path.chmod(0o755)

    def build(self):
        log = self.root / "calls"
        shutil.rmtree(log, ignore_errors=True)
        log.mkdir()
        driver = [sys.executable, Path(__file__).with_name("as_windows.py"), self.root / "Python 3"]
        command = [*driver, "7.99.0" if self.sdk else "", "build_ext"]
        result = subprocess.run(command, cwd=self.project, env=self.environ, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-2000:] + result.stderr
        assert "Traceback" not in result.stderr
        return [Call(*path.read_text().splitlines()) for path in log.iterdir()]


class Call:
    def __init__(self, folder, program, *words):
        self.folder, self.program, self.words = Path(folder), Path(program).stem, list(words)
        self.source = self.folder / words[words.index("-c") + 1] if "-c" in words else None

    def paths(self, prefix):
        return [self.folder / word.removeprefix(prefix) for word in self.words if word.startswith(prefix)]

    def finds(self, prefix, name):
        return any((folder / name).is_file() for folder in self.paths(prefix))


def compiling(calls, suffix):
    """Without the probes."""
    return [c for c in calls if c.source and c.source.suffix == suffix and "probe" not in c.source.name]


@pytest.fixture(scope="module", params=[*SDKS, exhaustive(None, id="cpu")])
def machine(request, tmp_path_factory):
    return Machine(tmp_path_factory.mktemp("windows"), request.param)


def test_each_host_file_is_compiled_with_every_header_in_reach(machine):
    calls = compiling(machine.calls, ".cpp")
    assert sorted(call.source for call in calls) == sorted(
        extension.host_sources(machine.project / "csrc", "win32")
    )
    headers = (
        "Python.h torch/library.h torch/types.h host/common/checks.h hipattn/plan.h hipattn_build_config.h"
    )
    for call in calls:
        assert call.program == ("clang-cl" if machine.sdk else "cl")
        assert [name for name in headers.split() if not call.finds("-I", name)] == []


def test_each_device_file_is_compiled_by_clang_with_the_sdks_own_files(machine):
    calls = compiling(machine.calls, ".hip")
    assert len(calls) == (len(list(PROJECT.glob("csrc/hip/**/*.hip"))) if machine.sdk else 0)
    for call in calls:
        assert call.program == "clang++", "hipcc.exe passes a path with a space on as two words"
        unit = call.source.read_text().split('"')[1]
        headers = (unit, "hip/hip_runtime.h", "hipattn/types.h", "hipattn_build_config.h")
        assert [name for name in headers if not call.finds("-I", name)] == []
        assert call.paths("--hip-path=") == [machine.root / SDKS[machine.sdk][0]]
        assert call.finds("--rocm-device-lib-path=", "ocml.bc") or call.finds(
            "--rocm-path=", "amdgcn/bitcode/ocml.bc"
        )


def test_the_linker_gets_every_object_and_finds_every_library(machine):
    (link,) = (call for call in machine.calls if call.program == "link")
    objects = [Path(word) for word in link.words if word.endswith(".obj")]
    assert sorted(objects) == sorted(machine.project.rglob("*.obj"))
    assert len(objects) == len(compiling(machine.calls, ".cpp") + compiling(machine.calls, ".hip"))
    libraries = {word for word in link.words if word.endswith(".lib") and not word.startswith("/")}
    assert libraries >= ({"torch_hip.lib", "amdhip64.lib"} if machine.sdk else {"torch_cpu.lib"})
    assert [name for name in libraries if not link.finds("/LIBPATH:", name)] == []
    assert link.paths("/OUT:")[0].with_name("_built_against.txt").is_file()

    # Windows' limits, in a project whose path has 70 characters, with the version of a nightly torch.
    def length(text):
        text = str(text).replace(str(machine.project), "p" * 70)
        return len(text.replace(torch.__version__, "2.13.0a0+rocm7.14.0a20260822"))

    assert max(map(length, objects)) < 260
    assert length(subprocess.list2cmdline(link.words)) < 2**15


def test_clang_takes_every_flag_and_gives_all_objects_one_c_runtime(machine):
    clang = shutil.which("clang++-22") or pytest.skip("needs clang 22")
    drivers = {
        ".cpp": ["--driver-mode=cl", "-Werror=unknown-argument"],
        ".hip": ["--target=x86_64-pc-windows-msvc", "-nogpulib"],
    }
    for call in compiling(machine.calls, ".cpp")[:1] + compiling(machine.calls, ".hip")[:1]:
        flags = [word for word in call.words if word != str(call.source)]
        command = [clang, *drivers[call.source.suffix], "-###", *flags, "--", call.source]
        result = subprocess.run(command, cwd=call.folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert '"--dependent-lib=msvcrt"' in result.stderr
        assert ('"-target-cpu" "gfx1151"' in result.stderr) == (call.source.suffix == ".hip")


@pytest.mark.parametrize(
    "edited", ["include/hipattn/plan.h", exhaustive("torch/merge/ops.cpp"), exhaustive(None)]
)
@pytest.mark.parametrize("machine", ["pip"], indirect=True)
def test_host_files_are_compiled_again_only_after_an_edit(machine, edited):
    if edited:
        with (machine.project / "csrc" / edited).open("a") as file:
            file.write("// edited\n")
    assert len(compiling(machine.build(), ".cpp")) == (len(compiling(machine.calls, ".cpp")) if edited else 0)
