"""Convolutions with more tiles than the device has compute units, and the edges of Hopper's own kernel."""

import pytest
import torch

import hipattn
from tests.ops.conv1x1.helpers import (
    LAYOUTS,
    check_gradients,
    error_of,
    exact_conv,
    make_image,
    make_inputs,
    run_and_check,
    torch_conv,
)

# The variants of Hopper's kernel.
COPIED, GATHERED, WHOLE_IMAGES = 0, 2, 4


def expect_on_hopper(gpu, inputs, variant, width=None):
    plan = hipattn.explain(hipattn.conv1x1, *inputs)
    if gpu.path == "auto" and plan.target == "sm_90" and "sm_90" in hipattn._C.TARGETS:
        assert plan.kernel.startswith("HopperConv1x1")
        assert plan.kernel.endswith(f", {variant}>")
        assert width in (None, plan.tiles["columns"])


def among_nans(tensor):
    """A copy with the same strides and alignment, and NaN in every gap and at both ends."""
    margin = 4096
    length = tensor.untyped_storage().nbytes() // tensor.itemsize
    memory = tensor.new_full((length + 2 * margin,), torch.nan)
    return memory.as_strided(tensor.shape, tensor.stride(), margin + tensor.storage_offset()).copy_(tensor)


# Pixels and channels run in vectors of 16 bytes, of 8, and then not at all. No size fills its last tile.
@pytest.mark.parametrize(
    ("channels", "side", "filters"),
    [(136, 28, 200), (132, 26, 524), (328, 12, 56), (72, 13, 263)],
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(gpu, layout, channels, side, filters):
    size = (20_000 // side**2, channels, side, side)
    run_and_check(*make_inputs(gpu, size, filters, layout, torch.bfloat16))


# A workgroup keeps the weights of few channels, and streams those of many.
@pytest.mark.parametrize(("channels", "more_filters"), [(72, -8), (72, 8), (1096, 0), (1096, 32)])
@pytest.mark.parametrize("width", [64, 128, 192, 256])
@pytest.mark.parametrize(
    ("layout", "side", "variant"),
    [("channels-last", 7, COPIED), ("contiguous", 9, GATHERED), ("contiguous", 7, WHOLE_IMAGES)],
)
def test_every_width_and_its_extra_filters(gpu, layout, side, variant, width, more_filters, channels):
    inputs = make_inputs(gpu, (50_000 // side**2, channels, side, side), width + more_filters, layout)
    expect_on_hopper(gpu, inputs, variant, width)
    out = run_and_check(*inputs)
    assert torch.equal(out, hipattn.conv1x1(*map(among_nans, inputs)))


@pytest.mark.parametrize(
    ("layout", "batch"), [("contiguous", 2), ("channel-slice", 1201), ("expanded-batch", 67)]
)
@pytest.mark.parametrize("image", [(1, 2), (3, 3), (5, 6), (7, 7), (7, 9)], ids=str)
def test_small_images_are_taken_whole(gpu, layout, image, batch):
    inputs = make_inputs(gpu, (batch, 136, *image), 88, layout)
    expect_on_hopper(gpu, inputs, WHOLE_IMAGES)
    run_and_check(*inputs)
    check_gradients(inputs, make_image(gpu, (batch, 88, *image), layout))


@pytest.mark.parametrize("channels", [8, 16, 24, 68, 80, 88, 520])
@pytest.mark.parametrize(("layout", "side"), [("channels-last", 8), ("contiguous", 8), ("contiguous", 7)])
def test_the_last_step_of_the_depth_may_be_short(gpu, layout, side, channels):
    inputs = make_inputs(gpu, (300, channels, side, side), channels, layout)
    out = run_and_check(*inputs)
    assert torch.equal(out, hipattn.conv1x1(*map(among_nans, inputs)))
    check_gradients(inputs, make_image(gpu, out.shape, layout))


@pytest.mark.parametrize("filters", [24, 72, 184, 200, 520])
def test_misaligned_rows_leave_in_bulk(gpu, filters):
    """The gradient of a strided convolution has rows that lie unevenly."""
    run_and_check(*make_inputs(gpu, (511, 40, 9, 9), filters, "channels-last"))
    inputs = make_inputs(gpu, (255, filters, 25, 25), 40, "channels-last")
    check_gradients(inputs, make_image(gpu, (255, 40, 9, 9), "channels-last"), stride=3)


@pytest.mark.parametrize("side", [7, 9, 14, 16])
@pytest.mark.parametrize("layout", ["contiguous", "channels-last", "crop"])
def test_nan_stays_in_its_pixel_and_its_filter(gpu, layout, side):
    x, weight, bias = make_inputs(gpu, (301, 72, side, side), 136, layout)
    x[-1, -1, -1, -1] = x[7, 0, 0, 0] = weight[-1, 0] = torch.nan
    expected = x.isnan().any(1, keepdim=True) | weight.isnan().any(1)
    assert torch.equal(hipattn.conv1x1(x, weight, bias).isnan(), expected)


@pytest.mark.parametrize("layout", ["contiguous", "channels-last"])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("channels", "filters"), [(264, 120), (264, 512), (188, 72)])
def test_strides_and_gradients(gpu, layout, stride, channels, filters):
    x, weight, bias = make_inputs(gpu, (83, channels, 20 * stride, 20 * stride), filters, layout)
    out = run_and_check(x, weight, None, stride)
    check_gradients((x, weight, bias), make_image(gpu, out.shape, layout), stride)


def test_outputs_past_32_bits(gpu):
    """Copies of one image must all give its bits. One test, since each output takes 4 GiB."""
    for layout, side, filters, variant in (
        ("channels-last", 8, 256, COPIED),
        ("channels-last", 8, 200, COPIED),  # its rows leave in bulk
        ("contiguous", 8, 256, COPIED),
        ("contiguous", 9, 256, GATHERED),
        ("contiguous", 7, 256, WHOLE_IMAGES),
    ):
        x, weight, bias = make_inputs(gpu, (1, 72, side, side), filters, layout)
        inputs = x.expand(2**31 // (filters * side**2) + 3, -1, -1, -1), weight, bias
        expect_on_hopper(gpu, inputs, variant)
        out = hipattn.conv1x1(*inputs)
        exact = exact_conv(x, weight, bias)
        assert error_of(out[:1], exact) <= 2 * error_of(torch_conv(x, weight, bias), exact)
        assert all((part == out[:1]).all() for part in out.split(4096))
        del out
        torch.cuda.empty_cache()


def test_no_channels_leave_the_bias(gpu):
    x, weight, bias = make_inputs(gpu, (40, 0, 24, 24), 200)
    out = torch.ops.hipattn.conv1x1(x, weight, bias)
    assert torch.equal(out, bias[:, None, None].expand_as(out))


def test_channels_whose_bytes_pass_31_bits(gpu):
    x = torch.zeros(1, 2**30 + 64, 1, 1, dtype=torch.bfloat16, device=gpu.device)
    weight = torch.zeros_like(x)
    x[0, -1], weight[0, -1] = 3, 5
    assert hipattn.conv1x1(x, weight).item() == 15
