"""The forward's shortcuts for unaligned rows, short last tiles and short sequences."""

import pytest
import torch

from hipattn._testing.guard_pages import guarded
from tests.cli.tuning_helpers import compute_units, kernels_of, shrink
from tests.ops.attention.helpers import assert_same_bits, flash_attn, make_qkv, run_and_check

F16 = torch.float16


@pytest.fixture(autouse=True)
def _one_compute_unit(backend, monkeypatch):
    shrink(backend, monkeypatch)


def among_nans(tensor, offset):
    """A copy whose rows start `offset` elements into rows of an odd length."""
    size = tensor.size(-1)
    wider = tensor.new_full((*tensor.shape[:-1], (size + offset + 1) | 1), torch.nan)
    return wider[..., offset : offset + size].copy_(tensor)


@pytest.mark.parametrize("size", range(33, 41))
@pytest.mark.parametrize(
    ("backend", "queries"),
    [("gfx942", 20), ("gfx1151", 100), ("gfx1201", 100), ("gpu-portable", 20), ("gpu-portable", 250)],
    indirect=["backend"],
)
def test_rows_of_every_length_and_alignment(backend, queries, size):
    heads = compute_units(backend)
    qkv = make_qkv(backend, queries, 70, batch=1, heads=heads, size=size, value_size=size - 25, dtype=F16)
    expected = run_and_check(*qkv)
    assert_same_bits(flash_attn(*(among_nans(x, offset) for offset, x in enumerate(qkv))), expected)
    if backend.is_emulated:
        for side in ("start", "end"):
            assert_same_bits(flash_attn(*(guarded(x, side) for x in qkv)), expected)


@pytest.mark.parametrize(
    ("backend", "size"),
    [("gfx1151", 59), ("gfx1201", 64), *(("gpu-portable", size) for size in (27, 59, 64, 80, 100))],
    indirect=["backend"],
)
def test_whole_tiles_of_aligned_columns(backend, size):
    qkv = make_qkv(backend, 230, 200, batch=1, heads=compute_units(backend), size=size, dtype=F16)
    columns = (x.movedim(1, 3).contiguous().movedim(3, 1) for x in qkv)
    assert_same_bits(flash_attn(*columns), run_and_check(*qkv))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("keys", [1, 16, 17, 193, 208, 209])
@pytest.mark.parametrize(
    ("backend", "size"),
    [
        ("gfx1151", 64),
        ("gfx1201", 64),
        *(("gpu-portable", size) for size in (32, 64, 80, 100, 128, 192, 256)),
    ],
    indirect=["backend"],
)
def test_a_short_last_tile_of_keys(backend, size, keys, causal):
    qkv = make_qkv(backend, 230, keys, batch=1, heads=compute_units(backend), size=size, dtype=F16)
    assert not kernels_of(flash_attn, *qkv)[0].endswith(", 0>")
    run_and_check(*qkv, causal=causal)


@pytest.mark.parametrize(
    ("backend", "queries", "size", "variant"),
    [
        ("gfx1151", 100, 104, 1),
        ("gfx1151", 100, 100, 2),
        ("gfx942", 200, 100, 1),
        ("gpu-portable", 256, 64, 1),
        ("gpu-portable", 257, 64, 2),
        ("gpu-portable", 50, 59, 2),
        ("gpu-portable", 256, 100, 2),
    ],
    indirect=["backend"],
)
def test_the_alternative_tiles_serve_calls_that_they_suit(backend, queries, size, variant):
    qkv = make_qkv(backend, queries, 150, batch=1, heads=compute_units(backend), size=size, dtype=F16)
    assert kernels_of(flash_attn, *qkv)[0].endswith(f", {variant}>")
    run_and_check(*qkv)
