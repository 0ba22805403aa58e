"""A key that no query of its sequence sees has no effect on any bit, whatever it holds."""

import math

import pytest
import torch

from tests.ops.attention.gradient_helpers import check_gradients, differentiate, incoming_for, make_call
from tests.ops.attention.helpers import assert_same_bits, flash_attn, int32

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


def check_hidden(call, hidden):
    """`hidden` broadcasts to [B, Sk, Hk]."""
    incoming = incoming_for(call, with_lse=True)
    torch.manual_seed(1)
    expected = check_gradients(call, incoming)
    dirt = torch.tensor([math.nan, math.inf, -math.inf, torch.finfo(call["k"].dtype).max])
    for name in "kv":
        filler = dirt[torch.randint(len(dirt), call[name].shape)].to(call[name])
        call[name] = torch.where(hidden[..., None], filler, call[name])
    torch.manual_seed(1)
    assert_same_bits(differentiate(flash_attn, call, incoming), expected)


def keys_of(call):
    return torch.arange(call["k"].size(1), device=call["k"].device)[:, None]


def as_mask(visible, dtype):
    if dtype == torch.bool:
        return visible
    return torch.randn(visible.shape, device=visible.device).masked_fill(~visible, -math.inf).to(dtype)


def padded_call(backend, mask_dtype, **sizes):
    call = make_call(backend, 20, 83, heads=4, key_heads=2, **sizes)
    visible = backend.randn(2, 83) > 0
    visible[0, :35] = visible[1, 60:] = False
    return call | {"mask": as_mask(visible[:, None, None], mask_dtype)}, ~visible[..., None]


@pytest.mark.core
@pytest.mark.parametrize("mask_dtype", [torch.bool, F16, F32], ids=str)
def test_a_padding_mask(backend, mask_dtype):
    check_hidden(*padded_call(backend, mask_dtype))


@pytest.mark.parametrize(("dtype", "size"), [(BF16, 128), (F32, 59), (BF16, 264)], ids=str)
@pytest.mark.parametrize("backend", ["cpu", "gfx942", "gfx1151", "gpu", "gpu-portable"], indirect=True)
def test_other_types_and_head_sizes(backend, dtype, size):
    check_hidden(*padded_call(backend, torch.bool, dtype=dtype, size=size))


def test_a_mask_and_causality_hide_a_key_between_them(one_of_each):
    call = make_call(one_of_each, 70, 70, heads=4, key_heads=2)
    hidden = one_of_each.randn(2, 70, 2) > 0
    of_heads = hidden.permute(0, 2, 1).repeat_interleave(2, 1)[:, :, None]
    visible = ~(of_heads & (keys_of(call) >= keys_of(call).T))
    check_hidden(call | {"mask": visible, "causal": True, "softcap": 3.0}, hidden)


@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.25}, {"softcap": 2.0}], ids=str)
def test_a_window(backend, options):
    call = make_call(backend, 20, 150) | {"window_left": 29, "seqlens_k": int32([150, 60], backend)}
    first_seen = call["seqlens_k"][:, None, None] - 20 - 29
    check_hidden(call | options, keys_of(call) < first_seen)


def test_a_sequence_with_no_queries(one_of_each):
    call = make_call(one_of_each, 20, 83) | {"seqlens_q": int32([0, 7], one_of_each)}
    check_hidden(call, call["seqlens_q"][:, None, None] == 0)


@pytest.mark.parametrize("window_right", [0, 7])
def test_causality_from_the_top_left(backend, window_right):
    call = make_call(backend, 20, 83) | {"causal_top_left": True, "window_right": window_right}
    check_hidden(call, keys_of(call) >= 20 + window_right)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("top_left", [False, True])
def test_a_full_device(gpu, size, top_left):
    call = make_call(gpu, 500, 1100, batch=4, heads=16, size=size, dtype=BF16)
    call |= {"causal": True, "causal_top_left": top_left, "window_left": 301}
    check_hidden(call, keys_of(call) >= 500 if top_left else keys_of(call) < 1100 - 500 - 301)


@pytest.mark.parametrize("name", ["k", "v"])
def test_a_nan_that_one_row_sees_reaches_that_row(backend, name):
    call = make_call(backend, 20, 83)
    call["mask"] = torch.ones(20, 83, dtype=torch.bool, device=backend.device)
    call["mask"][:19, 40] = False
    call[name][:, 40, :, 3] = math.nan
    assert flash_attn(**call)[0][:, 19, :, 3].isnan().all()


@pytest.mark.parametrize(
    ("name", "dtype", "bits"),
    [("mask", F32, 0x7FFFFFFF), ("mask", F32, -1), ("mask", F16, 0x7FFF), ("alibi_slopes", F32, 0x7FFFFFFF)],
)
@pytest.mark.parametrize("backend", ["cpu", "gfx942", "gfx1201", "gpu", "gpu-portable"], indirect=True)
def test_a_bias_of_any_nan_reaches_its_keys_bfloat16_gradients(backend, name, dtype, bits):
    call = make_call(backend, 5, 7, batch=1, heads=1, size=128, dtype=BF16)
    call[name] = backend.randn(*((5, 7) if name == "mask" else (1,)), dtype=dtype)
    call[name].view(torch.int32 if dtype == F32 else torch.int16).view(-1)[0] = bits
    results = differentiate(flash_attn, call, incoming_for(call))
    assert all(results[each][0, 0].isnan().all() for each in ("out", "q", "k", "v"))
