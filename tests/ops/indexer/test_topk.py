"""The indexer's top-k selection."""

import pytest
import torch

import hipattn
from tests.ops.indexer.helpers import (
    BF16,
    assert_same,
    by_key,
    expected_topk,
    int32,
    make_inputs,
    visible_keys,
)


def assert_lists(expected, *arguments, **options):
    assert_same(hipattn.indexer_topk(*arguments, **options), expected)
    assert_same(hipattn.indexer_topk(*arguments, sorted=False, **options), by_key(expected))


def check_topk(q, k, weights, topk, **options):
    scores = hipattn.indexer_scores(q, k, weights, **options)
    assert_lists(expected_topk(scores, visible_keys(q, k, **options), topk), q, k, weights, topk, **options)


def check_topk_of(scores, topk, backend, tokens=1, **options):
    """Every dot product is 1, so `k_scale` sets the scores. Returns the launches that select."""
    q = torch.ones(tokens, 1, 64, dtype=BF16, device=backend.device) / 64
    k = torch.ones_like(q[0]).expand(len(scores), 64)
    weights, scores = torch.ones_like(q[..., 0]), scores.to(backend.device)
    expected = expected_topk(scores.expand(tokens, -1), visible_keys(q, k, **options), topk)
    assert_lists(expected, q, k, weights, topk, k_scale=scores, scale=0.5, **options)
    plan = hipattn.explain(hipattn.indexer_topk, q, k, weights, topk)
    return [launch for launch in plan.launches if launch.kernel.startswith("IndexerSelect")]


on_each_wave_size = pytest.mark.parametrize("one_of_each", ["gfx942", "gfx1151", "gpu"], indirect=True)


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


def test_scores_that_crowd_the_sort(one_of_each):
    """Beside an infinity, the others differ only in bits that the buckets don't tell apart."""
    scores = 1 + torch.rand(5000) / 1024
    scores[77] = torch.inf
    check_topk_of(scores, 700, one_of_each)


LONG_ROWS = {
    "random": torch.randn,
    "rising": lambda keys: torch.arange(keys) - 20_000.0,
    "tied": lambda keys: torch.tensor([-torch.inf, -0.0, 0.0, -1.5])[torch.randint(4, (keys,))],
    "nan": lambda keys: torch.randn(keys).log(),
}


@on_each_wave_size
@pytest.mark.parametrize("kind", LONG_ROWS)
def test_workgroups_share_a_long_row(one_of_each, kind):
    first, last = check_topk_of(LONG_ROWS[kind](33_001), 300, one_of_each)
    assert (first.blocks, last.blocks) == (5, 1)


@on_each_wave_size
def test_a_shared_row_may_be_seen_only_in_part(one_of_each):
    """No key, too few, one whole part, and a last part with fewer keys than the list."""
    k_start, k_end = int32([[9, 32_990, 3, 1], [9, 40_000, 8195, 8200]], one_of_each)
    launches = check_topk_of(-torch.rand(33_001), 50, one_of_each, 4, k_start=k_start, k_end=k_end)
    assert len(launches) == 2


@on_each_wave_size
@pytest.mark.exhaustive
@pytest.mark.parametrize(("keys", "topk", "launches"), [(300_000, 2048, 3), (140_000, 5000, 2)])
def test_long_lists_from_longer_rows(one_of_each, keys, topk, launches):
    scores = torch.randn(keys).bfloat16().float()
    assert len(check_topk_of(scores, topk, one_of_each)) >= launches


@pytest.mark.parametrize("one_of_each", ["gfx942", "gpu"], indirect=True)
@pytest.mark.parametrize(("batch", "tokens"), [(1, 3), (3, 1)])
def test_topk_scores_a_window_of_rows_at_a_time(one_of_each, batch, tokens):
    """Each row would fill nearly half of the workspace, but sees few keys."""
    keys, seen = 2**24 - 2**20, 90
    q, k, weights = make_inputs(one_of_each, tokens, 1, batch=batch)
    k_scale = one_of_each.randn(1, keys).expand(batch, keys)
    k_start = int32(torch.arange(3).view(batch, tokens) * 10, one_of_each)
    options = {"k_start": k_start, "causal": True, "pos0": seen - tokens}
    call = (hipattn.indexer_topk, q, k.expand(batch, keys, 128), weights, 60)
    assert 2 * keys * 4 <= hipattn.explain(*call).workspace_bytes <= 128 << 20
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
    inputs = make_inputs(one_of_each, 3, keys, batch=batch)
    assert_lists(int32(torch.full((batch, 3, topk), -1), one_of_each), *inputs, topk)
