"""What `flash_attn` computes, on every back end."""

import math

import pytest
import torch

import hipattn
from hipattn._testing import accuracy
from tests.ops.attention.helpers import (
    assert_accurate,
    assert_same_bits,
    flash_attn,
    int32,
    make_qkv,
    run_and_check,
)

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


@pytest.mark.core
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (2, 5), (5, 2), (64, 128), (129, 65), (131, 263)])
def test_lengths(backend, queries, keys, causal):
    run_and_check(*make_qkv(backend, queries, keys), causal=causal)


def test_enough_work_to_fill_the_device(kernel_backend):
    """Such a call gets another kernel, with taller tiles. Most of the batch is empty, to save time."""
    operands = make_qkv(kernel_backend, 120, 150, batch=64, heads=8)
    plans = [hipattn.explain(flash_attn, *(x[:batch] for x in operands)) for batch in range(1, 65)]
    if plans[0].path == "scalar":
        pytest.skip("the scalar path has one kernel")
    batch = 1 + next(index for index, plan in enumerate(plans) if plan.kernel != plans[0].kernel)
    q, k, v = (x[:batch] for x in operands)
    lengths_q, lengths_k = (int32(x + [0] * (batch - 2), kernel_backend) for x in ([120, 97], [150, 70]))
    for options in ({}, {"causal": True, "window_left": 100, "sinks": kernel_backend.randn(8)}):
        out, _ = flash_attn(q, k, v, seqlens_q=lengths_q, seqlens_k=lengths_k, **options)
        assert_accurate(out[:1], q[:1], k[:1], v[:1], **options)
        assert_accurate(out[1:2, :97], q[1:2, :97], k[1:2, :70], v[1:2, :70], **options)
        assert not out[1, 97:].any()
        assert not out[2:].any()


# Each emulated target takes a share of the types and head sizes. The CPU and the GPU take them all.
SIZES_OF_TARGET = {
    "gfx90a": [(BF16, 256, 256)],
    "gfx942": [(F32, 59, 59), (BF16, 1, 1), (BF16, 8, 16)],
    "gfx950": [(BF16, 72, 72)],
    "gfx1030": [(F32, 512, 512)],
    "gfx1100": [(BF16, 192, 128)],
    "gfx1151": [(F16, 59, 7)],
    "gfx1201": [(F16, 512, 512), (F16, 16, 384)],
}
ALL_SIZES = [
    (1, 1),
    (8, 16),
    (59, 7),
    (59, 59),
    (72, 72),
    (128, 128),
    (192, 128),
    (256, 256),
    (16, 384),
    (512, 512),
]


@pytest.mark.core
@pytest.mark.parametrize(
    ("backend", "dtype", "size", "value_size"),
    [(target, *case) for target, cases in SIZES_OF_TARGET.items() for case in cases]
    + [
        (name, dtype, *sizes)
        for name in ("cpu", "gpu", "gpu-portable")
        for dtype in (F16, BF16, F32)
        for sizes in ALL_SIZES
    ],
    indirect=["backend"],
    ids=str,
)
def test_types_and_head_sizes(backend, dtype, size, value_size):
    run_and_check(*make_qkv(backend, 70, 100, size=size, value_size=value_size, dtype=dtype), causal=True)


@pytest.mark.core
def test_rounding_has_no_bias(backend):
    """Truncating the weights or the output to bfloat16 would shrink a positive mean by 0.3%."""
    q, k, v = make_qkv(backend, dtype=BF16)
    out, _ = flash_attn(q, k, v.abs())
    exact, _ = accuracy.attention(q, k, v.abs())
    assert abs((out.double() / exact).mean() - 1) < 2e-4


def test_float64_on_the_cpu():
    q, k, v = (torch.randn(2, 9, 3, 8, dtype=torch.float64) for _ in range(3))
    expected = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)))
    torch.testing.assert_close(flash_attn(q, k, v)[0], expected.transpose(1, 2), rtol=0, atol=1e-14)


def test_head_size_zero_gives_the_mean_of_v(backend):
    q, k, v = make_qkv(backend, size=0, value_size=64)
    out, lse = run_and_check(q, k, v)
    torch.testing.assert_close(out, v.float().mean(1, keepdim=True).half().expand_as(out))
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(k.size(1))))


def test_value_size_zero_still_gives_lse(backend):
    run_and_check(*make_qkv(backend, value_size=0))


@pytest.mark.parametrize("queries", [1, 3, 70])
@pytest.mark.parametrize(("heads", "key_heads"), [(8, 2), (6, 1), (15, 5)])
def test_grouped_heads(backend, heads, key_heads, queries):
    run_and_check(*make_qkv(backend, queries, heads=heads, key_heads=key_heads), causal=True)


@pytest.mark.core
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_left": 2500}], ids=str)
def test_split_kv(kernel_backend, options):
    q, k, v = make_qkv(kernel_backend, 2, 3001, heads=4, key_heads=1)
    # The second batch leaves most splits without a key.
    options = {**options, "seqlens_k": int32([3001, 5], kernel_backend), "sinks": kernel_backend.randn(4)}
    assert hipattn.explain(flash_attn, q, k, v, **options).workspace_bytes > 0
    run_and_check(q, k, v, **options)


@pytest.mark.parametrize("top_left", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(2, 5), (5, 2), (70, 150), (150, 70)])
def test_causal_alignment(backend, queries, keys, top_left):
    q, k, v = make_qkv(backend, queries, keys)
    visible = torch.ones(queries, keys, dtype=torch.bool, device=backend.device)
    out, _ = flash_attn(q, k, v, causal=True, causal_top_left=top_left)
    assert_accurate(out, q, k, v, visible.tril(0 if top_left else keys - queries))
    assert top_left or not out[:, : max(queries - keys, 0)].any()


@pytest.mark.parametrize(
    "shape", [(2, 4, 37, 83), (2, 1, 1, 83), (4, 37, 83), (37, 83), (37, 1), (83,), ()], ids=str
)
@pytest.mark.parametrize("dtype", [torch.bool, F16, BF16, F32], ids=str)
def test_masks_broadcast(one_of_each, dtype, shape):
    mask = one_of_each.randn(*shape)
    mask = mask > -0.5 if dtype == torch.bool else mask.to(dtype)
    run_and_check(*make_qkv(one_of_each, heads=4, key_heads=2), mask)


@pytest.mark.parametrize("additive", [False, True])
def test_rows_that_see_nothing(backend, additive):
    q, k, v = make_qkv(backend, 37, 200)
    visible = backend.randn(37, 200) > 0
    visible[3] = False
    visible[4, :150] = False
    mask = backend.randn(37, 200).masked_fill(~visible, -math.inf) if additive else visible
    out, lse = run_and_check(q, k, v, mask, causal=True)
    assert not out[:, 3].any()
    assert (lse[:, :, 3] == -math.inf).all()


@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
def test_a_large_finite_mask_is_a_bias(backend, dtype):
    q, k, v = make_qkv(backend, 37, 200)
    mask = torch.zeros(37, 200, dtype=dtype, device=backend.device)
    mask[:, :130] = torch.finfo(dtype).min
    mask[5] = torch.finfo(dtype).min
    mask[6, 140] = torch.finfo(dtype).max
    out, lse = flash_attn(q, k, v, mask)
    assert lse.isfinite().all()
    assert_same_bits(out[:, 6], v[:, 140])
    for rows in (slice(5), slice(5, 6), slice(7, None)):
        assert_accurate(out[:, rows], q[:, rows], k, v, mask[rows])


@pytest.mark.core
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("filler", [math.nan, math.inf])
def test_padding_has_no_effect(backend, filler, causal):
    lengths_q, lengths_k = [70, 1, 33, 0, 5], [150, 65, 7, 9, 0]
    q, k, v = make_qkv(backend, 70, 150, batch=5)
    mask = backend.randn(5, 1, 70, 150)
    options = {
        "causal": causal,
        "seqlens_q": int32(lengths_q, backend),
        "seqlens_k": int32(lengths_k, backend),
    }
    clean, clean_masked = run_and_check(q, k, v, **options), run_and_check(q, k, v, mask, **options)
    for b, (queries, keys) in enumerate(zip(lengths_q, lengths_k, strict=True)):
        q[b, queries:] = k[b, keys:] = v[b, keys:] = mask[b, :, queries:] = mask[b, :, :, keys:] = filler
        sequence = q[b : b + 1, :queries], k[b : b + 1, :keys], v[b : b + 1, :keys]
        assert_accurate(clean[0][b : b + 1, :queries], *sequence, causal=causal)
        assert not clean[0][b, queries:].any()
    assert_same_bits(flash_attn(q, k, v, **options), clean)
    assert_same_bits(flash_attn(q, k, v, mask, **options), clean_masked)


def test_lengths_out_of_range_are_clamped(backend):
    q, k, v = make_qkv(backend, batch=3)

    def run(lengths_q, lengths_k):
        return flash_attn(
            q, k, v, causal=True, seqlens_q=int32(lengths_q, backend), seqlens_k=int32(lengths_k, backend)
        )

    assert_same_bits(run([2**31 - 1, -4, 9], [84, 9, -(2**31)]), run([37, 0, 9], [83, 9, 0]))


@pytest.mark.parametrize("scale", [1e8, -1e8])
def test_logits_of_1e9_pick_the_largest(backend, scale):
    q, k, v = make_qkv(backend, 37, 200)
    out, lse = run_and_check(q, k, v, scale=scale)
    assert lse.min() > 1e9
    best = (torch.einsum("bihd,bjhd->bihj", q.double(), k.double()) * scale).argmax(3, keepdim=True)
    assert_same_bits(out, v.gather(1, best.expand_as(out)))


@pytest.mark.core
def test_scores_past_the_range_of_float16(backend):
    q, k, v = make_qkv(backend)
    run_and_check(q * 200, k * 200, v)


@pytest.mark.parametrize("scale", [-0.2, 0.0])
def test_scale_that_is_not_positive(backend, scale):
    run_and_check(*make_qkv(backend, 70, 200), scale=scale, causal=True)


@pytest.mark.parametrize("backend", ["gfx90a", "gpu", "gpu-portable"], indirect=True)
@pytest.mark.parametrize("top_key", [0, 4095])
def test_small_probabilities_are_not_flushed(backend, top_key):
    """gfx90a's matrix units flush float16 subnormals such as exp(-11). Together these weigh 6%."""
    q, k, v = (torch.zeros_like(x) for x in make_qkv(backend, 130, 4096, batch=1, heads=1))
    q[..., 0], k[:, top_key, :, 0] = 1, 11
    v += 1
    v[:, top_key] = 0
    out, _ = run_and_check(q, k, v, scale=1.0)
    rest = 4095 * math.exp(-11)
    torch.testing.assert_close(out, torch.full_like(out, rest / (1 + rest)))


@pytest.mark.core
@pytest.mark.parametrize("window", [(0, 0), (17, 0), (-1, 9), (70, -1), (3, 80), (2**40, 2**62)], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(1, 256), (140, 300), (150, 40)])
def test_windows(one_of_each, queries, keys, window):
    run_and_check(*make_qkv(one_of_each, queries, keys), window_left=window[0], window_right=window[1])


@pytest.mark.core
@pytest.mark.parametrize("top_left", [False, True])
@pytest.mark.parametrize(
    "names",
    ["softcap", "alibi_slopes", "sinks", "softcap alibi_slopes sinks mask window_left causal seqlens_k"],
)
def test_options(backend, names, top_left):
    options = {
        "softcap": 1.5,
        "alibi_slopes": backend.randn(2, 4).abs() / 8,
        "sinks": backend.randn(4, dtype=BF16) * 3,
        "mask": backend.randn(70, 150),
        "window_left": 50,
        "causal": True,
        "seqlens_k": int32([150, 41], backend),
    }
    q, k, v = make_qkv(backend, 70, 150, heads=4, key_heads=2)
    run_and_check(q, k, v, causal_top_left=top_left, **{name: options[name] for name in names.split()})


@pytest.mark.parametrize("keys", [0, 2])
def test_a_row_with_only_its_sink(one_of_each, keys):
    sinks = torch.tensor([2.5, -math.inf], device=one_of_each.device)
    out, lse = run_and_check(*make_qkv(one_of_each, 5, keys), causal=True, sinks=sinks)
    assert not out[:, :3].any()
    torch.testing.assert_close(lse[:, :, :3], sinks[:, None].expand(2, 2, 3))


@pytest.mark.parametrize("empty", ["batch", "queries", "keys", "heads"])
def test_empty_inputs(backend, empty):
    q, k, v = make_qkv(backend, **{empty: 0})
    out, lse = flash_attn(q, k, v, causal=True)
    assert_same_bits(out, torch.zeros_like(q))
    assert_same_bits(lse, torch.full_like(q[..., 0].transpose(1, 2), -math.inf, dtype=F32))
    assert out.numel() > 0 or hipattn.explain(flash_attn, q, k, v).launches == ()


@pytest.mark.parametrize("kernel_backend", ["gfx942", "gfx1030", "gpu", "gpu-portable"], indirect=True)
def test_float32_sums_the_widest_heads_accurately(kernel_backend):
    for _ in range(8):
        run_and_check(*make_qkv(kernel_backend, 70, 100, size=512, dtype=F32))
