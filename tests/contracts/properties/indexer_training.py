"""Cases of the indexer's gradients, for the scores of all keys and of listed ones."""

from dataclasses import dataclass

import torch

import hipattn
from hipattn._testing import accuracy
from tests.contracts.properties.case import GRADIENT_SLACK, Case, Error, beside_torch, widened, with_gradients
from tests.contracts.properties.values import INT32_MAX
from tests.ops.indexer.helpers import on_grid, plain_scores, usual_share, visible_keys

OPERANDS = ("q", "k", "weights")


@dataclass(frozen=True, kw_only=True, repr=False)
class TrainedIndexer(Case):
    batch: int = 1
    tokens: int = 1
    keys: int = 1
    heads: int = 1
    size: int = 8
    weight_dtype: torch.dtype = torch.float32
    scale: float = 1.0
    has_key_scales: bool = False
    out_of_range: bool = False
    """Some bounds or listed keys are out of range."""
    topk: int | None = None
    """The length of the lists. Without them, the next four apply."""
    causal: bool = False
    pos0: int = 0
    ratio: int = 1
    bounds: tuple = ()
    wanted: tuple = OPERANDS

    def fill(self, values):
        rows = self.batch, self.tokens
        values.add("q", on_grid(values.normal(*rows, self.heads, self.size)).to(self.dtype))
        values.add("k", on_grid(values.normal(self.batch, self.keys, self.size)).to(self.dtype))
        values.add_normal("weights", (*rows, self.heads), self.weight_dtype)
        if self.has_key_scales:
            values.add_normal("k_scale", (self.batch, self.keys), torch.float32)
        if self.topk is None:
            for name in self.bounds:
                most = self.keys if name == "k_end" else self.keys // 2
                values.add_int32(
                    name, values.lengths(self.batch * self.tokens, most, self.out_of_range), rows
                )
            is_scored = visible_keys(**values.tensors, **self.causality())
            is_used = is_scored.any(1)
        else:
            indices = values.add("indices", self.draw_lists(values))
            is_scored = (indices >= 0) & (indices < self.keys)
            keys = indices.long().masked_fill(~is_scored, self.keys).flatten(1)
            is_used = is_scored.new_zeros(self.batch, self.keys + 1).scatter_(1, keys, True)[:, :-1]
        values.add_normal("grad_scores", is_scored.shape, torch.float32)
        values.mark_unused("grad_scores", ~is_scored)
        values.mark_unused("k", ~is_used[..., None])
        values.mark_unused("k_scale", ~is_used)

    def draw_lists(self, values):
        """Keys repeat, and negative entries stand anywhere."""
        shape = self.batch, self.tokens, self.topk
        shares = torch.special.ndtr(values.normal(2, *shape))
        keys = (shares[0] * self.keys).int().clamp(max=self.keys - 1)
        keys = keys.masked_fill(shares[1] < 0.2, -1).masked_fill(shares[1] < 0.02, -INT32_MAX - 1)
        if self.out_of_range:
            keys = keys.masked_fill(shares[1] > 0.9, self.keys).masked_fill(shares[1] > 0.95, INT32_MAX)
        return keys

    def causality(self):
        return {name: getattr(self, name) for name in ("causal", "pos0", "ratio") if self.topk is None}

    def results_of(self, score, tensors):
        def forward(leaves):
            inputs = {name: x for name, x in leaves.items() if name != "grad_scores"}
            return {"scores": score(**inputs, scale=self.scale, **self.causality())}

        return with_gradients(forward, tensors, self.wanted)

    def run(self, tensors):
        return self.results_of(
            hipattn.indexer_scores if self.topk is None else hipattn.sparse_indexer_scores, tensors
        )

    def errors(self, tensors, results):
        exact = self.results_of(plain_scores, widened(tensors, torch.float64))
        baseline = self.results_of(plain_scores, tensors)
        assert all(results[name].dtype == baseline[name].dtype for name in exact)
        scores = exact.pop("scores")
        is_void = scores.isnan()
        assert results["scores"][is_void].isnan().all(), "a key past the last has a score"
        ours, scores = (x.masked_fill(is_void, 0) for x in (results["scores"], scores))
        largest = scores.nan_to_num(0, 0, 0).abs().max().item() if scores.numel() else 0.0
        return {
            "scores": Error(accuracy.largest_error(ours, scores), usual_share(tensors["q"]) * largest),
            **{
                name: beside_torch(results[name], exact[name], baseline[name], GRADIENT_SLACK)
                for name in exact
            },
        }
