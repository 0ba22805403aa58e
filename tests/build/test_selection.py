"""Which back end and targets a build gets, for each kind of torch."""

import pytest

from build_support import BuildError
from build_support.backend import torch_requirement
from build_support.selection import InstalledTorch, select, select_exactly
from build_support.targets import target_flags


def torch_with(kind, *gpus):
    return InstalledTorch("2.13.0", kind, lambda: list(gpus))


@pytest.mark.parametrize(
    ("listed", "targets"),
    [
        ("gfx942", ("gfx942",)),
        ("gfx942; gfx1201;", ("gfx942", "gfx1201")),
        (" gfx1100,gfx1151 gfx1100", ("gfx1100", "gfx1151")),
        ("gfx90a:xnack-;gfx942:sramecc+:xnack+", ("gfx90a:xnack-", "gfx942:sramecc+:xnack+")),
        ("gfx908;gfx1031;gfx1250", ("gfx908", "gfx1031", "gfx1250")),
    ],
)
def test_rocm_builds_the_listed_targets(listed, targets):
    selection = select(torch_with("rocm", "gfx1030", targets[0]), {"PYTORCH_ROCM_ARCH": listed})
    assert (selection.backend, selection.targets) == ("rocm", targets)


PRESET = "gfx90a;gfx942;gfx950;gfx1100;gfx1101;gfx1200;gfx1201;gfx1150;gfx1151"


@pytest.mark.parametrize(
    ("environ", "gpus", "targets"),
    [
        ({"PYTORCH_ROCM_ARCH": PRESET}, ["gfx942:sramecc+:xnack-"], "gfx942"),
        ({"PYTORCH_ROCM_ARCH": PRESET}, ["gfx1030"], "gfx1030"),
        ({"PYTORCH_ROCM_ARCH": PRESET}, [], PRESET),
        ({"PYTORCH_ROCM_ARCH": "gfx90a;gfx942"}, ["gfx1201"], "gfx90a;gfx942;gfx1201"),
        ({"PYTORCH_ROCM_ARCH": "gfx908", "HIPATTN_ROCM_ARCH": PRESET}, ["gfx1030"], PRESET),
    ],
)
def test_a_containers_preset_gives_way_to_the_gpus_present(environ, gpus, targets):
    assert ";".join(select(torch_with("rocm", *gpus), environ).targets) == targets


@pytest.mark.parametrize("listed", ["", " ; ", "native"])
def test_rocm_falls_back_on_the_gpus_present(listed):
    torch = torch_with("rocm", "gfx942:sramecc+:xnack-", "gfx1151", "gfx942:sramecc+:xnack-")
    assert select(torch, {"PYTORCH_ROCM_ARCH": listed}).targets == ("gfx1151", "gfx942")


def test_rocm_with_no_list_and_no_gpu_says_what_to_set():
    with pytest.raises(BuildError, match=r"sees no GPU\. Set PYTORCH_ROCM_ARCH"):
        select(torch_with("rocm"), {})


@pytest.mark.parametrize("entry", ["942", "sm_90", "gfx11", "gfx110X", "gfx90a:xnack", "gfx11-generic"])
def test_a_malformed_amd_target_is_named(entry):
    with pytest.raises(BuildError, match=f"PYTORCH_ROCM_ARCH holds '{entry}'"):
        select(torch_with("rocm"), {"PYTORCH_ROCM_ARCH": f"gfx942;{entry}"})


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_amd_targets_with_another_torch_are_an_error(kind):
    with pytest.raises(BuildError, match=f"PYTORCH_ROCM_ARCH is 'gfx942'.* {kind.upper()} build"):
        select(torch_with(kind, "sm_90"), {"PYTORCH_ROCM_ARCH": "gfx942"})


@pytest.mark.parametrize(
    ("listed", "targets"),
    [
        ("9.0a", ("sm_90",)),
        ("9.0 8.0+PTX;", ("sm_80+PTX", "sm_90")),
        ("sm_120,8.6,8.6+PTX", ("sm_86+PTX", "sm_120")),
        ("Ampere", ("sm_80", "sm_86+PTX")),
        ("native", ("sm_89",)),
        ("", ("sm_89",)),
    ],
)
def test_cuda_builds_the_listed_targets_or_the_supported_gpus(listed, targets):
    selection = select(torch_with("cuda", "sm_75", "sm_89"), {"TORCH_CUDA_ARCH_LIST": listed})
    assert (selection.backend, selection.targets) == ("cuda", targets)


def test_hopper_gets_its_own_instructions_but_portable_ptx():
    assert [flag for target in ("sm_80", "sm_90+PTX") for flag in target_flags(target)] == [
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_90a,code=sm_90a",
        "-gencode=arch=compute_90,code=compute_90",
    ]


@pytest.mark.parametrize("entry", ["7.5", "sm_70", "Turing", "90", "gfx942"])
def test_an_old_or_malformed_nvidia_target_is_named(entry):
    with pytest.raises(BuildError, match=rf"TORCH_CUDA_ARCH_LIST holds '{entry}'.*8\.0"):
        select(torch_with("cuda"), {"TORCH_CUDA_ARCH_LIST": f"9.0;{entry}"})


def test_only_old_nvidia_gpus_are_an_error():
    with pytest.raises(BuildError, match="sm_75, but hipattn needs sm_80"):
        select(torch_with("cuda", "sm_70", "sm_75"), {})


@pytest.mark.parametrize(
    ("kind", "environ", "reason"),
    [
        ("cpu", {}, "CPU-only"),
        ("cpu", {"PYTORCH_ROCM_ARCH": "", "TORCH_CUDA_ARCH_LIST": "9.0"}, "CPU-only"),
        ("cuda", {}, "no GPU, and TORCH_CUDA_ARCH_LIST"),
    ],
)
def test_a_build_with_no_gpu_code_says_why(kind, environ, reason):
    selection = select(torch_with(kind), environ)
    assert (selection.backend, selection.targets) == ("cpu", ())
    assert reason in selection.cpu_reason


def test_cmake_builds_exactly_the_listed_targets():
    assert select_exactly("rocm", "gfx942, gfx90a:xnack-").targets == ("gfx942", "gfx90a:xnack-")
    assert select_exactly("cuda", "sm_80+PTX;sm_90").targets == ("sm_80+PTX", "sm_90")


@pytest.mark.parametrize(
    ("kind", "listed", "message"),
    [
        ("hip", "gfx942", "must be cpu, rocm or cuda, but is 'hip'"),
        ("cpu", "gfx942", "must be rocm or cuda, but it is cpu"),
        ("rocm", "", "Set HIPATTN_TARGETS"),
        ("rocm", "sm_90", "HIPATTN_TARGETS holds 'sm_90'"),
        ("cuda", "sm_75", "HIPATTN_TARGETS holds 'sm_75'"),
    ],
)
def test_a_mistake_in_cmakes_variables_is_named(kind, listed, message):
    with pytest.raises(BuildError, match=message):
        select_exactly(kind, listed)


def test_pip_downloads_a_torch_only_when_there_is_none_and_rocm_is_not_wanted():
    assert torch_requirement(True, {"PYTORCH_ROCM_ARCH": "gfx942"}) == []
    under_pip = {"PIP_BUILD_TRACKER": "folder"}
    assert torch_requirement(False, under_pip) == ["torch>=2.7"]
    with pytest.raises(BuildError, match=r"ROCm torch.*--no-build-isolation"):
        torch_requirement(False, under_pip | {"PYTORCH_ROCM_ARCH": "gfx942"})


def test_an_installer_that_hides_the_users_torch_is_told_what_to_run():
    with pytest.raises(BuildError, match="uv pip install --no-build-isolation"):
        torch_requirement(False, {})


@pytest.mark.filterwarnings("error")
def test_an_old_torch_is_refused_and_a_new_one_gets_a_warning():
    for version in ("2.7.0a0+git1234", "2.10.0", "2.14.1+rocm7.2"):
        assert select(InstalledTorch(version, "cpu", list), {}).backend == "cpu"
    with pytest.raises(BuildError, match=r"2\.7 to 2\.14, but this is torch 2\.6\.0"):
        select(InstalledTorch("2.6.0", "cpu", list), {})
    with pytest.warns(UserWarning, match=r"this is torch 2\.15"):
        select(InstalledTorch("2.15.0.dev20261201", "cpu", list), {})
