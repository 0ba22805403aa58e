"""Paged keys. A sequence that sees a key with no place in the cache gets NaN, and disturbs no other."""

import pytest
import torch

import hipattn
from hipattn._testing.guard_pages import guarded
from tests.ops.indexer.helpers import (
    BF16,
    FN,
    FNUZ,
    assert_same,
    assert_scores,
    by_key,
    expected_scores,
    expected_topk,
    int32,
    make_inputs,
    pack,
)
from tests.ops.indexer.paged_helpers import KEYS, assert_voids, make_call, make_paged, results, with_page


@pytest.mark.parametrize("backend", ["cpu", "gfx942", "gfx1151", "gfx1030", "gpu"], indirect=True)
def test_a_page_that_does_not_exist_voids_its_sequence(backend):
    call = make_call(backend)
    good = results(call)
    for entry, page in [(0, -1), (20, len(call["k_cache"])), (43, 2**31 - 1)]:
        assert_voids(1, with_page(call, 1, entry, page), good)


@pytest.mark.parametrize("path", ["matrix", "scalar", "rocwmma"])
@pytest.mark.parametrize(
    ("dtype", "is_fast"), [(BF16, False), (FN, False), (FN, True), (FNUZ, False)], ids=str
)
def test_every_kernel_voids_a_sequence(gpu, path, dtype, is_fast):
    if "no rocWMMA" in hipattn.explain(hipattn.indexer_scores, *make_inputs(gpu)).passed_over.get(path, ""):
        pytest.skip("this build has no rocWMMA kernel for the GPU")
    call = make_call(gpu, 64, dtype, keys=2**16) | {"use_fast_accum": is_fast}
    with hipattn.kernel_path(path):
        good = results(call)
        for entry, page in [(0, -1), (1000, -(2**31)), (1023, 2**31 - 1)]:
            assert_voids(0, with_page(call, 0, entry, page), good)


def test_a_long_table_is_checked_to_its_end(one_of_each):
    call = make_call(one_of_each, 1, keys=2200, heads=1)
    good = results(call)
    for entry in (2047, 2048, 2199):
        assert_voids(0, with_page(call, 0, entry, -1), good)


def test_the_page_of_a_hidden_key_has_no_effect(one_of_each):
    call = make_call(one_of_each)
    call["seqlens_k"] = int32([[KEYS, 1], [32, 17], [-5, 0]], one_of_each)
    for page in (-1, 2**31 - 1):
        assert_same(results(with_page(with_page(call, 1, slice(2, None), page), 2, ..., page)), results(call))
    call["max_keys"] = 400
    assert_same(results(with_page(call, 0, slice(25, None), -1)), results(call))


@pytest.mark.parametrize("backend", ["gfx942", "gfx1030"], indirect=True)
def test_no_other_page_is_read_in_place_of_a_missing_one(backend):
    """The cache claims to hold two pages, but reading either would fault."""
    call = make_call(backend)
    memory = guarded(call["k_cache"][:1].clone())
    end = memory.data_ptr() + memory.nbytes
    storage = torch._C._construct_storage_from_data_pointer(end, memory.device, memory.nbytes)
    call["k_cache"] = memory.new_empty(0).set_(storage, 0, (2, 16, 128), (0, 128, 1))
    call["k_scale"] = memory.new_empty(0, dtype=torch.float32).set_(storage, 0, (2, 16), (16, 1))
    scores, lists = results(with_page(call, slice(None), ..., -1))
    assert not scores.isfinite().any()
    assert (lists == -1).all()


@pytest.mark.parametrize("length", [KEYS + 1, 2**31 - 1])
def test_a_length_past_the_table_voids_what_needs_the_keys_there(one_of_each, length):
    call = make_call(one_of_each)
    call["seqlens_k"] = call["seqlens_k"][:, None].repeat(1, 2)
    scores, lists = results(call)
    call["seqlens_k"][0, 1] = length
    lists[0] = -1
    assert_same(results(call), (scores, lists))

    longer = torch.nn.functional.pad(scores, (0, 1), value=-torch.inf)
    longer[0, 0, :KEYS] = longer[0, 1] = torch.nan
    assert_same(results(call | {"max_keys": KEYS + 1}), (longer, lists))


def test_a_negative_length_sees_no_key(one_of_each):
    call = make_call(one_of_each)
    scores, lists = results(call)
    call["seqlens_k"][:2] = int32([-1, -(2**31)], one_of_each)
    scores[:2], lists[:2] = -torch.inf, -1
    assert_same(results(call), (scores, lists))


@pytest.mark.parametrize("dtype", [BF16, FN], ids=str)
def test_a_cache_with_no_pages_voids_each_sequence_that_sees_a_key(one_of_each, dtype):
    q, k, weights = make_inputs(one_of_each, 1, 8, dtype=dtype)
    lengths, table = int32([5, 0], one_of_each), int32([[0, 1]] * 2, one_of_each)
    cache = pack(k[:, :4], one_of_each.randn(2, 4)) if dtype == FN else k[:, :4]
    expected = expected_scores(q, k, weights * torch.nan, k_end=lengths[:, None])
    assert_scores(hipattn.paged_indexer_scores(q, cache[:0], weights, table, lengths), expected)
    assert (hipattn.paged_indexer_topk(q, cache[:0], weights, table, lengths, 3) == -1).all()


def test_a_replayed_graph_sees_a_page_go(gpu):
    call = make_call(gpu, 64, FN)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = results(call)
    good = results(call)
    call["block_table"][2, 1] = -1
    graph.replay()
    assert_same(replayed, results(call))
    assert_voids(2, call, good)


@pytest.mark.parametrize("dtype", [FN, FNUZ], ids=str)
def test_the_packed_cache_of_deepgemm_and_aiter(backend, dtype):
    for tokens, page_size, padding in [(1, 64, 0), (2, 1, 0), (1, 1, 12)]:
        (q, pages, *rest), scales, _, expected = make_paged(backend, tokens, page_size, dtype)
        cache = pack(pages, scales, padding)
        cache = guarded(cache) if backend.is_emulated else cache
        assert_scores(hipattn.paged_indexer_scores(q, cache, *rest), expected, 2e-4)


def test_a_packed_cache_with_an_fp8_type_is_decoded_by_it(one_of_each):
    (q, pages, *rest), scales, _, expected = make_paged(one_of_each, 1, 64, FN, FNUZ)
    layers = torch.stack([pack(pages, -scales), pack(pages, scales)], dim=1).view(FNUZ)
    assert_scores(hipattn.paged_indexer_scores(q, layers[:, 1], *rest), expected, 2e-4)


@pytest.mark.parametrize("page_size", [3, 128, 384])
def test_pages_of_any_size(one_of_each, page_size):
    inputs, scales, k_end, expected = make_paged(one_of_each, 3, page_size, BF16)
    scores = hipattn.paged_indexer_scores(*inputs, k_scale=scales)
    assert_scores(scores, expected)
    assert_same(hipattn.paged_indexer_scores(*inputs[:4], k_end, k_scale=scales), scores)
    lists = hipattn.paged_indexer_topk(*inputs, 300, k_scale=scales)
    assert_same(lists, expected_topk(scores, expected.isfinite(), 300))
    assert_same(hipattn.paged_indexer_topk(*inputs, 300, sorted=False, k_scale=scales), by_key(lists))


def test_max_keys_cuts_or_pads_each_row(one_of_each):
    (*inputs, lengths), scales, _, expected = make_paged(one_of_each, 1, 64, BF16)
    for max_keys in (0, 100, 700):
        scores = hipattn.paged_indexer_scores(*inputs, lengths, k_scale=scales, max_keys=max_keys)
        assert_scores(scores, torch.nn.functional.pad(expected, (0, 316), value=-torch.inf)[..., :max_keys])
