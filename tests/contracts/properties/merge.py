"""Cases of `merge_attention`, with its gradients."""

from dataclasses import dataclass

import torch

import hipattn
from tests.contracts.properties.case import GRADIENT_SLACK, Case, beside_torch, widened, with_gradients
from tests.ops.merge.helpers import plain_merge

PARTS = ("out_a", "lse_a", "out_b", "lse_b")


@dataclass(frozen=True, kw_only=True, repr=False)
class Merge(Case):
    batch: int | None = 1
    """None leaves that dimension out, as for packed sequences."""
    queries: int = 1
    heads: int = 1
    size: int = 8
    dtype_b: torch.dtype | None = None
    """If it is not the first part's."""
    spread: float = 1.0
    """Of lse."""
    empty_share: float = 0.0
    """Of each part's rows, which saw no key."""
    into: str | None = None
    """The tensor that is passed as `out=`: "out", or a part of the result's type."""
    wanted: tuple = ()
    """The inputs that require grad."""

    @property
    def written(self):
        return (self.into,) if self.into else ()

    @property
    def summed_in_any_order(self):
        """torch's ops compute the gradients."""
        return tuple(f"d{name}" for name in self.wanted)

    def fill(self, values):
        batch = () if self.batch is None else (self.batch,)
        shape, lse_shape = (*batch, self.queries, self.heads, self.size), (*batch, self.heads, self.queries)
        types = {"a": self.dtype, "b": self.dtype_b or self.dtype}
        for part, dtype in types.items():
            name = f"out_{part}"
            values.add_normal(name, shape, dtype, may_expand=name != self.into)
            is_empty = torch.special.ndtr(values.normal(*lse_shape)) < self.empty_share
            lse = values.normal(*lse_shape) * self.spread
            lse = values.add(
                f"lse_{part}", torch.where(is_empty, torch.where(lse < 0, -torch.inf, torch.inf), lse)
            )
            values.mark_unused(name, lse.isinf().mT[..., None])
        result_type = torch.promote_types(*types.values())
        if self.into == "out":
            values.add_normal("out", shape, result_type, may_expand=False)
        if self.wanted:
            values.add_normal("grad_out", shape, result_type)
            values.add_normal("grad_lse", lse_shape, torch.float32)

    def results_of(self, merge, tensors):
        def forward(leaves):
            return dict(zip((self.into or "out", "lse"), merge(*(leaves[x] for x in PARTS)), strict=True))

        return with_gradients(forward, tensors, self.wanted)

    def run(self, tensors):
        out = tensors[self.into] if self.into else None
        return self.results_of(lambda *parts: hipattn.merge_attention(*parts, out=out), tensors)

    def errors(self, tensors, results):
        exact = self.results_of(plain_merge, widened(tensors, torch.float64))
        baseline = self.results_of(plain_merge, tensors)
        assert all(results[name].dtype == baseline[name].dtype for name in exact)
        slack = {self.into or "out": 0, "lse": 1e-5}
        return {
            name: beside_torch(results[name], exact[name], baseline[name], slack.get(name, GRADIENT_SLACK))
            for name in exact
        }
