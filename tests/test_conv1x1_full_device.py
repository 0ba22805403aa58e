"""Convolutions with more tiles than the device has units, which on Hopper take its own kernel."""

import pytest
import torch
from conv1x1_helpers import LAYOUTS, check_gradients, make_image, make_inputs, run_and_check


# Pixels and channels run in pieces of 16 bytes, and then of 8. No size fills its last tile.
@pytest.mark.parametrize(("channels", "side", "filters"), [(136, 28, 200), (132, 26, 524), (328, 12, 56)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(gpu, layout, channels, side, filters):
    size = (20_000 // side**2, channels, side, side)
    run_and_check(*make_inputs(gpu, size, filters, layout, torch.bfloat16))


@pytest.mark.parametrize("layout", ["contiguous", "channels-last"])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("filters", [120, 512])
def test_strides_and_gradients(gpu, layout, stride, filters):
    x, weight, bias = make_inputs(gpu, (41, 264, 20 * stride, 20 * stride), filters, layout)
    out = run_and_check(x, weight, None, stride)
    check_gradients((x, weight, bias), make_image(gpu, out.shape, layout), stride)


def test_no_channels_leave_the_bias(gpu):
    x, weight, bias = make_inputs(gpu, (40, 0, 24, 24), 200)
    out = torch.ops.hipattn.conv1x1(x, weight, bias)
    assert torch.equal(out, bias[:, None, None].expand_as(out))
