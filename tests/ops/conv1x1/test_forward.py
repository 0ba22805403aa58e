"""The convolution's values, in every layout."""

import pytest
import torch

import hipattn
from hipattn._testing.guard_pages import guarded, guarded_empty
from tests.cli.tuning_helpers import compute_units, shrink
from tests.ops.conv1x1.helpers import LAYOUTS, exact_conv, make_image, make_inputs, run_and_check

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


@pytest.mark.core
@pytest.mark.parametrize("channels", [72, 35])
def test_every_layout(backend, channels):
    for layout in LAYOUTS:
        for stride in (1, (2, 3)):
            run_and_check(*make_inputs(backend, (3, channels, 6, 8), 24, layout), stride)


@pytest.mark.parametrize("layout", ["contiguous", "channels-last", "crop"])
@pytest.mark.parametrize("backend", ["gfx942", "gfx1151", "gpu-portable"], indirect=True)
def test_both_main_loops_give_the_same_bits(backend, layout):
    x, weight, bias = make_inputs(backend, (3, 104, 6, 8), 72, layout)
    shifted = weight.new_empty(weight.numel() + 1)[1:].view_as(weight).copy_(weight)
    assert hipattn.explain(hipattn.conv1x1, x, weight, bias).kernel.startswith("PipelinedConv1x1<")
    assert hipattn.explain(hipattn.conv1x1, x, shifted, bias).kernel.startswith("Conv1x1<")
    assert torch.equal(hipattn.conv1x1(x, weight, bias), hipattn.conv1x1(x, shifted, bias))


@pytest.mark.parametrize(
    ("layout", "image", "variant"),
    [
        ("channels-last", (7, 9), 0),
        ("contiguous", (6, 10), 1),
        ("crop", (7, 9), 5),
        ("contiguous", (7, 7), 9),
        ("channel-slice", (7, 9), 9),
        ("expanded-batch", (6, 7), 9),
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", ["gfx90a", "gfx942", "gfx950", "gfx1151", "gpu-portable"], indirect=True)
def test_persistent_workgroups(backend, monkeypatch, layout, image, variant):
    shrink(backend, monkeypatch)
    x, weight, bias = make_inputs(backend, (11 * compute_units(backend), 72, *image), 104, layout)
    # Loads past the last channel repeat an earlier one, which a zero weight would turn into NaN.
    x[0, 0, 0, 0] = x[-1, -1, -1, -1] = torch.inf
    plan = hipattn.explain(hipattn.conv1x1, x, weight, bias)
    assert plan.kernel.endswith(f", {5 if variant == 9 and backend.name == 'gfx1151' else variant}>")
    assert plan.launches[0].blocks <= 3 * compute_units(backend)
    exact = exact_conv(x, weight, bias).half()
    for side in ("start", "end") if backend.is_emulated else ():
        torch.testing.assert_close(hipattn.conv1x1(*(guarded(t, side) for t in (x, weight, bias))), exact)
    torch.testing.assert_close(hipattn.conv1x1(x, weight, bias), exact)


@pytest.mark.parametrize("layout", ["channels-last", "crop", "contiguous"])
@pytest.mark.parametrize("backend", ["gfx942"], indirect=True)
def test_persistent_workgroups_keep_their_own_filters(backend, monkeypatch, layout):
    shrink(backend, monkeypatch)
    inputs = make_inputs(backend, (11, 40, 7, 7), 232, layout)
    assert hipattn.explain(hipattn.conv1x1, *inputs).launches[0].blocks == 2
    run_and_check(*inputs)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "channels-last", "crop", "hw-transposed"])
def test_other_types(backend, dtype, layout):
    run_and_check(*make_inputs(backend, (3, 72, 6, 8), 40, layout, dtype))


@pytest.mark.parametrize("layout", ["contiguous", "channels-last", "crop"])
@pytest.mark.parametrize("backend", ["gfx90a", "gfx1030", "gfx1100", "gpu", "gpu-portable"], indirect=True)
def test_problems_that_fill_the_device_take_larger_tiles(backend, layout):
    for dtype in (F16, F32):
        inputs = make_inputs(backend, (20, 16, 28, 36), 136, layout, dtype)
        assert hipattn.explain(hipattn.conv1x1, *inputs).tiles["rows"] >= 64
        run_and_check(*inputs)


@pytest.mark.parametrize("layout", ["contiguous", "channels-last"])
def test_tails_in_every_dimension(one_of_each, layout):
    for count in (1, 2, 4, 31, 33, 63, 68, 127, 129, 264):
        run_and_check(*make_inputs(one_of_each, (2, count, 4, 4), 16, layout))
        run_and_check(*make_inputs(one_of_each, (2, 16, 4, 4), count, layout))
        run_and_check(*make_inputs(one_of_each, (count, 16, 1, 1), 16, layout))
        run_and_check(*make_inputs(one_of_each, (2, 16, count, 1), 16, layout))
        run_and_check(*make_inputs(one_of_each, (1, 16, 3, count), 16, layout))


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_many_channels(one_of_each, dtype):
    run_and_check(*make_inputs(one_of_each, (2, 2048, 4, 4), 32, dtype=dtype))


@pytest.mark.parametrize("stride", [2, (1, 2), (3, 1), (7, 9), 1000], ids=str)
def test_strides(one_of_each, stride):
    for layout in ("contiguous", "channels-last"):
        run_and_check(*make_inputs(one_of_each, (2, 40, 7, 9), 24, layout), stride)


def test_the_largest_stride_takes_the_first_pixel(one_of_each):
    inputs = make_inputs(one_of_each)
    assert torch.equal(hipattn.conv1x1(*inputs, 2**63 - 1), hipattn.conv1x1(*inputs, 100))


@pytest.mark.parametrize("layout", ["contiguous", "channels-last"])
def test_strided_weight_and_bias(one_of_each, layout):
    x, _, _ = make_inputs(one_of_each, layout=layout)
    big = one_of_each.randn(96, 96, dtype=F16)
    for weight in (big[:24, :40], big[:40, :24].t(), big[1:49:2, 3:83:2], big[0, :40].expand(24, 40)):
        for bias in (None, big[:24, 5], big[0, 0].expand(24)):
            run_and_check(x, weight, bias)


def test_the_projection_in_timms_attention_2d(backend):
    _, weight, bias = make_inputs(backend, (1, 128, 32, 48), 128, dtype=F32)
    x = backend.randn(128 * 32 * 48).as_strided((1, 128, 32, 48), (128, 1, 6144, 128))
    run_and_check(x, weight, bias)


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("backend", ["gfx942", "gfx1030", "gfx1201"], indirect=True)
def test_nothing_outside_the_tensors_is_read(backend, side):
    for layout in LAYOUTS:
        for size, channels_out in (((3, 40, 5, 8), 8), ((2, 35, 7, 7), 9)):
            inputs = make_inputs(backend, size, channels_out, layout)
            run_and_check(*(guarded(tensor, side) for tensor in inputs))


@pytest.mark.parametrize("layout", ["crop", "channel-slice", "channels-last-slice", "channels-last-crop"])
def test_what_lies_between_the_elements_has_no_effect(one_of_each, layout):
    x, weight, bias = make_inputs(one_of_each, layout=layout)
    dirty = LAYOUTS[layout](lambda *size: x.new_full(size, torch.nan), *x.shape).copy_(x)
    assert torch.equal(hipattn.conv1x1(dirty, weight, bias), hipattn.conv1x1(x, weight, bias))


@pytest.mark.parametrize("layout", ["contiguous", "channels-last", "crop"])
def test_nan_and_infinity_stay_in_their_pixel(one_of_each, layout):
    x, weight, bias = make_inputs(one_of_each, layout=layout)
    x[0, 0, 0, 0], x[1, -1, -1, -1] = torch.nan, torch.inf
    out, exact = hipattn.conv1x1(x, weight, bias), exact_conv(x, weight, bias)
    assert torch.equal(out.isnan(), exact.isnan())
    assert torch.equal(out.isinf(), exact.isinf())


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=str)
@pytest.mark.parametrize("dim", range(4))
@pytest.mark.parametrize("backend", ["gfx942"], indirect=True)
def test_offsets_past_32_bits(backend, dim, order):
    dense, weight, bias = make_inputs(backend, (3, 8, 3, 8), 8)
    stride = list(torch.empty_permuted(dense.shape, order).stride())
    stride[dim] = 2**31
    run_and_check(guarded_empty(dense.shape, stride, F16).copy_(dense), weight, bias)


def test_offsets_past_32_bits_on_the_gpu(gpu):
    dense, weight, bias = make_inputs(gpu, (2, 8, 4, 8), 8)
    x = torch.empty_strided(dense.shape, (2**31 + 8, 32, 8, 1), dtype=F16, device=gpu.device).copy_(dense)
    run_and_check(x, weight, bias)


def test_more_images_than_a_grid_dimension_holds(one_of_each):
    run_and_check(*make_inputs(one_of_each, (66_000, 8, 1, 1), 8))


@pytest.mark.parametrize("size", [(0, 8, 4, 4), (2, 8, 0, 4), (2, 8, 4, 0)], ids=str)
def test_no_pixels(one_of_each, size):
    inputs = make_inputs(one_of_each, size, 5)
    assert hipattn.conv1x1(*inputs, 2).shape == (size[0], 5, size[2] // 2, size[3] // 2)
    assert hipattn.explain(hipattn.conv1x1, *inputs).launches == ()


def test_no_output_channels(one_of_each):
    assert hipattn.conv1x1(*make_inputs(one_of_each, (2, 8, 4, 4), 0)).shape == (2, 0, 4, 4)


def test_no_input_channels_give_the_bias(one_of_each):
    x, weight, bias = make_inputs(one_of_each, (2, 0, 3, 5), 7)
    assert torch.equal(hipattn.conv1x1(x, weight, bias), bias[:, None, None].expand(2, 7, 3, 5))
    assert torch.equal(hipattn.conv1x1(x, weight), x.new_zeros(2, 7, 3, 5))


def test_an_image_without_a_batch(one_of_each):
    x, weight, bias = make_inputs(one_of_each)
    assert torch.equal(hipattn.conv1x1(x[0], weight, bias, 2), hipattn.conv1x1(x[:1], weight, bias, 2)[0])


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_float64_in_several_patches(backend, monkeypatch):
    x = make_image(backend, (3, 5, 7, 9), dtype=torch.float64)
    weight, bias = backend.randn(4, 5, dtype=torch.float64), backend.randn(4, dtype=torch.float64)
    for pixels in (1, 4, 20, 130):
        monkeypatch.setattr("hipattn._ops.conv1x1.reference._CHUNK_ELEMENTS", 9 * pixels)
        out = hipattn.conv1x1(x, weight, bias)
        torch.testing.assert_close(out, exact_conv(x, weight, bias), rtol=1e-12, atol=1e-12)
