"""The forward kernel of large calls without options. On CDNA it is a pipeline that seldom rescales."""

import re

import pytest
import torch

import hipattn
from tests.cli.tuning_helpers import compute_units, kernels_of, shrink
from tests.ops.attention.gradient_helpers import check_gradients, incoming_for
from tests.ops.attention.helpers import (
    assert_accurate,
    assert_same_bits,
    flash_attn,
    int32,
    make_qkv,
    run_and_check,
)

F16, BF16 = torch.float16, torch.bfloat16
GPUS = ["gpu", "gpu-portable"]
on_both_pipelines = pytest.mark.parametrize("backend", ["gfx942", "gfx950", *GPUS], indirect=True)


@pytest.fixture(autouse=True)
def _one_unit(backend, monkeypatch):
    monkeypatch.setenv("HIPATTN_EMULATOR_BANKS", "1")
    shrink(backend, monkeypatch)


def large_qkv(backend, queries, keys, *, group=1, batch=1, size=128, dtype=BF16, **sizes):
    """With enough heads to fill the device."""
    heads = compute_units(backend)
    qkv = make_qkv(
        backend,
        queries,
        keys,
        batch=batch,
        heads=group * heads,
        key_heads=heads,
        size=size,
        dtype=dtype,
        **sizes,
    )
    if not backend.is_gpu:
        assert kernels_of(flash_attn, *qkv)[0].endswith(", 1>")
    return qkv


@pytest.mark.core
@pytest.mark.parametrize(
    ("backend", "dtype", "size", "value_size"),
    [
        ("gfx90a", BF16, 128, 128),
        ("gfx942", BF16, 128, 128),
        ("gfx942", BF16, 24, 32),
        ("gfx942", F16, 40, 64),
        ("gfx942", BF16, 256, 200),
        ("gfx950", BF16, 128, 128),
        ("gfx950", F16, 32, 16),
        ("gfx950", F16, 64, 8),
        ("gfx950", F16, 72, 72),
        ("gfx950", BF16, 192, 128),
    ],
    indirect=["backend"],
    ids=str,
)
def test_head_sizes(backend, dtype, size, value_size, capfd):
    qkv = large_qkv(backend, 83, 217, group=3, size=size, value_size=value_size, dtype=dtype)
    run_and_check(*qkv, causal=True)
    if backend.name != "gfx90a":
        assert re.findall(r"[1-9]\d* operand reads, (\d+) bank conflicts", capfd.readouterr().err) == ["0"]


@on_both_pipelines
@pytest.mark.parametrize(
    ("keys", "options"),
    [
        (1, {}),
        (33, {}),
        (128, {}),
        (100, {"causal": True}),
        (300, {"window_left": 40, "window_right": 3}),
    ],
    ids=str,
)
def test_lengths_and_windows(backend, keys, options):
    run_and_check(*large_qkv(backend, 330 if "window_left" in options else 170, keys), **options)


@pytest.mark.parametrize("backend", ["gfx942", "gpu-portable"], indirect=True)
def test_explain_names_what_the_plain_kernel_lacks(backend):
    qkv = large_qkv(backend, 170, 140)
    assert "lacks" not in str(hipattn.explain(flash_attn, *qkv))
    assert "not plain: it lacks masks" in str(hipattn.explain(flash_attn, *qkv, mask=backend.randn(170, 140)))


@on_both_pipelines
def test_padding_is_never_read(backend):
    q, k, v = large_qkv(backend, 170, 140, batch=2)
    q[0, 50:] = k[0, 71:] = v[0, 71:] = k[1] = v[1] = torch.nan
    out, _ = flash_attn(q, k, v, seqlens_q=int32([50, 170], backend), seqlens_k=int32([71, 0], backend))
    assert_accurate(out[:1, :50], q[:1, :50], k[:1, :71], v[:1, :71])
    assert not out[0, 50:].any()
    assert not out[1].any()


@on_both_pipelines
def test_packed_sequences_keep_to_their_own_keys(backend):
    q, k, v = large_qkv(backend, 750, 333, group=3, size=64, dtype=F16)
    k[:, 90:120] = v[:, 90:120] = torch.nan
    offsets = int32([0, 350, 350, 750], backend), int32([0, 90, 120, 333], backend)
    out = hipattn.flash_attn_varlen_func(q[0], k[0], v[0], *offsets, 400, 213, causal=True)[None]
    for queries, keys in ((slice(350), slice(90)), (slice(350, None), slice(120, None))):
        assert_accurate(out[:, queries], q[:, queries], k[:, keys], v[:, keys], causal=True)


@on_both_pipelines
def test_any_layout_gives_the_same_bits(backend):
    q, k, v = large_qkv(backend, 170, 101, size=120, value_size=104)
    expected, _ = run_and_check(q, k, v)
    unaligned = [torch.cat([x[..., :1], x], -1)[..., 1:] for x in (q, k, v)]
    transposed = [x.transpose(1, 3).contiguous().transpose(1, 3) for x in (q, k, v)]
    for operands in (unaligned, (q, transposed[1], v), (transposed[0], k, transposed[2])):
        assert_same_bits(flash_attn(*operands)[0], expected)
    repeated = v[:, :1].expand_as(v)
    assert_same_bits(flash_attn(q, k, repeated)[0], flash_attn(q, k, repeated.contiguous())[0])


@on_both_pipelines
@pytest.mark.parametrize(("dtype", "size"), [(BF16, 128), (F16, 64)], ids=str)
def test_logits_that_rise_at_every_pace(backend, dtype, size):
    """Some rows are raised at every beat, some never, and some have logits too large to fuse."""
    q, k, v = large_qkv(backend, 200, 190, size=size, dtype=dtype)
    q[..., 0] = torch.linspace(-4, 14, 200, device=backend.device).view(-1, 1) ** 3 / 8
    k[..., 0] = torch.linspace(0, 8, 190, device=backend.device).view(-1, 1)
    out, _ = run_and_check(q, k, v)
    q[:, ::2] *= 3
    assert_same_bits(flash_attn(q, k, v)[0][:, 1::2], out[:, 1::2])


@on_both_pipelines
@pytest.mark.parametrize("scale", [1e6, 1e15])
def test_lse_at_huge_scales_is_as_exact_as_a_score(backend, scale):
    """A score whose terms cancel keeps an error that is relative to those terms, and so does lse."""
    q, k, v = large_qkv(backend, 384, 2, size=64, dtype=F16)
    _, lse = flash_attn(q, k, v, scale=scale)
    q, k = (x.double().transpose(1, 2) for x in (q, k))
    error = lse - (q @ k.mT * scale).logsumexp(-1)
    assert (error.abs() <= 2**-21 * scale * (q.abs() @ k.abs().mT).amax(-1)).all()


@on_both_pipelines
@pytest.mark.parametrize("spread", [6, 1e5])
def test_gradients_of_peaked_and_saturated_rows(backend, spread):
    q, k, v = large_qkv(backend, 170, 130)
    call = {"q": q * spread, "k": k * max(1, spread / 10), "v": v}
    check_gradients(call, incoming_for(call))
