"""The convolution's gradients."""

import itertools

import pytest
import torch

import hipattn
from hipattn._testing.guard_pages import guarded, guarded_empty
from tests.ops.conv1x1.helpers import LAYOUTS, check_gradients, gradients, make_image, make_inputs

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


@pytest.mark.parametrize("stride", [1, (2, 3)], ids=str)
def test_every_layout_of_x(backend, stride):
    out_size = (3, 24, 6, 8) if stride == 1 else (3, 24, 3, 3)
    for layout in LAYOUTS:
        inputs = make_inputs(backend, (3, 40, 6, 8), 24, layout)
        check_gradients(inputs, make_image(backend, out_size), stride)


@pytest.mark.core
@pytest.mark.parametrize("x_layout", ["contiguous", "channels-last"])
def test_every_layout_of_the_incoming_gradient(one_of_each, x_layout):
    inputs = make_inputs(one_of_each, (3, 40, 6, 8), 72, x_layout)
    for layout in LAYOUTS:
        grad_x, _, _ = check_gradients(inputs, make_image(one_of_each, (3, 72, 6, 8), layout))
        assert grad_x.stride() == inputs[0].stride()
    check_gradients(inputs, one_of_each.randn(1, dtype=F16).expand(3, 72, 6, 8))


@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "channels-last", "crop"])
def test_many_pixels_are_summed_in_splits_to_the_same_bits(one_of_each, dtype, layout):
    inputs = make_inputs(one_of_each, (5, 136, 20, 28), 136, layout, dtype)
    grad_out = make_image(one_of_each, (5, 136, 20, 28), layout, dtype)
    first = check_gradients(inputs, grad_out)
    assert all(map(torch.equal, first, gradients(hipattn.conv1x1, inputs, grad_out)))
    if one_of_each.name != "cpu":
        backward = torch.ops.hipattn._conv1x1_backward
        plan = hipattn.explain(backward, grad_out, *inputs[:2], (1, 1), (True, True, True), "auto")
        assert plan.tiles["pixel_splits"] > 8


def test_tails_in_every_dimension(one_of_each):
    for count in (1, 3, 31, 68, 129):
        for channels, channels_out, width in ((count, 16, 8), (16, count, 8), (16, 16, count)):
            inputs = make_inputs(one_of_each, (2, channels, 3, width), channels_out)
            check_gradients(inputs, make_image(one_of_each, (2, channels_out, 3, width)))


@pytest.mark.parametrize("layout", ["contiguous", "channels-last"])
@pytest.mark.parametrize("backend", ["gfx90a", "gfx942", "gpu", "gpu-portable"], indirect=True)
def test_subnormal_float16_gradients_survive(backend, layout):
    x, weight, bias = make_inputs(backend, layout=layout)
    weight = weight.sign() + weight
    grad_out = make_image(backend, (2, 24, 6, 8), layout) * 4e-5
    check_gradients((x, weight, bias), grad_out, slack=0)


def test_only_the_gradients_asked_for(one_of_each):
    inputs = make_inputs(one_of_each)
    grad_out = make_image(one_of_each, (2, 24, 6, 8))
    expected = gradients(hipattn.conv1x1, inputs, grad_out)
    for needed in list(itertools.product((True, False), repeat=3))[:-1]:
        leaves = [tensor.detach().requires_grad_(flag) for tensor, flag in zip(inputs, needed, strict=True)]
        hipattn.conv1x1(*leaves).backward(grad_out)
        for leaf, gradient in zip(leaves, expected, strict=True):
            assert torch.equal(leaf.grad, gradient) if leaf.requires_grad else leaf.grad is None


@pytest.mark.parametrize(("size", "channels_out"), [((0, 8, 4, 4), 5), ((2, 0, 4, 4), 5), ((2, 8, 4, 4), 0)])
def test_empty_inputs(one_of_each, size, channels_out):
    inputs = make_inputs(one_of_each, size, channels_out)
    grad_out = inputs[0].new_ones(size[0], channels_out, 2, 2)
    grad_x, grad_weight, grad_bias = gradients(hipattn.conv1x1, inputs, grad_out, 2)
    assert torch.equal(grad_x, torch.zeros_like(inputs[0]))
    assert torch.equal(grad_weight, torch.zeros_like(inputs[1]))
    assert torch.equal(grad_bias, torch.full_like(inputs[2], 4 * size[0]))


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("backend", ["gfx942", "gfx1201"], indirect=True)
def test_nothing_outside_the_tensors_is_read(backend, side):
    for layout in LAYOUTS:
        for channels, width in ((40, 8), (35, 7)):
            inputs = make_inputs(backend, (3, channels, 5, width), channels, layout)
            grad_out = make_image(backend, (3, channels, 5, width), layout)
            check_gradients([guarded(tensor, side) for tensor in inputs], guarded(grad_out, side))


@pytest.mark.parametrize("dim", range(4))
@pytest.mark.parametrize("backend", ["gfx942"], indirect=True)
def test_offsets_past_32_bits(backend, dim):
    dense, weight, bias = make_inputs(backend, (3, 8, 3, 8), 8)
    stride = list(dense.stride())
    stride[dim] = 2**31
    x, grad_out = (guarded_empty(dense.shape, stride, F16).copy_(torch.randn_like(dense)) for _ in range(2))
    check_gradients((x, weight, bias), grad_out)


def test_backward_takes_the_forwards_path(kernel_backend):
    x, weight, bias = make_inputs(kernel_backend)
    with hipattn.kernel_path("scalar"):
        out = hipattn.conv1x1(x.requires_grad_(), weight, bias)
    with torch.autograd.set_multithreading_enabled(False):
        assert hipattn.explain(out.backward, torch.ones_like(out)).path == "scalar"


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_backward_runs_where_the_forward_ran(backend, fresh_compiler, compiles):
    x, weight, _ = make_inputs(backend)
    convolve = torch.compile(hipattn.conv1x1, backend="aot_eager") if compiles else hipattn.conv1x1
    with hipattn.testing.emulate("gfx942"):
        emulated = convolve(x.requires_grad_(), weight)
    on_cpu = convolve(x, weight)
    with hipattn.testing.emulate("gfx1201"):
        assert hipattn.explain(on_cpu.sum().backward).target == "cpu"
    assert hipattn.explain(emulated.sum().backward).target == "gfx942"


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_second_derivatives_run_where_the_forward_ran(backend):
    x, weight = (tensor.requires_grad_() for tensor in make_inputs(backend)[:2])
    with hipattn.testing.emulate("gfx942"):
        loss = hipattn.conv1x1(x, weight, stride=2).square().sum()
    grad_x, grad_weight = torch.autograd.grad(loss, (x, weight), create_graph=True)
    plan = hipattn.explain((grad_x.sum() + grad_weight.sum()).backward)
    assert {call.target for call in (plan, *plan.later_calls)} == {"gfx942"}


def test_first_and_second_derivatives_in_float64(monkeypatch):
    monkeypatch.setattr("hipattn._ops.conv1x1.reference._CHUNK_ELEMENTS", 20)
    inputs = [
        torch.randn(size, dtype=torch.float64, requires_grad=True) for size in ((2, 3, 3, 4), (2, 3), (2,))
    ]
    assert torch.autograd.gradcheck(lambda *tensors: hipattn.conv1x1(*tensors, (2, 1)), inputs)
    assert torch.autograd.gradgradcheck(lambda *tensors: hipattn.conv1x1(*tensors, (2, 1)), inputs)
