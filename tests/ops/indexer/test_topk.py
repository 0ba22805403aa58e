"""Top-k and paged keys."""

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
    expected_scores,
    expected_topk,
    int32,
    make_inputs,
    pack,
    paginate,
    visible_keys,
)


def check_topk(q, k, weights, topk, **options):
    scores = hipattn.indexer_scores(q, k, weights, **options)
    expected = expected_topk(scores, visible_keys(q, k, **options), topk)
    assert_same(hipattn.indexer_topk(q, k, weights, topk, **options), expected)


def check_topk_of(scores, topk, backend):
    """Every dot product is 1, so `k_scale` sets the scores."""
    q = torch.ones(1, 1, 128, dtype=BF16, device=backend.device) / 128
    k = torch.ones_like(q[0]).expand(len(scores), 128)
    weights, scores = torch.ones_like(q[..., 0]), scores.to(backend.device)
    expected = expected_topk(scores[None], torch.ones_like(scores[None], dtype=torch.bool), topk)
    assert_same(hipattn.indexer_topk(q, k, weights, topk, k_scale=scores, scale=0.5), expected)


def test_topk(backend):
    inputs = make_inputs(backend, 4, 1500, 3)
    check_topk(*inputs, 100, causal=True, pos0=1400, k_start=int32([[0, 1350, 1500, 700]] * 2, backend))


@pytest.mark.parametrize("topk", [1, 512, 2048, 2049, 7000, 9001])
def test_lists_of_any_length(one_of_each, topk):
    check_topk_of(torch.randn(9000), topk, one_of_each)


@pytest.mark.parametrize("levels", [1, 3])
def test_ties_go_to_the_lower_key(one_of_each, levels):
    check_topk_of(torch.randint(levels, (13_000,)).float(), 5000, one_of_each)


def test_nan_comes_first_and_a_visible_key_is_listed_whatever_its_score(one_of_each):
    scores = torch.tensor([-0.0, -torch.inf, 0.0, torch.nan, 1e-30, -0.0, torch.inf, -torch.nan, -1e-30])
    check_topk_of(scores, 10, one_of_each)
    check_topk_of(scores.repeat(200), 900, one_of_each)


@pytest.mark.parametrize("one_of_each", ["gfx942", "gpu"], indirect=True)
@pytest.mark.parametrize(("batch", "tokens"), [(1, 3), (3, 1)])
def test_topk_scores_a_window_of_rows_at_a_time(one_of_each, batch, tokens):
    """Each row would fill half of the workspace, but sees few keys."""
    keys, seen = 2**24, 90
    q, k, weights = make_inputs(one_of_each, tokens, 1, batch=batch)
    k_scale = one_of_each.randn(1, keys).expand(batch, keys)
    k_start = int32(torch.arange(3).view(batch, tokens) * 10, one_of_each)
    options = {"k_start": k_start, "causal": True, "pos0": seen - tokens}
    call = (hipattn.indexer_topk, q, k.expand(batch, keys, 128), weights, 60)
    assert hipattn.explain(*call).workspace_bytes == 2 * keys * 4
    short = hipattn.indexer_topk(
        q, k.expand(batch, seen, 128), weights, 60, k_scale=k_scale[:, :seen], **options
    )
    assert_same(call[0](*call[1:], k_scale=k_scale, **options), short)


@pytest.mark.parametrize("one_of_each", ["cpu"], indirect=True)
def test_the_cpu_lists_a_block_of_rows_at_a_time(one_of_each, monkeypatch):
    monkeypatch.setattr("hipattn._ops.indexer.reference._BLOCK_ELEMENTS", 3000)
    check_topk(*make_inputs(one_of_each, 5), 80, causal=True, pos0=60)


@pytest.mark.parametrize(("batch", "keys", "topk"), [(0, 5, 4), (2, 0, 4), (2, 5, 0)])
def test_empty_topk(one_of_each, batch, keys, topk):
    lists = hipattn.indexer_topk(*make_inputs(one_of_each, 3, keys, batch=batch), topk)
    assert_same(lists, int32(torch.full((batch, 3, topk), -1), one_of_each))


def make_paged(backend, tokens, page_size, dtype, k_dtype=None):
    """Three sequences of up to 384 keys. Past their ends, the cache holds NaN and the table nonsense."""
    q, k, weights = make_inputs(backend, tokens, 384, 64, batch=3, dtype=dtype, k_dtype=k_dtype)
    k_scale, lengths = backend.randn(3, 384), int32([384, 1, 259], backend)
    k_end = lengths[:, None] + int32(range(1 - tokens, 1), backend)
    expected = expected_scores(q, k, weights, k_scale=k_scale, k_end=k_end)

    unused = torch.arange(384, device=backend.device) >= lengths[:, None]
    k = k.float().masked_fill(unused[..., None], torch.nan).to(k.dtype)
    pages, scales, table = paginate(k, k_scale.masked_fill(unused, torch.nan), page_size)
    table = torch.where(unused[:, ::page_size], int32([[0], [-1], [2**31 - 1]], backend), table)
    return (q, pages, weights, table, lengths), scales, k_end, expected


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


def test_max_keys_cuts_or_pads_each_row(one_of_each):
    (*inputs, lengths), scales, _, expected = make_paged(one_of_each, 1, 64, BF16)
    for max_keys in (0, 100, 700):
        scores = hipattn.paged_indexer_scores(*inputs, lengths, k_scale=scales, max_keys=max_keys)
        assert_scores(scores, torch.nn.functional.pad(expected, (0, 316), value=-torch.inf)[..., :max_keys])
