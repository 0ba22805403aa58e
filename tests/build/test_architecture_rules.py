"""What keeps one kernel body right for every target."""

import re

from tests import PROJECT

CSRC = PROJECT / "csrc"


def families_by_name():
    return dict(re.findall(r'\{"(gfx\w+)", Family::(\w+)\}', (CSRC / "host/common/device.cpp").read_text()))


def test_the_host_and_the_compiler_list_the_same_families():
    by_name = families_by_name()
    branches = re.findall(
        r"#elif ([^#]*)#define HIPATTN_FAMILY (\w+)", (CSRC / "hip/arch/target.h").read_text()
    )
    by_macro = {
        name: family for condition, family in branches for name in re.findall(r"__(gfx\w+?)__", condition)
    }
    assert by_name["gfx1151"] == "rdna3"
    assert by_macro == by_name


def test_every_target_with_matrix_units_can_get_rocwmma():
    """The host offers the path wherever the probe compiles. An unlisted target would run the scalar body."""
    listed = re.findall(
        r"__(gfx\w+)__ && HIPATTN_ROCWMMA_\1\b", (CSRC / "hip/arch/wmma_library.h").read_text()
    )
    assert set(listed) == set(families_by_name())


def test_architecture_macros_and_builtins_stay_in_the_architecture_layer():
    pattern = re.compile(
        r"__gfx\d|__GFX\d|__CUDA_ARCH|__HIP|__NVCC|HIPATTN_(MFMA|WMMA)\b|__builtin_amdgcn|__shfl|\basm\b"
    )
    users = {path.parent for path in (CSRC / "hip").rglob("*.*") if pattern.search(path.read_text())}
    assert users == {CSRC / "hip/arch"}
