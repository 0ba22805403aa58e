"""Subnormal float16 operands count, though gfx90a's matrix units read them as 0."""

import pytest
import torch

import hipattn
from hipattn._testing import accuracy
from tests.ops.attention.gradient_helpers import differentiate, incoming_for, make_call
from tests.ops.attention.helpers import flash_attn
from tests.ops.conv1x1.helpers import exact_conv, gradients, make_image, make_inputs
from tests.ops.indexer.helpers import F16, F32, FN, FNUZ, assert_same, expected_scores, run_and_check
from tests.ops.indexer.helpers import make_inputs as make_indexer_inputs

pytestmark = pytest.mark.parametrize("backend", ["gfx90a", "gpu"], indirect=True)

TINY, LARGE = 2e-5, 1000


def assert_rounded(actual, exact, roundings=1):
    """Judges a result by its own size, since any slack would let zeros pass."""
    assert accuracy.largest_error(actual, exact) <= roundings * 2**-10 * exact.abs().max() + 2**-25


def scale_channels(tensor, dim, even, odd):
    factors = tensor.new_tensor([even, odd], dtype=F32).repeat(tensor.size(dim) // 2)
    return tensor.mul_(factors.view(-1, *[1] * (tensor.dim() - 1 - dim % tensor.dim())))


def test_a_convolution_of_subnormals(backend):
    x = torch.full((1, 32, 4, 4), 3e-5, dtype=F16, device=backend.device)
    out = hipattn.conv1x1(x, torch.full((8, 32), 1000, dtype=F16, device=backend.device))
    assert_same(out, torch.full_like(out, 32 * 1000 * x.max().item()))


def test_every_float16_value_counts_once_on_either_side(backend):
    bits = torch.arange(-(2**15), 2**15, device=backend.device).short().view(F16)
    values = bits[bits.abs() < 2**-12].view(-1, 32)
    identity = torch.eye(32, dtype=F16, device=backend.device)
    assert_same(hipattn.conv1x1(values[..., None, None], identity * 512)[..., 0, 0], values * 512)
    assert_same(hipattn.conv1x1(identity[..., None, None] * 512, values)[..., 0, 0], values.T * 512)


@pytest.mark.parametrize("layout", ["contiguous", "channels-last", "channels-last-slice"])
def test_subnormals_among_large_values_in_a_convolution(backend, layout):
    x, weight, _ = make_inputs(backend, (2, 72, 6, 8), 136, layout)
    scale_channels(x, 1, TINY, LARGE)
    scale_channels(weight, 1, LARGE, TINY)
    assert_rounded(hipattn.conv1x1(x, weight), exact_conv(x, weight))


@pytest.mark.parametrize("sizes", [(TINY, TINY, LARGE), (LARGE, LARGE, TINY)], ids=["inputs", "gradient"])
def test_subnormals_in_the_gradients_of_a_convolution(backend, sizes):
    operands = (*make_inputs(backend)[:2], make_image(backend, (2, 24, 6, 8)))
    x, weight, grad_out = (tensor * size for tensor, size in zip(operands, sizes, strict=True))
    inputs = x, weight, x.new_zeros(24)
    ours = gradients(hipattn.conv1x1, inputs, grad_out)
    exact = gradients(exact_conv, [tensor.double() for tensor in inputs], grad_out.double())
    for actual, expected in zip(ours, exact, strict=True):
        assert_rounded(actual, expected)


def test_a_subnormal_changes_no_sum_that_it_does_not_feed(backend):
    x, weight, _ = make_inputs(backend)
    x[0, 3, 0, 0], x[0, 5, 1, 1], x[1, 0, 0, 0] = torch.inf, -torch.inf, torch.nan
    weight = weight.sign() + weight
    expected = hipattn.conv1x1(x, weight)
    weight[7, 4] = TINY
    others = torch.arange(24) != 7
    assert_same(hipattn.conv1x1(x, weight)[:, others], expected[:, others])


def indexer_paths(inputs):
    reason = hipattn.explain(hipattn.indexer_scores, *inputs).passed_over["rocwmma"]
    return ["matrix"] + ["rocwmma"] * ("no rocWMMA" not in reason)


@pytest.mark.parametrize(("dtype", "head_size"), [(F16, 128), (F16, 200), (F32, 128)], ids=str)
@pytest.mark.parametrize(
    "factors", [(TINY, 1, 1, TINY), (TINY, LARGE, LARGE, TINY), (TINY,) * 4], ids=["mixed", "large", "both"]
)
def test_subnormals_in_the_indexer(backend, dtype, head_size, factors):
    q, k, weights = make_indexer_inputs(backend, heads=40, head_size=head_size, dtype=F16)
    paths = indexer_paths((q, k, weights))
    q, k = scale_channels(q, -1, *factors[:2]).to(dtype), scale_channels(k, -1, *factors[2:]).to(dtype)
    for path in paths:
        with hipattn.kernel_path(path):
            run_and_check(q, k, weights, round_to_half=True)


@pytest.mark.parametrize("dtype", [FN, FNUZ], ids=str)
def test_subnormal_fp8_in_the_indexer(backend, dtype):
    q, k, weights = make_indexer_inputs(backend, dtype=F32)
    q, k = (q / 512).to(dtype), (k / 512).to(dtype)
    assert expected_scores(q, k, weights).abs().max() > 0
    run_and_check(q, k, weights)


@pytest.mark.parametrize(
    ("tokens", "size"), [((130, 200), 64), ((1, 200), 64), ((20, 70), 264)], ids=["prefill", "decode", "wide"]
)
@pytest.mark.parametrize("tiny", ["q and k", "v"])
def test_subnormals_in_attention(backend, tokens, size, tiny):
    call = make_call(backend, *tokens, batch=1, size=size)
    incoming = incoming_for(call)
    if tiny == "v":
        call["v"] *= TINY
        incoming[0] *= LARGE
    else:
        scale_channels(call["q"], -1, TINY, 10 * LARGE)
        scale_channels(call["k"], -1, 10 * LARGE, TINY)
    call["scale"] = (1 if tiny == "v" else 4) / size**0.5
    result = differentiate(flash_attn, call, incoming)
    exact = differentiate(accuracy.attention, call | {name: call[name].double() for name in "qkv"}, incoming)
    assert_rounded(result["out"], exact["out"], 2)
    # The channels that come from subnormals are far smaller than the others.
    for name in "qkv":
        for channels in (slice(0, None, 2), slice(1, None, 2)):
            assert_rounded(result[name][..., channels], exact[name][..., channels], 4)
