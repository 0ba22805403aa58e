"""A GPU's number of XCDs changes the order of workgroups, and no result."""

import pytest
import torch

import hipattn
from hipattn import _C
from hipattn._ops.common.emulation import source_root

on_gfx942 = pytest.mark.parametrize("backend", ["gfx942"], indirect=True)
MI300X, MI300A, ONE_XCD = 304, 228, 38


def with_compute_units(compute_units, function, *args):
    _C.set_emulator("gfx942", source_root(), compute_units)
    return function(*args)


@on_gfx942
def test_the_convolution_writes_each_tile_in_any_order(backend):
    x, weight = (backend.randn(*size, dtype=torch.bfloat16) for size in ((1, 8, 37, 32), (136, 8, 1, 1)))
    expected = torch.nn.functional.conv2d(x.float(), weight.float()).bfloat16()
    for compute_units in (MI300X, MI300A, ONE_XCD):
        torch.testing.assert_close(with_compute_units(compute_units, hipattn.conv1x1, x, weight), expected)


@on_gfx942
def test_attention_pads_its_heads_to_the_number_of_xcds(backend):
    q = torch.empty(1, 8192, 95, 64, dtype=torch.bfloat16)
    six, one = (
        with_compute_units(compute_units, hipattn.explain, hipattn.flash_attn_func, q, q, q)
        .launches[0]
        .blocks
        for compute_units in (MI300A, ONE_XCD)
    )
    assert six * 95 == one * 96
