"""What `flash_attn_with_kvcache` computes and writes, and what it leaves alone."""

import math
import re

import pytest
import torch

from hipattn._testing.guard_pages import guarded, guarded_empty
from tests import PROJECT
from tests.ops.attention.helpers import assert_same_bits, int32
from tests.ops.kv_cache.helpers import (
    copy_of,
    make_call,
    map_tensors,
    reference,
    results_of,
    run_and_check,
    with_kvcache,
)

INT_MIN, INT_MAX = -(2**31), 2**31 - 1

LAYOUTS = {
    "dense": {},
    "larger cache": {"sequences": 5},
    "indexed": {"sequences": 5, "cache_batch_idx": [4, 1]},
    "left padding": {"cache_leftpad": [37, 5]},
    "indexed, left padding": {"sequences": 3, "cache_batch_idx": [2, 0], "cache_leftpad": [1, 2]},
    "pages of 16": {"page_size": 16},
    "pages of 48": {"page_size": 48},
    "pages of 256": {"page_size": 256, "capacity": 512},
    "pages, left padding": {"page_size": 16, "cache_leftpad": [21, 0]},
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
dense_and_paged = pytest.mark.parametrize("page_size", [None, 16])


@pytest.mark.core
@each_layout
def test_append_and_attend(backend, layout):
    """The new tokens cross the end of a page."""
    run_and_check(make_call(backend, (47, 5), causal=True, rotary_dim=32, **layout))


@each_layout
@pytest.mark.parametrize("splits", [0, 1, 3])
def test_decoding_without_an_append(one_of_each, layout, splits):
    run_and_check(make_call(one_of_each, (96, 0), queries=1, new=None, num_splits=splits, **layout))


@pytest.mark.parametrize("layout", [{"cache_leftpad": [3, 70]}, {"page_size": 16}], ids=["padded", "paged"])
@pytest.mark.parametrize("splits", [0, 1, 7, 128])
def test_split_kv_over_many_tiles(backend, layout, splits):
    run_and_check(make_call(backend, (397, 90), capacity=400, key_heads=1, num_splits=splits, **layout))


@dense_and_paged
def test_a_chunk_of_prefill(backend, page_size):
    shape = {"queries": 70, "new": 70, "capacity": 208, "heads": 2, "page_size": page_size}
    run_and_check(make_call(backend, (0, 138), causal=True, rotary_dim=64, **shape))


@dense_and_paged
def test_a_prefill_that_fills_the_gpu(gpu, page_size):
    shape = {"queries": 500, "new": 500, "capacity": 1024, "heads": 16, "size": 128, "page_size": page_size}
    options = {"causal": True, "rotary_dim": 128, "cache_leftpad": [0, 3, 200], "dtype": torch.bfloat16}
    run_and_check(make_call(gpu, (0, 77, 524), **shape, **options))


@pytest.mark.parametrize("layout", ["indexed, left padding", "pages of 16"])
@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("option", ["window", "causal window", "softcap", "alibi", "sinks", "all"])
def test_options(one_of_each, layout, splits, option):
    options = {
        "window": {"window_size": (20, 1)},
        "causal window": {"window_size": (0, 5), "causal": True},
        "softcap": {"softcap": 2.0, "softmax_scale": 0.5},
        "alibi": {"alibi_slopes": one_of_each.randn(2, 4).abs() / 8},
        "sinks": {"sinks": 3 * one_of_each.randn(4, dtype=torch.float16)},
    }
    options["all"] = {**options["window"], **options["softcap"], **options["alibi"], **options["sinks"]}
    run_and_check(make_call(one_of_each, num_splits=splits, **LAYOUTS[layout], **options[option]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("rotary_dim", [0, 2, 10, 24, 32, 64])
@pytest.mark.parametrize("float_tables", [False, True])
def test_rotary(one_of_each, dtype, interleaved, rotary_dim, float_tables):
    call = make_call(one_of_each, dtype=dtype, rotary_dim=rotary_dim, rotary_interleaved=interleaved)
    if float_tables:
        call.update(rotary_cos=call["rotary_cos"].float(), rotary_sin=call["rotary_sin"].float())
    run_and_check(call)


@pytest.mark.parametrize(
    ("options", "positions"),
    [
        ({}, [2, 2, 2]),
        ({"causal": True}, [2, 3, 4]),
        ({"window_size": (50, -1)}, [2, 3, 4]),
        ({"window_size": (-1, 50)}, [2, 3, 4]),
        ({"causal": True, "cache_leftpad": [1]}, [2, 3, 4]),
    ],
)
def test_the_positions_that_rotate_queries(one_of_each, options, positions):
    """Row p of the tables multiplies by p. Every key is then the same, so lse shows the query's factor."""
    call = make_call(
        one_of_each, [2], new=0, heads=1, key_heads=1, rotary_dim=64, softmax_scale=1 / 64, **options
    )
    call["q"].fill_(1)
    call["k_cache"].fill_(1)
    call["rotary_cos"].copy_(torch.arange(96)[:, None])
    call["rotary_sin"].zero_()
    call["cache_seqlens"].fill_(12)
    _, lse = with_kvcache(**call, return_softmax_lse=True)
    call["q"].zero_()
    _, log_of_keys = with_kvcache(**call, return_softmax_lse=True)
    assert (lse - log_of_keys - 10).flatten().tolist() == pytest.approx(positions, abs=1e-4)


@pytest.mark.parametrize(("queries", "new"), [(5, 2), (1, 4), (0, 2), (2, 0)])
def test_queries_and_new_tokens_differ_in_number(one_of_each, queries, new):
    run_and_check(make_call(one_of_each, (9, 0), queries=queries, new=new, causal=True, rotary_dim=16))


@pytest.mark.parametrize(("size", "value_size"), [(0, 40), (40, 0), (512, 300)])
def test_head_sizes_that_differ(one_of_each, size, value_size):
    shape = {"size": size, "value_size": value_size, "rotary_dim": size, "page_size": 16}
    run_and_check(make_call(one_of_each, rotary_interleaved=False, **shape))


@pytest.mark.parametrize("empty", ["batch", "cache", "pages", "table"])
def test_empty(one_of_each, empty):
    call = make_call(one_of_each, page_size=16 if empty in ("pages", "table") else None)
    if empty == "batch":
        call = map_tensors(lambda x: x[:0], call)
    elif empty == "table":
        call["block_table"] = call["block_table"][:, :0]
    else:
        for name in ("k_cache", "v_cache"):
            call[name] = call[name].narrow(0 if empty == "pages" else 1, 0, 0)
    assert with_kvcache(**call).isnan().all()
    del call["k"], call["v"]
    out, lse, *_ = results_of(call | {"cache_seqlens": torch.zeros_like(call["cache_seqlens"])})
    assert_same_bits(out, torch.zeros_like(call["q"]))
    assert_same_bits(lse, torch.full_like(lse, -math.inf))


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_float64_on_the_cpu(backend):
    call = make_call(backend, dtype=torch.float64, causal=True, rotary_dim=32, page_size=16)
    expected = reference(call, torch.float64)
    torch.testing.assert_close(results_of(call), expected, rtol=0, atol=1e-13)


def test_lengths_as_a_number_or_left_out(one_of_each):
    call = make_call(one_of_each, (93, 93), rotary_dim=16)
    expected = run_and_check(copy_of(call))
    assert_same_bits(results_of({**call, "cache_seqlens": 93}), expected)
    caches = {name: call[name] for name in ("q", "k_cache", "v_cache")}
    assert_same_bits(with_kvcache(**caches), with_kvcache(**caches, cache_seqlens=96))


@pytest.mark.parametrize("dirt", [math.nan, math.inf])
@pytest.mark.parametrize("layout", ["dense", "left padding", "paged"])
def test_dirty_cache(backend, dirt, layout):
    options = {
        "dense": {"capacity": 3},
        "left padding": {"capacity": 3, "cache_leftpad": [0, 1]},
        "paged": {"capacity": 32, "page_size": 16, "block_table": [[0, 2], [1, 3]]},
    }[layout]
    call = make_call(backend, (1, 3), queries=1, new=None, heads=1, key_heads=1, **options)
    unused = torch.ones(call["k_cache"].shape[:2], dtype=torch.bool)
    unused[0, :1] = unused[1, int(layout == "left padding") : 3] = False
    call["k_cache"][unused] = call["v_cache"][unused] = 0
    expected = run_and_check(call)[:2]
    call["k_cache"][unused] = call["v_cache"][unused] = dirt
    assert_same_bits(with_kvcache(**call, return_lse=True), expected)


@pytest.mark.parametrize("backend", ["cpu", "gfx942", "gfx1151", "gpu", "gpu-portable"], indirect=True)
@dense_and_paged
@pytest.mark.parametrize("size", [1, 7, 46])
@pytest.mark.parametrize("first", [0, 1], ids=["aligned", "unaligned"])
def test_odd_head_sizes_leave_their_neighbours_alone(backend, page_size, size, first):
    call = make_call(backend, queries=1, size=size, rotary_dim=size, page_size=page_size)
    wider = {}
    for name in ("k_cache", "v_cache"):
        wider[name] = call[name].new_full((*call[name].shape[:3], 48), 77)
        call[name] = wider[name][..., first : first + size].copy_(call[name])
    run_and_check(call)
    for tensor in wider.values():
        assert (tensor[..., :first] == 77).all()
        assert (tensor[..., first + size :] == 77).all()


def _at_offset(offset):
    return lambda x: x.new_empty(offset + x.numel())[offset:].view(x.shape).copy_(x)


def _reversed_dimensions(x):
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


STRIDES = {
    **{f"offset {offset}": _at_offset(offset) for offset in (1, 2, 3)},
    "reversed dimensions": _reversed_dimensions,
    "every other": lambda x: torch.stack([x, x], -1)[..., 0],
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2) if x.dim() == 4 else x.clone(),
}


@pytest.mark.parametrize("restride", STRIDES.values(), ids=STRIDES)
@pytest.mark.parametrize("layout", ["indexed, left padding", "pages of 16"])
@pytest.mark.parametrize("interleaved", [True, False])
def test_any_strides_give_the_same_bits(one_of_each, restride, layout, interleaved):
    call = make_call(
        one_of_each, causal=True, rotary_dim=32, rotary_interleaved=interleaved, **LAYOUTS[layout]
    )
    strided = map_tensors(restride, call)
    assert_same_bits(results_of(strided), run_and_check(call))


def test_broadcast_inputs(one_of_each):
    call = make_call(one_of_each, rotary_dim=32)
    for name in ("q", "k", "v", "cache_seqlens", "rotary_sin"):
        call[name] = call[name][:1].expand_as(call[name])
    run_and_check(call)


def test_sequences_that_share_a_prefix(one_of_each):
    run_and_check(make_call(one_of_each, (20, 16), capacity=32, page_size=16, block_table=[[3, 1], [3, 0]]))


@dense_and_paged
def test_offsets_past_32_bits(one_of_each, page_size):
    call = make_call(one_of_each, (5, 9), capacity=16, page_size=page_size)
    if page_size:
        call["block_table"] = int32([[1], [0]], one_of_each)
    for name in ("k_cache", "v_cache"):
        size, stride = (2, 16, 2, 64), (2**31, 128, 64, 1)
        if one_of_each.is_gpu:
            far_apart = torch.empty_strided(size, stride, dtype=torch.float16, device="cuda")
        else:
            far_apart = guarded_empty(size, stride, torch.float16)
        call[name] = far_apart.copy_(call[name][:2])
    run_and_check(call)


OUT_OF_RANGE = {
    "lengths": {"lengths": (INT_MAX, INT_MIN, -1, 93, 94, 96)},
    "lengths, paged": {"lengths": (INT_MAX, INT_MIN, -1, 93, 94, 96), "page_size": 16},
    "left padding": {"lengths": (9, 9, 9, 9), "cache_leftpad": [INT_MAX, INT_MIN, 11, 50]},
    "indices": {
        "lengths": (9, 19, 29, 39, 49),
        "sequences": 3,
        "cache_batch_idx": [-1, 3, INT_MAX, INT_MIN, 1],
    },
    "pages": {
        "lengths": (15, 14, 15, 2),
        "capacity": 32,
        "page_size": 16,
        "block_table": [[2, -1], [10, 3], [INT_MIN, INT_MAX], [4, -1]],
    },
    "rotary positions": {"lengths": (95, 90), "queries": 9, "new": 1},
}


@pytest.mark.parametrize("out_of_range", OUT_OF_RANGE.values(), ids=OUT_OF_RANGE)
@pytest.mark.parametrize("side", ["start", "end"])
def test_indices_out_of_range_give_nan_and_append_nowhere_else(backend, out_of_range, side):
    call = make_call(
        backend, causal=True, rotary_dim=32, num_splits=2 if side == "end" else 1, **out_of_range
    )
    run_and_check(call if backend.is_gpu else map_tensors(lambda x: guarded(x, side), call))


@pytest.mark.parametrize("queries", [1, 300])
def test_decode_past_the_end_or_on_a_missing_row_gives_nan(backend, queries):
    """Without rotary tables or an append. On a GPU, the many queries take another kernel."""
    sequences = 24 if backend.is_gpu else 1
    call = make_call(
        backend,
        (97, -1, 96, 5, 0) * sequences,
        queries=queries,
        new=None,
        cache_batch_idx=[0, 1, 2, -1, -1] * sequences,
    )
    out, *_ = run_and_check(call)
    assert out.isnan().flatten(1).all(1).tolist() == [True, True, False, True, False] * sequences


@pytest.mark.parametrize("num_splits", [1, 3])
@pytest.mark.parametrize("entry", [0, 70, 299])
def test_a_bad_page_is_found_anywhere_in_a_long_table(one_of_each, num_splits, entry):
    call = make_call(one_of_each, (4800, 20), queries=1, new=None, capacity=4800, page_size=16, key_heads=1)
    call["block_table"][0, entry] = -1
    out = with_kvcache(**call, num_splits=num_splits)
    assert out[0].isnan().all()
    assert out[1].isfinite().all()


@pytest.mark.parametrize("num_splits", [1, 2])
@pytest.mark.parametrize("window", [111, 108, 47])
def test_keys_before_the_window_have_no_effect(backend, window, num_splits):
    call = make_call(backend, (128,), queries=1, new=None, capacity=128, page_size=16)
    call |= {"window_size": (window, 0), "num_splits": num_splits}
    expected = run_and_check(call)[:2]
    pages, unseen = call["block_table"][0], torch.arange(127 - window, device=backend.device)
    for name in ("k_cache", "v_cache"):
        call[name][pages[unseen // 16], unseen % 16] = math.nan
    assert_same_bits(results_of(call)[:2], expected)
    pages[: len(unseen) // 16] = -1
    assert_same_bits(results_of(call)[:2], expected)


@pytest.mark.parametrize("side", ["start", "end"])
@dense_and_paged
def test_odd_sizes_beside_unmapped_pages(backend, side, page_size):
    options = {"block_table": [[0, 1], [2, 5]]} if page_size else {}
    call = make_call(backend, (0, 29), capacity=32, size=46, rotary_dim=46, page_size=page_size, **options)
    run_and_check(call if backend.is_gpu else map_tensors(lambda x: guarded(x, side), call))


def test_the_example_in_the_docs(one_of_each):
    page = (PROJECT / "docs/guide/decoding.md").read_text()
    example = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0]
    names = {}
    exec(re.sub(r"(?m)^device = .*$", f'device = "{one_of_each.device}"', example), names)
    assert names["lengths"].tolist() == [24, 24]
    assert names["out"].shape == (2, 1, 8, 64)
    assert names["out"].isfinite().all()
