"""Calls with enough rows to fill the device, which take the taller tiles, and on Hopper its own kernels."""

from functools import partial

import pytest
import torch

import hipattn
from tests.ops.attention.gradient_helpers import check_gradients, differentiate, incoming_for, make_call
from tests.ops.attention.helpers import assert_same_bits, flash_attn, int32

pytestmark = pytest.mark.parametrize("backend", ["gfx1151", "gpu", "gpu-portable"], indirect=True)


def expect_tall_tiles(plan):
    assert plan.path == "scalar" or not plan.kernel.endswith(", 0>")


def full_call(backend, queries=333, keys=401, *, group=1, size=64, **sizes):
    """On a GPU, each persistent workgroup then takes several tiles."""
    key_heads = 48 if backend.is_gpu else 4
    call = make_call(backend, queries, keys, heads=group * key_heads, key_heads=key_heads, size=size, **sizes)
    expect_tall_tiles(hipattn.explain(flash_attn, **call))
    return call


def test_head_sizes(backend):
    sizes = [(32, 32), (59, 59), (72, 72), (120, 128), (128, 40), (192, 128), (256, 256)] * backend.is_gpu
    for size, value_size in [(64, 64), *sizes]:
        for dtype in (torch.float16, torch.bfloat16)[: 1 + backend.is_gpu]:
            check_gradients(full_call(backend, size=size, value_size=value_size, dtype=dtype))


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ((333, 401), {"causal": True}),
        ((601, 130), {"causal": True}),
        ((333, 1), {}),
        ((333, 700), {"window_left": 290, "window_right": 17}),
    ],
    ids=["causal", "blind-rows", "one-key", "window"],
)
def test_windows_with_packed_heads(backend, lengths, options):
    for size in (64, 128)[: 1 + backend.is_gpu]:
        call = full_call(backend, *lengths, group=3 if backend.is_gpu else 1, size=size)
        call["sinks"] = backend.randn(call["q"].size(2))
        check_gradients({**call, **options}, incoming_for(call, with_lse=True))


def test_padding_has_no_effect(backend):
    call = {
        **full_call(backend),
        "seqlens_q": int32([333, 70], backend),
        "seqlens_k": int32([0, 259], backend),
    }
    incoming = incoming_for(call)
    expected = check_gradients(call, incoming)
    for padding in (call["q"][1, 70:], incoming[0][1, 70:], *(call[x][1, 259:] for x in "kv"), call["v"][0]):
        padding.fill_(torch.nan)
    assert_same_bits(differentiate(flash_attn, call, incoming), expected)


def test_any_layout_gives_the_same_bits(backend):
    call = full_call(backend, size=128 if backend.is_gpu else 64)
    incoming = incoming_for(call)
    expected = differentiate(flash_attn, call, incoming)
    for move in (
        lambda x: x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
        lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
    ):
        moved = {name: move(x) for name, x in call.items()}
        assert_same_bits(differentiate(flash_attn, moved, [move(incoming[0])]), expected)


def test_huge_logits_keep_their_gradients(backend):
    """Backward must find the forward's scores to the bit, also where another kernel recomputes them."""
    call = full_call(backend, keys=40, dtype=torch.bfloat16)
    call["q"] *= 2**15
    call["k"] *= 2**15
    check_gradients(call)


def test_packed_sequences(backend):
    length = 680 if backend.is_gpu else 340
    q, k, v = (x.flatten(0, 1).requires_grad_() for x in full_call(backend, length, length).values())
    bounds = [0, 0, length - 40, length - 39, 2 * length]
    offsets = int32(bounds, backend)
    attend = partial(
        hipattn.flash_attn_varlen_func, q, k, v, offsets, offsets, length + 39, length + 39, causal=True
    )
    if backend.is_gpu:
        expect_tall_tiles(hipattn.explain(attend))
    out = attend()
    incoming = torch.randn_like(out)
    packed = dict(zip("qkv", torch.autograd.grad(out, (q, k, v), incoming), strict=True), out=out.detach())
    for part in map(slice, bounds[1:], bounds[2:]):
        call = {"q": q[None, part], "k": k[None, part], "v": v[None, part], "causal": True}
        alone = check_gradients(call, [incoming[None, part]])
        for name, x in packed.items():
            # Each is within its last place of the exact value, but the two may have had other tiles.
            limit = 2 * torch.finfo(x.dtype).eps * alone[name].abs().max().item()
            torch.testing.assert_close(x[part], alone[name][0], rtol=0, atol=limit)
