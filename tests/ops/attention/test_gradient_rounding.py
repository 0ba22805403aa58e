"""Gradients whose rounding errors add up over the rows.

That happens where rows have equal weights, and where a softmax is saturated: its sum rounds to the weight of
one key, so that each other key gets a tiny share.
"""

import math
from functools import partial

import pytest
import torch

import hipattn
from hipattn._testing import accuracy
from tests.cli.tuning_helpers import kernels_of
from tests.ops.attention.gradient_helpers import (
    check_gradients,
    differentiate,
    incoming_for,
    make_call,
    next_dropout_seed,
)
from tests.ops.attention.helpers import flash_attn, int32

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


def equal_rows_call(backend, dtype, *, batch=1, queries=600, size=32):
    """The means of v and of the incoming gradient give each row's error the same sign."""
    call = make_call(backend, queries, 70, batch=batch, heads=4, key_heads=2, size=size, dtype=dtype)
    call |= {"q": torch.zeros_like(call["q"]), "v": call["v"] + 1}
    call |= {"mask": backend.randn(70) * 3, "sinks": backend.randn(4) + 6}
    grad_out, grad_lse = incoming_for(call, with_lse=True)
    return call, [grad_out + 4, grad_lse]


@pytest.mark.parametrize(("dtype", "size"), [(F16, 64), (BF16, 59), (BF16, 72)], ids=str)
def test_float32_gradients(backend, dtype, size):
    check_gradients(*equal_rows_call(backend, dtype, size=size))


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_a_16_bit_mask_beside_float32_sinks(one_of_each, dtype):
    call, incoming = equal_rows_call(one_of_each, dtype)
    call |= {"v": call["v"] + 15, "mask": (call["mask"] / 3).to(dtype)}
    sinks = call.pop("sinks") - 16
    incoming[0] -= 3
    check_gradients(
        call,
        incoming,
        function=lambda **rest: flash_attn(**rest, sinks=sinks),
        reference=lambda **rest: accuracy.attention(**rest, sinks=sinks),
    )


@pytest.mark.parametrize("bias", ["mask", "sinks", "alibi_slopes"])
@pytest.mark.parametrize("backend", ["gfx942", "gfx1030", "gpu", "gpu-portable"], indirect=True)
def test_dk_beside_a_float32_bias_that_needs_no_gradient(backend, bias):
    """One q in every row, and a mean of 16 in v. The errors are the RMS of several draws."""
    squares = torch.zeros(2)
    for _ in range(4):
        call, (grad_out, _) = equal_rows_call(backend, BF16, queries=1024)
        q = torch.randn_like(call["q"][:, :1]).expand_as(call["q"])
        biases = call | {"sinks": call["sinks"] - 6, "alibi_slopes": backend.randn(4).abs() / 8}
        options = {bias: biases[bias]}
        call = {"q": q, "k": call["k"], "v": call["v"] + 15}

        def dk(function, **more):
            return differentiate(function, call | more, [grad_out])["k"]  # noqa: B023

        wide = {name: x.double() for name, x in call.items()}
        reference = partial(accuracy.attention, **options)
        exact = dk(reference, **wide)
        error = accuracy.largest_error(dk(partial(flash_attn, **options)), exact)
        squares += torch.tensor([error, accuracy.torch_error(dk(reference, dtype=BF16), exact)]) ** 2
    error, torch_error = squares.sqrt()
    assert error <= 2 * torch_error


@pytest.mark.parametrize(
    ("wanted", "size", "has_options"), [("mask", 32, True), ("sinks", 32, True), ("sinks", 72, False)]
)
def test_float32_gradients_keep_no_rounding_of_the_weights(kernel_backend, wanted, size, has_options):
    """The limit is 64 times finer than one rounding of a weight."""
    call, incoming = equal_rows_call(kernel_backend, F16, batch=2, queries=100, size=size)
    call["q"] = torch.randn_like(call["q"][:, :1]).expand_as(call["q"])
    seed = {}
    if has_options:
        call |= {"softcap": 1.0, "dropout_p": 0.1, "causal_top_left": True, "window_right": 10}
        call |= {"seqlens_q": int32([37, 100], kernel_backend), "seqlens_k": int32([70, 33], kernel_backend)}
        seed = {"dropout_seed": next_dropout_seed(kernel_backend.device)}
    leaf = call[wanted].requires_grad_()
    (result,) = torch.autograd.grad(flash_attn(**call), leaf, incoming)
    wide = {name: call[name].double() for name in ("q", "k", "v", "mask", "sinks")}
    exact = differentiate(accuracy.attention, call | wide | seed, incoming)[wanted]
    assert accuracy.largest_error(result, exact) <= 2**-17 * exact.abs().max()


@pytest.mark.parametrize(
    ("dtype", "biases", "wanted", "has_exact_deltas"),
    [
        (F16, {"mask": F32}, "mask", True),
        (BF16, {"sinks": F16}, "sinks", True),
        (BF16, {"mask": F32, "sinks": BF16}, "sinks", True),
        (F16, {"mask": F16, "alibi_slopes": F32}, "mask", True),
        (F16, {"mask": F32, "sinks": F32}, "q", False),
        (F16, {"sinks": F32}, "k", True),
        (F16, {"mask": F16, "sinks": BF16}, "mask", False),
        (BF16, {"mask": torch.bool, "sinks": BF16}, "sinks", False),
        (F32, {"mask": F32}, "mask", False),
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", ["gfx942", "gpu", "gpu-portable"], indirect=True)
def test_which_calls_compute_exact_deltas(backend, dtype, biases, wanted, has_exact_deltas):
    call = make_call(backend, 5, 2, heads=2, dtype=dtype)
    call |= {name: backend.randn(2, dtype=each) for name, each in biases.items()}
    leaf = call[wanted].requires_grad_()
    plan = hipattn.explain(lambda: torch.autograd.grad(flash_attn(**call)[0], leaf, call["q"]))
    kernels = [launch.kernel for later in plan.later_calls for launch in later.launches]
    assert any("RowTerms" in kernel for kernel in kernels)
    assert any("ExactDeltas" in kernel for kernel in kernels) == has_exact_deltas


@pytest.mark.parametrize(("batch", "mask_keys", "mask_dtype"), [((2, 3), 4, F16), ((2,), 1, F32)], ids=str)
@pytest.mark.parametrize("backend", ["gfx942", "gpu"], indirect=True)
def test_no_exact_deltas_where_they_change_nothing(backend, batch, mask_keys, mask_dtype):
    query = backend.randn(*batch, 1, 4, 16, dtype=F16)
    mask = backend.randn(4, mask_keys, dtype=mask_dtype).requires_grad_()
    kernels = kernels_of(
        lambda: torch.autograd.grad(
            hipattn.scaled_dot_product_attention(query, query, query, mask), mask, query
        )
    )
    assert any("MaskGradient" in kernel for kernel in kernels)
    assert not any("ExactDeltas" in kernel for kernel in kernels)


def test_the_sinks_get_their_share(backend):
    q = torch.zeros(1, 2048, 1, 32, device=backend.device)
    q[..., 0] = 18
    k = torch.eye(1, 32, device=backend.device).view(1, 1, 1, 32)
    sinks = torch.zeros(1, device=backend.device, requires_grad=True)
    out, _ = flash_attn(q, k, torch.ones_like(k), scale=1.0, sinks=sinks)
    (1024 * out.sum()).backward()
    assert sinks.grad.item() == pytest.approx(-1024 * 2048 * 32 * math.exp(-18), rel=1e-4)


def call_with_a_runner_up(backend, dtype, size, batch=1):
    """Each of 512 rows is led by one of the first 32 keys. Key 40 comes second in all, 19 behind."""
    q, k, v = (torch.zeros(batch, length, 1, size, device=backend.device) for length in (512, 200, 200))
    q[:, :, 0, :32] = torch.eye(32).repeat(16, 1)
    k[:, :, 0, :32] = -40
    k[:, :32, 0, :32] += 59 * torch.eye(32, device=backend.device)
    k[:, 40] = 0
    v[:, 40] = 1
    call = {"q": q.to(dtype), "k": k.to(dtype), "v": (v + 1).to(dtype), "scale": 1.0}
    return call, [torch.full_like(call["q"], 2.0**14)]


@pytest.mark.parametrize(("dtype", "size"), [(F32, 64), (BF16, 128)], ids=str)
@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize("backend", ["cpu", "gfx942", "gfx1151", "gpu", "gpu-portable"], indirect=True)
def test_the_other_keys_get_theirs(backend, dtype, size, has_mask):
    call, incoming = call_with_a_runner_up(backend, dtype, size, batch=64 if backend.is_gpu else 1)
    if has_mask:
        call["mask"] = torch.zeros(200, device=backend.device)
    result = differentiate(flash_attn, call, incoming)
    wide = {name: x.double() for name, x in call.items() if torch.is_tensor(x)}
    exact = differentiate(accuracy.attention, call | wide, incoming)
    tolerance = {"rtol": max(torch.finfo(dtype).eps, 1e-4), "atol": 0}
    torch.testing.assert_close(result["k"][:, 40].double(), exact["k"][:, 40], **tolerance)
    if has_mask:
        torch.testing.assert_close(result["mask"][40].double(), exact["mask"][40], **tolerance)


@pytest.mark.parametrize("softcap", [0.0, 100.0])
@pytest.mark.parametrize("spread", [1e-12, 1.0, 1e12])
def test_the_key_at_the_row_max_gets_the_gradient_of_lse(one_of_each, softcap, spread):
    call, (grad_out,) = call_with_a_runner_up(one_of_each, F32, 64)
    grad_lse = one_of_each.randn(1, 1, 512) * spread
    result = check_gradients(call | {"softcap": softcap}, [grad_out * 0, grad_lse])
    assert result["k"].abs().max() > spread
