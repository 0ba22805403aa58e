"""Rows whose sum of weights rounds to that of one key. What the others get is tiny, but adds up."""

import math

import pytest
import torch

from hipattn._testing import accuracy
from tests.ops.attention.gradient_helpers import check_gradients, differentiate
from tests.ops.attention.helpers import flash_attn

BF16, F32 = torch.bfloat16, torch.float32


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
def test_the_leader_gets_the_gradient_of_lse(one_of_each, softcap, spread):
    call, (grad_out,) = call_with_a_runner_up(one_of_each, F32, 64)
    grad_lse = one_of_each.randn(1, 1, 512) * spread
    result = check_gradients(call | {"softcap": softcap}, [grad_out * 0, grad_lse])
    assert result["k"].abs().max() > spread
