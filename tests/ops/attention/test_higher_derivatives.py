"""Attention's second and third derivatives, and batched backward passes."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import functional, gradgradcheck
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import hipattn
from hipattn._ops.attention import reference as attention_reference
from tests.ops.attention.helpers import flash_attn

sdpa = hipattn.scaled_dot_product_attention


def torchs_sdpa(*args, **kwargs):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **kwargs)


def doubles(*sizes):
    return [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in sizes]


def lengths(*values):
    return torch.tensor(values, dtype=torch.int32)


def with_one_seed(function):
    def run(*tensors):
        with torch.random.fork_rng([]):
            torch.manual_seed(5)
            out, lse = function(*tensors)
        return out, lse.masked_fill(lse.isinf(), 0)

    return run


OPTIONS = {
    "none": {},
    "causal": {"causal": True, "scale": 0.7},
    "window": {"window_left": 1, "window_right": 0, "causal_top_left": True},
    "softcap": {"softcap": 1.5},
    "dropout": {"dropout_p": 0.4},
    "lengths": {"seqlens_q": lengths(2, 3), "seqlens_k": lengths(3, 0)},
    "alibi": {"alibi_slopes": torch.tensor([0.5, 0.25, 1.0, 0.0]), "softcap": 2.0, "dropout_p": 0.2},
}


@pytest.mark.parametrize("learned", [(), ("mask",), ("mask", "sinks")], ids=str)
@pytest.mark.parametrize("options", OPTIONS)
def test_second_derivatives_match_finite_differences(options, learned, monkeypatch):
    monkeypatch.setattr(attention_reference, "_CPU_CHUNK", 16 if learned else 1 << 21)

    def attend(q, k, v, *others):
        return flash_attn(q, k, v, **dict(zip(learned, others, strict=True)), **OPTIONS[options])

    tensors = doubles((2, 3, 4, 2), (2, 4, 2, 2), (2, 4, 2, 3), (4, 1, 4), (4,))[: 3 + len(learned)]
    assert gradgradcheck(with_one_seed(attend), tensors, fast_mode=True, check_batched_grad=True)


def packed(q, k, v, sinks):
    offsets = lengths(0, 2, 2, 5), lengths(0, 3, 4, 4)
    return hipattn.flash_attn_varlen_func(
        q, k, v, *offsets, 3, 3, 0.3, causal=True, sinks=sinks, return_lse=True
    )


def test_second_derivatives_of_packed_sequences():
    tensors = doubles((6, 2, 2), (4, 1, 2), (4, 1, 3), (2,))
    assert gradgradcheck(with_one_seed(packed), tensors, fast_mode=True, check_batched_grad=True)


def test_third_derivatives_match_finite_differences():
    def gradients(*tensors):
        return torch.autograd.grad(with_one_seed(packed)(*tensors)[0].sin().sum(), tensors, create_graph=True)

    assert gradgradcheck(gradients, doubles((6, 2, 2), (4, 1, 2), (4, 1, 3), (2,)), fast_mode=True)


def penalty_gradients(attend, tensors, **options):
    leaves = [x.detach().requires_grad_() for x in tensors]
    gradients = torch.autograd.grad(attend(*leaves, **options).sin().sum(), leaves, create_graph=True)
    return torch.autograd.grad(sum(x.square().sum() for x in gradients), leaves)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ([(5, 64), (7, 64), (7, 64)], {"is_causal": True}),
        ([(2, 4, 5, 64), (2, 2, 7, 64), (2, 2, 7, 40), (5, 7)], {"enable_gqa": True}),
        ([(2, 3, 2, 5, 64), (2, 1, 2, 7, 64), (1, 3, 1, 7, 64), (3, 1, 1, 7)], {}),
    ],
    ids=["no batch", "grouped", "broadcast"],
)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_gradient_penalty_is_torchs(one_of_each, sizes, options, checkpointed):
    tensors = [one_of_each.randn(*size) for size in sizes]
    attend = partial(checkpoint, sdpa, use_reentrant=False) if checkpointed else sdpa
    expected = penalty_gradients(torchs_sdpa, [x.double() for x in tensors], **options)
    torch.testing.assert_close(
        penalty_gradients(attend, tensors, **options),
        tuple(x.float() for x in expected),
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("backend", ["gfx942", "gpu"], indirect=True)
def test_a_penalty_in_half_precision_keeps_the_forwards_mask(backend, dtype):
    """With the identity as v, the output shows which weights were kept."""
    tensors = [backend.randn(2, 64, 64, dtype=dtype) / 2 for _ in "qkv"]
    torch.manual_seed(3)
    kept = sdpa(*tensors[:2], torch.eye(64, dtype=dtype, device=backend.device), dropout_p=0.5) != 0

    def unfused(q, k, v):
        return ((q @ k.mT / 8).softmax(-1) * kept * 2) @ v

    torch.manual_seed(3)
    ours, torchs = penalty_gradients(sdpa, tensors, dropout_p=0.5), penalty_gradients(unfused, tensors)
    for own, other, exact in zip(
        ours, torchs, penalty_gradients(unfused, [x.double() for x in tensors]), strict=True
    ):
        assert (own - exact).abs().max() <= 2 * (other - exact).abs().max()


def test_nan_in_padding_reaches_no_second_derivative():
    tensors = torch.randn(3, 1, 5, 2, 4)
    tensors[:, :, 3:] = torch.nan
    padded = penalty_gradients(
        lambda *qkv: flash_attn(*qkv, seqlens_q=lengths(3), seqlens_k=lengths(3))[0], tensors
    )
    expected = penalty_gradients(hipattn.flash_attn_func, tensors[:, :, :3])
    torch.testing.assert_close(list(padded), [F.pad(x, (0, 0, 0, 0, 0, 2)) for x in expected])


def test_offsets_that_fall_give_nan_second_derivatives():
    offsets = lengths(0, 4, 2, 5)
    results = penalty_gradients(
        lambda *qkv: hipattn.flash_attn_varlen_func(*qkv, offsets, offsets, 4, 4), torch.randn(3, 5, 2, 4)
    )
    assert all(x.isnan().all() for x in results)


def test_a_second_derivative_never_holds_all_scores():
    q = torch.randn(1, 4096, 1, 8, requires_grad=True)
    (gradient,) = torch.autograd.grad(flash_attn(q, q, q)[0].sum(), q, create_graph=True)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        torch.autograd.grad(gradient.square().sum(), q, create_graph=True)
    usage = [event.cpu_memory_usage for event in recorded.events()]
    assert 0 < max(usage) <= 4096 * 4096 * 4 / 8


def attention(attend, x):
    return attend(x, x[..., :2, :].cos(), x[..., 1:, :], x[0, 0, :, :2]).sin()


def convolution(convolve, x):
    return convolve(x, x[0, :, 0, :2, None, None], x[0, :, 1, 0], (1, 2)).sin()


def summed(function):
    return lambda x: function(x).sum()


def batched_gradient(function, x):
    out = function(x.detach().requires_grad_() if not x.requires_grad else x)
    return torch.autograd.grad(out, x, torch.stack([out.detach(), out.detach().cos()]), is_grads_batched=True)


TOOLS = {
    "jacobian": partial(functional.jacobian, vectorize=True),
    "is_grads_batched": batched_gradient,
    "hessian": lambda function, x: functional.hessian(summed(function), x, vectorize=True),
    "hvp": lambda function, x: functional.hvp(summed(function), x, x.cos()),
    "jvp": lambda function, x: functional.jvp(function, x, x.cos()),
    "func.grad": lambda function, x: torch.func.grad(summed(function))(x),
    "func.jacrev": lambda function, x: torch.func.jacrev(function)(x),
    "func.jacrev twice": lambda function, x: torch.func.jacrev(torch.func.jacrev(summed(function)))(x),
}


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize(
    ("model", "ours", "torchs"),
    [(attention, sdpa, torchs_sdpa), (convolution, hipattn.conv1x1, F.conv2d)],
    ids=["attention", "conv1x1"],
)
def test_torchs_tools_give_torchs_values(one_of_each, model, ours, torchs, tool):
    x = one_of_each.randn(1, 2, 3, 4).requires_grad_()
    torch.testing.assert_close(
        TOOLS[tool](partial(model, ours), x),
        TOOLS[tool](partial(model, torchs), x.double()),
        check_dtype=False,
        rtol=1e-4,
        atol=1e-4,
    )
