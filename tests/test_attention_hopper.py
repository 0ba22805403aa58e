"""Each of Hopper's attention kernels, with each way of loading its tiles."""

import pytest
import torch
from attention_helpers import assert_same_bits, flash_attn, int32
from gradient_helpers import check_gradients, differentiate, incoming_for, make_call
from layout_helpers import LAYOUTS

import hipattn

# The kernel, and the head size, rows of a key head, and key heads for each multiprocessor that lead to it.
KERNELS = {
    "four groups": ("HopperAttentionForward<f16, matrix, 64, 4>", 64, 492, 0.9),
    "two groups": ("HopperAttentionForward<f16, matrix, 64, 2>", 64, 348, 0.6),
    "size 128": ("HopperAttentionForward<f16, matrix, 128, 2>", 128, 348, 0.8),
    "size 192": ("HopperAttentionForward<f16, matrix, 192, 2>", 192, 348, 0.4),
    "size 256": ("HopperAttentionForward<f16, matrix, 256, 2>", 256, 348, 0.4),
    "size 32": ("HopperCompactForward<f16, matrix, 32, 1>", 32, 348, 0.4),
    "few rows, 64": ("HopperCompactForward<f16, matrix, 64, 0>", 64, 72, 0.1),
    "few rows, 128": ("HopperCompactForward<f16, matrix, 128, 0>", 128, 12, 0.1),
}


@pytest.fixture(params=KERNELS)
def call_with(request, gpu):
    kernel, size, rows, share = KERNELS[request.param]
    key_heads = int(share * torch.cuda.get_device_properties(0).multi_processor_count) // 2

    def make(keys=531, *, group=1, narrower=0):
        call = make_call(
            gpu, rows // group, keys, heads=group * key_heads, key_heads=key_heads, size=size - narrower
        )
        plan = hipattn.explain(flash_attn, **call)
        if plan.target != "sm_90":
            pytest.skip("needs Hopper")
        assert plan.kernel == kernel
        return call

    return make


@pytest.mark.parametrize(("narrower", "group", "keys"), [(0, 1, 536), (5, 1, 531), (6, 4, 77), (8, 3, 257)])
def test_any_layout_gives_the_same_bits(call_with, narrower, group, keys):
    call = call_with(keys, group=group, narrower=narrower)
    incoming = incoming_for(call)
    expected = check_gradients(call, incoming)
    for move in LAYOUTS.values():
        moved = {name: move(x, index) for index, (name, x) in enumerate(call.items())}
        assert_same_bits(differentiate(flash_attn, moved, [move(incoming[0], 0)]), expected)
    mixed = {**call, "v": LAYOUTS["length innermost"](call["v"], 0)}
    assert_same_bits(differentiate(flash_attn, mixed, incoming), expected)


@pytest.mark.parametrize("group", [1, 4])
def test_broadcast_inputs(call_with, group):
    call = call_with(group=group)
    incoming = incoming_for(call)
    for dim in range(3):
        spread = {name: x.narrow(dim, 0, 1).expand_as(x) for name, x in call.items()}
        dense = {name: x.contiguous() for name, x in spread.items()}
        assert_same_bits(
            differentiate(flash_attn, spread, incoming), differentiate(flash_attn, dense, incoming)
        )


@pytest.mark.parametrize("narrower", [0, 5])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_left": 70, "window_right": 33}], ids=str)
def test_windows_and_padding(gpu, call_with, narrower, options):
    call = call_with(group=2, narrower=narrower) | options
    queries = call["q"].size(1)
    call |= {"seqlens_q": int32([queries, queries // 2 + 1], gpu), "seqlens_k": int32([37, 300], gpu)}
    incoming = incoming_for(call, with_lse=True)
    expected = check_gradients(call, incoming)
    for x in (call["q"], incoming[0]):
        x[1, queries // 2 + 1 :] = torch.nan
    for x in (call["k"], call["v"]):
        x[0, 37:] = x[1, 300:] = torch.nan
    assert_same_bits(differentiate(flash_attn, call, incoming), expected)
