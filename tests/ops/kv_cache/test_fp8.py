"""fp8 caches: every code, appends that quantise, and descales."""

import math

import pytest
import torch

import hipattn
from tests.ops.attention.helpers import assert_same_bits, int32
from tests.ops.kv_cache.helpers import make_call, with_kvcache
from tests.ops.kv_cache.step_helpers import FP8, assert_right, check_step, make_step, run_step

each_format = pytest.mark.parametrize("stored", FP8, ids=["e4m3fn", "e4m3fnuz"])
each_type = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


def _assert_same_values(actual, expected):
    torch.testing.assert_close(actual.cpu().float(), expected.cpu().float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.core
@each_format
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("queries", [1, 40], ids=["decode", "prefill"])
def test_every_code_has_its_value(backend, stored, dtype, queries):
    codes = torch.arange(256, dtype=torch.uint8, device=backend.device).view(4, 1, 1, 64).view(stored)
    step = make_step(backend, [queries] * 4, [1] * 4, heads=1, key_heads=1, dtype=dtype, causal=False)
    step |= {"block_table": int32([[0], [1], [2], [3]], backend), "v": codes, "softmax_scale": 1}
    out, _ = run_step(step | {"k": torch.zeros_like(codes.view(torch.uint8)).view(stored)})
    _assert_same_values(out[::queries].flatten(), codes.flatten())

    # With one key, lse is the score. NaN spreads over its row.
    step["q"] = torch.eye(64, dtype=dtype, device=backend.device)[5].expand_as(step["q"])
    _, lse = run_step(step | {"k": codes})
    keys = codes.cpu().float().view(4, 64)
    _assert_same_values(lse[0, ::queries], keys[:, 5] + 0 * keys.sum(1))


@pytest.mark.parametrize("shape", [(), (1,), (2,), (3, 1)])
def test_descales_broadcast(one_of_each, shape):
    step = make_step(one_of_each, (1, 40, 2), (30, 50, 2), stored=FP8[0])
    check_step(step | {name: one_of_each.randn(*shape).sigmoid() / 8 for name in ("k_descale", "v_descale")})


def test_descales_default_to_one(one_of_each):
    step = make_step(one_of_each, (1, 40), (30, 50), stored=FP8[0], softmax_scale=0.01)
    check_step(step | {"k_descale": None, "v_descale": None})


@each_format
@each_type
def test_an_append_rounds_to_nearest_and_saturates(one_of_each, stored, dtype):
    every_value = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, 2, 128)
    new, descale = every_value.to(one_of_each.device), torch.tensor([1, 0.3], device=one_of_each.device)
    caches = torch.zeros(2, 256, 1, 2, 128, dtype=torch.uint8, device=one_of_each.device).view(stored)
    slots = torch.arange(256, device=one_of_each.device)
    hipattn.append_kv_cache(new, new.flip(1), *caches, slots, v_descale=descale)

    values = torch.arange(256, dtype=torch.uint8).view(stored).double()
    values = values[values.isfinite()]
    for cache, wanted in (
        (caches[0], every_value.float()),
        (caches[1], every_value.flip(1) / descale.cpu()[:, None]),
    ):
        actual, wanted = cache.cpu().double().flatten(), wanted.double().flatten()
        assert torch.equal(actual.isnan(), wanted.isnan())
        inside = wanted.clamp(values.min(), values.max())
        least_errors = (inside[:, None] - values).abs().amin(1)
        _assert_same_values((actual - inside).abs(), least_errors)
        _assert_same_values(actual, inside.float().to(stored))  # ties go to even


@each_format
@pytest.mark.parametrize("page_size", [None, 3])
def test_append_and_attend(one_of_each, stored, page_size):
    call = make_call(one_of_each, (70, 5), page_size=page_size, rotary_dim=32, causal=True)
    descales = {name: (1 + one_of_each.randn(2, 2).sigmoid()) / 64 for name in ("k_descale", "v_descale")}
    caches = {
        name: (call[name].cpu() * 16).to(stored).to(one_of_each.device) for name in ("k_cache", "v_cache")
    }
    before = {name: cache.cpu().float() for name, cache in caches.items()}
    out, lse = with_kvcache(**call | caches | descales, return_lse=True)

    # Appends to 16-bit caches give the rotated keys, and later the rotated queries.
    unquantized = {name: torch.full_like(call[name], math.nan) for name in caches}
    with_kvcache(**call | unquantized)
    table = call.get("block_table", int32([[0], [1]], one_of_each))
    owners = torch.zeros(len(call["k_cache"]), dtype=torch.long)
    owners[table[1].cpu().long()] = 1
    for name, cache in caches.items():
        new = unquantized[name].cpu().float() / descales[f"{name[0]}_descale"].cpu()[owners, None, :, None]
        largest = torch.finfo(stored).max
        expected = new.clamp(-largest, largest).to(stored).float().where(~new.isnan(), before[name])
        _assert_same_values(cache, expected)

    rotated = torch.zeros(2, 96, 4, 64, dtype=torch.float16, device=one_of_each.device)
    rotary = {name: call[name] for name in ("rotary_cos", "rotary_sin", "cache_seqlens")}
    with_kvcache(call["q"], rotated, rotated.clone(), call["q"], call["q"], **rotary)
    step = {
        "q": torch.cat([rotated[0, 70:73], rotated[1, 5:8]]),
        "k": caches["k_cache"],
        "v": caches["v_cache"],
        "cu_seqlens_q": int32([0, 3, 6], one_of_each),
        "seqused_k": call["cache_seqlens"] + 3,
        "block_table": table,
        "causal": True,
    }
    assert_right(step | descales, out.flatten(0, 1), lse.transpose(0, 1).flatten(1))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"k_descale": torch.ones(3, 2)},
            ValueError,
            r"k_descale must broadcast to \[sequences, key heads\]",
        ),
        ({"v_descale": torch.ones(2, 2).half()}, ValueError, "v_descale must be float32"),
        ({"k_descale": 0.5}, TypeError, "k_descale must be a float32 tensor, but is a float"),
        ({"q": torch.ones(2, 3, 4, 64)}, ValueError, "q must be float16 or bfloat16 beside an fp8 cache"),
        ({"v_cache": torch.ones(2, 96, 2, 64).to(FP8[1])}, ValueError, "v_cache must have k_cache's type"),
        ({"k": torch.ones(2, 3, 2, 64).to(FP8[0])}, ValueError, "k must have q's type"),
    ],
)
@pytest.mark.parametrize("backend", ["cpu", "gfx942"], indirect=True)
def test_refusals_leave_the_cache_alone(backend, changes, error, message):
    call = make_call(backend)
    call |= {name: call[name].to(FP8[0]) for name in ("k_cache", "v_cache")}
    before = call["k_cache"].view(torch.uint8).clone()
    with pytest.raises(error, match=message):
        with_kvcache(**call | changes)
    assert_same_bits(call["k_cache"].view(torch.uint8), before)
