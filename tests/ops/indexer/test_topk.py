"""The indexer's top-k selection."""

import pytest
import torch

import hipattn
from tests.ops.indexer.helpers import (
    BF16,
    assert_same,
    expected_topk,
    int32,
    make_inputs,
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


@pytest.mark.core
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
    monkeypatch.setattr("hipattn._ops.indexer.reference._CHUNK_ELEMENTS", 3000)
    check_topk(*make_inputs(one_of_each, 5), 80, causal=True, pos0=60)


@pytest.mark.parametrize(("batch", "keys", "topk"), [(0, 5, 4), (2, 0, 4), (2, 5, 0)])
def test_empty_topk(one_of_each, batch, keys, topk):
    lists = hipattn.indexer_topk(*make_inputs(one_of_each, 3, keys, batch=batch), topk)
    assert_same(lists, int32(torch.full((batch, 3, topk), -1), one_of_each))
