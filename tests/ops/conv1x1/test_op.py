"""The convolution as a torch op."""

import pytest
import torch
import torch.nn.functional as F

import hipattn
from tests.ops.conv1x1.helpers import LAYOUTS, gradients, make_image, make_inputs, run_and_check

F16, F32 = torch.float16, torch.float32
ops = torch.ops.hipattn


def on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


@pytest.mark.core
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, w, b: (x.int(), w, b), "x must be float16, bfloat16, float32 .* but is int32"),
        (lambda x, w, b: (x[0, 0], w, b), r"x must be \[N, C, H, W\] .* \[6, 8\]"),
        (lambda x, w, b: (x, w.float(), b), "weight must have x's type, float16, but is float32"),
        (
            lambda x, w, b: (x, w.expand(24, 40, 3, 3), b),
            r"weight must be \[K, C, 1, 1\] .* \[24, 40, 3, 3\]",
        ),
        (lambda x, w, b: (x, w[..., 0], b), r"weight must be \[K, C, 1, 1\] .* \[24, 40, 1\]"),
        (lambda x, w, b: (x, w[:, :20], b), r"weight must have x's 40 input channels.* \[24, 20, 1, 1\]"),
        (lambda x, w, b: (x, w.to("meta"), b), "weight must be on x's device"),
        (lambda x, w, b: (x, w, b.float()), "bias must have x's type"),
        (lambda x, w, b: (x, w, b[:1]), r"bias must have shape \[K\] = \[24\], but has \[1\]"),
        (lambda x, w, b: (x, w, b, 0), r"stride must be one or two positive integers, but is \[0, 0\]"),
        (lambda x, w, b: (x, w, b, (1, -1)), "stride must be one or two positive"),
        (lambda x, w, b: (x, w, b, (1, 1, 1)), "stride must be one or two positive"),
    ],
)
def test_bad_arguments_are_named(one_of_each, change, message):
    with pytest.raises(ValueError, match=message):
        hipattn.conv1x1(*change(*make_inputs(one_of_each)))


@pytest.mark.parametrize("backend", ["gfx942", "gpu"], indirect=True)
def test_the_kernels_refuse_float64(backend):
    with pytest.raises(ValueError, match="x is float64"):
        hipattn.conv1x1(*make_inputs(backend, dtype=torch.float64))


@pytest.mark.parametrize(
    "size", [(2, 8, 4, 6), (1, 1, 4, 6), (2, 8, 1, 1), (0, 8, 4, 6), (2, 8, 0, 6)], ids=str
)
def test_strides_are_the_same_real_and_fake(one_of_each, size):
    for layout in LAYOUTS:
        for channels_out in (0, 1, 8):
            inputs = make_inputs(one_of_each, size, channels_out, layout)
            fakes = [on_meta(tensor) for tensor in inputs]
            out, fake_out = hipattn.conv1x1(*inputs, 2), hipattn.conv1x1(*fakes, 2)
            real = (out, *gradients(hipattn.conv1x1, inputs, out, 2))
            fake = (fake_out, *gradients(hipattn.conv1x1, fakes, fake_out, 2))
            assert [(t.shape, t.stride()) for t in real] == [(t.shape, t.stride()) for t in fake]


def test_opcheck(one_of_each):
    x, weight, bias = (t.requires_grad_() for t in make_inputs(one_of_each, layout="channels-last"))
    grad_out = make_image(one_of_each, (2, 24, 3, 8), "crop")
    for op, args in [
        (ops.conv1x1.default, (x, weight, bias, [2, 1])),
        (ops._conv1x1.default, (x, weight, None, [2, 1], None, "auto")),
        (
            ops._conv1x1_backward.default,
            (grad_out, x, weight, [2, 1], [True, True, False], "auto"),
        ),
    ]:
        assert torch.Tag.needs_fixed_stride_order in op.tags
        torch.library.opcheck(op, args)


def test_autocast_acts_as_for_conv2d(one_of_each):
    inputs = [tensor.requires_grad_() for tensor in make_inputs(one_of_each, dtype=F32)]
    with torch.autocast(one_of_each.device.type, F16):
        out = hipattn.conv1x1(*inputs)
        assert out.dtype == F.conv2d(*inputs).dtype == F16
    assert torch.equal(out, hipattn.conv1x1(*(tensor.half() for tensor in inputs)))
    assert all(grad.dtype == F32 for grad in torch.autograd.grad(out.sum(), inputs))


def test_paths_are_taken_or_refused(kernel_backend):
    inputs = make_inputs(kernel_backend)
    plan = hipattn.explain(hipattn.conv1x1, *inputs)
    assert plan.path == ("scalar" if kernel_backend.name == "gfx1030" else "matrix")
    assert plan.workspace_bytes == 0
    with hipattn.kernel_path("scalar"):
        assert hipattn.explain(hipattn.conv1x1, *inputs).kernel.startswith("Conv1x1<f16, scalar")
        run_and_check(*inputs)
    with hipattn.kernel_path("rocwmma"), pytest.raises(RuntimeError, match="only indexer_scores"):
        hipattn.conv1x1(*inputs)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", ["gfx942", "gpu"], indirect=True)
def test_compiled_inference_has_the_bits_and_strides_of_eager(backend):
    def project(x, weight, bias):
        return hipattn.conv1x1(x.permute(0, 3, 1, 2)[..., 1:], weight, bias, (1, 2))

    compiled = torch.compile(project, fullgraph=True, dynamic=True)
    with torch.inference_mode():
        for size in ((2, 6, 9, 40), (3, 5, 12, 40)):
            inputs = backend.randn(*size, dtype=F16), *make_inputs(backend)[1:]
            out, expected = compiled(*inputs), project(*inputs)
            assert torch.equal(out, expected)
            assert out.stride() == expected.stride()


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", ["gfx942", "gpu"], indirect=True)
def test_a_compiled_training_step_equals_eager(backend):
    def block(x, weight, bias, stride):
        hidden = hipattn.conv1x1(x, weight, bias, stride)
        return hipattn.conv1x1(hidden.transpose(2, 3), weight.transpose(0, 1))

    inputs, grad_out = make_inputs(backend), make_image(backend, (2, 40, 4, 3))
    compiled = gradients(torch.compile(block, fullgraph=True), inputs, grad_out, 2)
    assert all(map(torch.equal, compiled, gradients(block, inputs, grad_out, 2)))


def test_the_only_memory_is_the_output(gpu):
    inputs = make_inputs(gpu, (8, 64, 30, 30), 64, "crop")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = hipattn.conv1x1(*inputs)
    assert torch.cuda.max_memory_allocated() - before < out.nbytes + 512
