"""The indexer against the scorers of transformers' DeepSeek models, with random weights."""

import pytest
import torch

import hipattn
from tests.ops.indexer.helpers import assert_scores

SIZES = {"hidden_size": 48, "index_n_heads": 64, "index_head_dim": 128}
SCALE = (64 * 128) ** -0.5


@torch.no_grad()
def test_deepseek_v32(one_of_each, monkeypatch):
    model = pytest.importorskip("transformers.models.deepseek_v32.modeling_deepseek_v32")
    if not hasattr(model, "select_indexer_tokens"):
        pytest.skip("this version of transformers arranges the indexer in another way")
    config = model.DeepseekV32Config(q_lora_rank=32, index_topk=16, **SIZES)
    indexer = model.DeepseekV32Indexer(config, 0).to(one_of_each.device)
    hidden, residual = one_of_each.randn(2, 40, 48), one_of_each.randn(2, 40, 32)
    unrotated = torch.ones(2, 40, config.qk_rope_head_dim, device=one_of_each.device)
    counts = torch.arange(41, device=one_of_each.device).expand(2, 41)

    def run_model():
        return indexer(hidden, residual, (unrotated, 0 * unrotated), counts)

    inputs = (
        indexer.wq_b(residual).view(2, 40, 64, 128),
        indexer.k_norm(indexer.wk(hidden)),
        indexer.weights_proj(hidden),
    )
    assert hipattn.indexer_topk(*inputs, 16, scale=SCALE, causal=True).tolist() == run_model().tolist()
    monkeypatch.setattr(model, "select_indexer_tokens", lambda scores, *_, **__: scores)
    assert_scores(hipattn.indexer_scores(*inputs, scale=SCALE), run_model().double())


@torch.no_grad()
def test_deepseek_v4(one_of_each):
    model = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    if not hasattr(model, "select_compression_indices"):
        pytest.skip("this version of transformers arranges the indexer in another way")
    scorer = model.DeepseekV4IndexerScorer(model.DeepseekV4Config(**SIZES)).to(one_of_each.device)
    hidden = one_of_each.randn(2, 30, 48)
    q, k = (
        one_of_each.randn(2, 30, 64, 128, dtype=torch.bfloat16),
        one_of_each.randn(2, 20, 128, dtype=torch.bfloat16),
    )
    scores, inputs = scorer(q, k, hidden), (q, k, scorer.weights_proj(hidden))
    assert_scores(hipattn.indexer_scores(*inputs, scale=SCALE), scores.double())

    counts = torch.arange(81, device=one_of_each.device).expand(2, 81)
    lists = hipattn.indexer_topk(*inputs, 16, scale=SCALE, causal=True, pos0=50, ratio=4)
    assert lists.tolist() == model.select_compression_indices(scores, counts, 16, 4).tolist()
