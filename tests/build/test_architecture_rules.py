"""What keeps one kernel body right for every target."""

import re
import subprocess

import pytest

from build_support import recipe, targets
from build_support.selection import Selection
from tests import PROJECT

CSRC = PROJECT / "csrc"
FAMILIES = {name: family for name, family, _ in targets.table_rows()}


def macros_for(target, rocwmma_targets, folder):
    config = recipe.config_header(Selection("rocm", (target,)), rocwmma_targets)
    recipe.write_if_changed(folder / recipe.CONFIG_HEADER, config)
    recipe.write_if_changed(folder / "rocwmma/rocwmma.hpp", "")
    folders = (CSRC, CSRC / "include", CSRC / "emulator/device", folder)
    command = ["c++", "-E", "-dM", "-xc++", f"-D__{target}__", *(f"-I{each}" for each in folders)]
    output = subprocess.check_output([*command, CSRC / "hip/arch/wmma_library.h"], text=True)
    return dict(re.findall(r"#define HIPATTN_(\w+) (.*)", output))


def test_the_build_reads_every_row_of_the_table_of_targets():
    assert len(FAMILIES) == (CSRC / "include/hipattn/targets.h").read_text().count("ROW(gfx")
    assert FAMILIES["gfx1151"] == "rdna3"


@pytest.mark.parametrize(("name", "family"), [*FAMILIES.items(), ("gfx1250", "scalar32")])
def test_the_compiler_gives_each_row_its_family_and_rocwmma_if_it_has_matrix_units(name, family, tmp_path):
    macros = macros_for(name, [name], tmp_path)
    assert macros["FAMILY"] == family
    assert macros["HAS_WMMA_LIBRARY"] == ("0" if family == "scalar32" else "1")


def test_a_target_whose_probe_failed_gets_no_rocwmma(tmp_path):
    assert macros_for("gfx1151", ["gfx942"], tmp_path)["HAS_WMMA_LIBRARY"] == "0"


def test_architecture_macros_and_builtins_stay_in_the_architecture_layer():
    pattern = re.compile(
        r"__gfx\d|__GFX\d|__CUDA_ARCH|__HIP|__NVCC|HIPATTN_(MFMA|WMMA)\b|__builtin_amdgcn|__shfl|\basm\b"
    )
    users = {path.parent for path in (CSRC / "hip").rglob("*.*") if pattern.search(path.read_text())}
    assert users == {CSRC / "hip/arch"}
