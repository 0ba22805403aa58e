"""The main loops for wide heads."""

import functools
from unittest import mock

import pytest
import torch

import hipattn
from tests.ops.attention.gradient_helpers import check_gradients, differentiate, incoming_for, make_call
from tests.ops.attention.helpers import assert_same_bits, flash_attn, make_qkv, run_and_check
from tests.ops.kv_cache.helpers import make_call as make_cache_call
from tests.ops.kv_cache.helpers import run_and_check as check_cache

BF16 = torch.bfloat16

each_table_row = pytest.mark.parametrize(
    ("backend", "size"),
    [
        ("gfx942", 512),
        ("gfx950", 328),
        ("gfx1151", 192),
        ("gfx1151", 256),
        ("gfx1151", 512),
        ("gfx1201", 256),
        ("gfx1201", 512),
        ("gpu", 328),
        ("gpu", 512),
    ],
    indirect=["backend"],
)


@each_table_row
def test_interior_and_edge_tiles_give_the_same_bits(backend, size):
    q, k, v = make_qkv(backend, 70, 270, batch=1, heads=1, size=size, value_size=size - 24, dtype=BF16)
    expected = run_and_check(q, k, v, causal=True)
    transposed = (x.transpose(1, 3).contiguous().transpose(1, 3) for x in (q, k, v))
    assert_same_bits(flash_attn(*transposed, causal=True), expected)


@each_table_row
def test_masks_and_dropout(backend, size):
    call = make_call(backend, 20, 83, batch=1, key_heads=1, size=size, dtype=BF16)
    call |= {"mask": backend.randn(20, 83), "dropout_p": 0.25, "sinks": backend.randn(2), "window_left": 40}
    check_gradients(call)


@pytest.mark.parametrize("backend", ["gfx942", "gpu"], indirect=True)
def test_gradients_have_the_same_bits_in_any_layout(backend):
    call = make_call(backend, 70, 75, batch=1, key_heads=1, size=328, value_size=136, dtype=BF16)
    call["causal"] = True
    incoming = incoming_for(call)
    result = check_gradients(call, incoming)
    call["k"] = torch.nn.functional.pad(call["k"], (1, 0))[..., 1:]
    assert_same_bits(differentiate(flash_attn, call, incoming), result)


@each_table_row
def test_paged_decode_with_split_kv(backend, size):
    shape = {"size": size, "dtype": BF16, "key_heads": 1, "capacity": 208, "page_size": 16}
    check_cache(make_cache_call(backend, (200, 5), queries=1, new=None, num_splits=2, **shape))


@pytest.mark.parametrize("size", [192, 256])
@pytest.mark.parametrize("target", ["gfx1151", "gfx1201"])
def test_the_tiles_of_a_full_device(target, size):
    one_unit = functools.partial(hipattn._C.set_emulator, compute_units=1)
    q, k, v = torch.randn(3, 1, 200, 1, size).half()
    with mock.patch.object(hipattn._C, "set_emulator", one_unit), hipattn.testing.emulate(target):
        assert hipattn.explain(flash_attn, q, k, v).kernel.endswith(f"{size}, 1>")
        run_and_check(q, k, v)
