"""Finding ROCm, CUDA and rocWMMA, on made-up installations."""

import os
import sys

import pytest

from build_support import BuildError, extension, offload_jobs, recipe, toolkits

ROCM_FILES = ("bin/hipcc", "include/hip/hip_runtime.h")
CUDA_FILES = ("bin/nvcc", "include/cuda_runtime.h")


def install(root, *files):
    for file in files:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).touch(mode=0o755)
    return root


def install_hip(root, major, minor, *files):
    install(root, *ROCM_FILES, *files)
    text = (
        f"#define HIP_VERSION_MAJOR {major}\n#define HIP_VERSION_MINOR {minor}\n#define HIP_VERSION_PATCH 9\n"
    )
    (root / "include/hip/hip_version.h").write_text(text)
    return root


def find_rocm(environ):
    return toolkits.find_rocm(environ, "7.1.25424-4179531dcd")


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(toolkits, "SYSTEM_ROCM", tmp_path / "system")
    monkeypatch.setattr(toolkits, "SYSTEM_CUDA", tmp_path / "system")
    # A ROCm torch has imported the real SDK, which the import system would find first.
    monkeypatch.setattr(toolkits, "_PIP_SDK_PACKAGES", ("made_up_sdk_devel", "made_up_sdk_core"))
    (tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site")


def test_rocm_is_taken_from_the_variables_then_pip_then_path_then_the_system(tmp_path):
    environ = {"PATH": str(tmp_path / "on_path/bin")}
    for folder in ("system", "on_path", "site/made_up_sdk_core", "site/made_up_sdk_devel"):
        root = install(tmp_path / folder, *ROCM_FILES)
        sys.path_importer_cache.pop(str(tmp_path / "site"), None)
        assert find_rocm(environ).compiler == root / "bin/hipcc"
    for variable in ("ROCM_PATH", "ROCM_HOME"):
        environ[variable] = str(install(tmp_path / variable, *ROCM_FILES))
        assert find_rocm(environ).root == tmp_path / variable


def test_a_pip_sdk_with_only_the_runtime_gives_way_to_the_system(tmp_path):
    install(tmp_path / "site/made_up_sdk_core", "lib/libamdhip64.so.7")
    system = install(tmp_path / "system", *ROCM_FILES, "lib/libamdhip64.so", "lib/libamdhip64.so.6")
    toolkit = find_rocm({})
    assert (toolkit.root, toolkit.flags, toolkit.library("amdhip64")) == (system, (), "amdhip64")


def test_the_pip_sdks_layout_is_passed_to_the_compiler_and_linker(tmp_path):
    files = ("lib/libamdhip64.so.7", "lib/llvm/amdgcn/bitcode/ocml.bc")
    root = install(tmp_path / "site/made_up_sdk_core", *ROCM_FILES, *files)
    toolkit = find_rocm({})
    assert toolkit.flags == (f"--rocm-device-lib-path={root}/lib/llvm/amdgcn/bitcode",)
    assert toolkit.library("amdhip64") == ":libamdhip64.so.7"


def test_no_hip_compiler_is_an_error():
    with pytest.raises(BuildError, match=r"no HIP compiler.*ROCM_HOME"):
        find_rocm({})


def test_a_wrong_rocm_home_is_reported_not_passed_over(tmp_path):
    install(tmp_path / "system", *ROCM_FILES)
    with pytest.raises(BuildError, match="mistyped"):
        find_rocm({"ROCM_HOME": str(tmp_path / "mistyped")})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("release", [(6, 4), (7, 0), (7, 13)])
def test_the_sdk_of_torchs_release_wins_over_the_one_in_a_shells_profile(release, tmp_path):
    system = install_hip(tmp_path / "system", *release)
    own = install_hip(tmp_path / "site/made_up_sdk_core", 7, 1)
    assert find_rocm({"ROCM_PATH": str(system), "PATH": str(system / "bin")}).root == own


def test_another_major_release_is_refused_and_a_minor_one_gets_a_warning(tmp_path):
    old = install_hip(tmp_path / "system", 6, 4)
    with pytest.raises(BuildError, match=r"built with HIP 7\.1.*system has HIP 6\.4"):
        find_rocm({})
    near = install_hip(tmp_path / "site/made_up_sdk_core", 7, 0)
    sys.path_importer_cache.pop(str(tmp_path / "site"), None)
    with pytest.warns(UserWarning, match=r"has HIP 7\.0"):
        assert find_rocm({}).root == near
    with pytest.raises(BuildError, match=r"system has HIP 6\.4"):
        find_rocm({"ROCM_HOME": str(old)})


def test_no_variable_leads_the_compiler_into_another_sdk(tmp_path):
    names = ("ROCM_PATH", "HIP_PATH", "HIP_CLANG_PATH", "HIP_DEVICE_LIB_PATH", "DEVICE_LIB_PATH")
    environ = dict.fromkeys(names, "/opt/old")
    distribution = install_hip(tmp_path / "usr", 7, 1)
    toolkits.keep_to_rocm(distribution, environ)
    assert environ["HIP_CLANG_PATH"] == environ["DEVICE_LIB_PATH"] == "/opt/old"
    sdk = install_hip(tmp_path / "sdk", 7, 1, "lib/llvm/bin/clang++", "lib/llvm/amdgcn/bitcode/ocml.bc")
    toolkits.keep_to_rocm(sdk, environ)
    assert environ == dict.fromkeys(("ROCM_HOME", "ROCM_PATH", "HIP_PATH"), str(sdk))


@pytest.mark.parametrize("compiler", ["bin/amdclang++", "lib/llvm/bin/amdclang++"])
def test_an_sdk_without_hipcc_compiles_with_amdclang(compiler, tmp_path, monkeypatch):
    root = install(tmp_path / "system", compiler, "include/hip/hip_runtime.h")
    toolkit = find_rocm({})
    assert toolkit.flags == (f"--rocm-path={root}", f"--hip-path={root}")
    monkeypatch.setattr(os, "environ", {})
    extension._name_device_compiler(toolkit, [])
    assert os.environ == {"PYTORCH_NVCC": str(root / compiler)}


def test_spare_cores_compile_a_files_targets_side_by_side(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 192)
    assert [
        offload_jobs.for_each_file(9, 30, env) for env in ({}, {"MAX_JOBS": "64"}, {"MAX_JOBS": "2"})
    ] == [9, 2, 1]
    assert offload_jobs.flags(["true"], 9, tmp_path) == ["-parallel-jobs=9"]
    assert offload_jobs.flags(["false"], 9, tmp_path) == []


def test_a_wrapper_for_nvcc_does_not_hide_the_toolkit(tmp_path):
    environ = {"PATH": str(install(tmp_path / "local", "bin/nvcc") / "bin")}
    assert toolkits.find_cuda(environ).root == tmp_path / "local"
    system = install(tmp_path / "system", *CUDA_FILES)
    assert toolkits.find_cuda(environ).root == system


def test_a_torch_for_cuda_11_is_refused():
    with pytest.raises(BuildError, match=r"CUDA 11\.8, but hipattn needs CUDA 12"):
        toolkits.find_cuda({}, "11.8")


def test_no_nvcc_is_an_error():
    with pytest.raises(BuildError, match=r"bin/nvcc is not in.*CUDA_HOME"):
        toolkits.find_cuda({})


def test_rocwmma_is_kept_for_the_targets_that_compile_the_probe(tmp_path):
    compiler = ["sh", "-c", 'case $1 in *gfx1151) echo unsupported; exit 1;; esac; test -f "$3"', "hipcc"]
    targets = ["gfx90a:xnack-", "gfx1151", "gfx1201"]
    assert recipe.probe_rocwmma(compiler, targets, tmp_path) == ["gfx90a:xnack-", "gfx1201"]
    assert (tmp_path / "gfx1151.log").read_text() == "unsupported\n"
