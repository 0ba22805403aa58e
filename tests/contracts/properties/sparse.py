"""Cases of `sparse_attention`, with its gradients."""

from dataclasses import dataclass

import torch

import hipattn
from tests.contracts.properties.case import GRADIENT_SLACK, Case, beside_torch, widened, with_gradients
from tests.contracts.properties.values import INT32_MAX
from tests.ops.sparse import oracle

_SLACK = {"out": 0, "lse": 1e-5, "max_logits": 1e-5}


@dataclass(frozen=True, kw_only=True, repr=False)
class Listed(Case):
    """What `sparse_attention` shares with FlashMLA's functions."""

    dtype: torch.dtype = torch.bfloat16
    batch: int = 1
    tokens: int = 1
    keys: int = 1
    key_heads: int = 1
    group: int = 1
    size: int = 8
    value_size: int = 8
    topk: int = 1
    is_ragged: bool = True
    """Some lists have negative entries between their keys, at their end, or throughout."""
    repeats_keys: bool = True
    out_of_range: bool = False
    sinks: torch.dtype | None = None
    scale: float | None = None
    spread: float = 1.0
    """Of q and k."""
    baseline_in_float32: bool = False
    """torch's logits are then not rounded to 16 bits."""

    def add_queries(self, values, size, dtype):
        heads = self.key_heads * self.group
        values.add_normal("q", (self.batch, self.tokens, heads, size), dtype, self.spread)
        if self.sinks:
            values.add_normal("sinks", (heads,), self.sinks, 3.0)

    def add_lists(self, values, name, keys, topk):
        lists = [self._list(values.integers, keys, topk) for _ in range(self.batch * self.tokens)]
        return values.add_int32(name, lists, (self.batch, self.tokens, topk))

    def _list(self, integers, keys, topk):
        if self.repeats_keys and keys > 0:
            entries = integers.choices(range(keys), k=topk)
        else:
            entries = integers.sample(range(keys), min(keys, topk)) + [-1] * (topk - keys)
        if self.is_ragged:
            (end,) = integers.choices([topk, integers.randint(0, topk), 0], [6, 3, 1])
            holes = integers.choice([0, 0.1, 0.5])
            for place in range(topk):
                if place >= end or integers.random() < holes:
                    entries[place] = integers.choice([-1, -1, -2, -INT32_MAX - 1])
        if self.out_of_range and topk > 0 and integers.random() < 0.3:
            entries[integers.randrange(topk)] = integers.choice([keys, INT32_MAX])
        return entries


def unlisted(indices, keys):
    """`[len(indices), keys]`: the keys that no list in that row of `indices` names."""
    named = indices.flatten(1).long()
    named = named.where((named >= 0) & (named < keys), keys)
    return named.new_ones((len(named), keys + 1)).scatter_(1, named, 0)[:, :keys].bool()


def errors_beside(results, exact, baseline, is_spoilt):
    """The tokens in `is_spoilt`, `[B, S]`, must be NaN throughout."""
    errors = {}
    for name, result in results.items():
        assert (result.dtype, result.shape) == (baseline[name].dtype, baseline[name].shape), name
        compared = result, exact[name], baseline[name]
        if is_spoilt.any():
            where = (is_spoilt[..., None, None] if name == "out" else is_spoilt[:, None]).expand_as(result)
            assert result[where].isnan().all(), f"{name} is not NaN for a token whose key is missing"
            compared = (x.masked_fill(where, 0) for x in compared)
        errors[name] = beside_torch(*compared, _SLACK.get(name, GRADIENT_SLACK))
    return errors


@dataclass(frozen=True, kw_only=True, repr=False)
class Sparse(Listed):
    shares_values: bool = False
    """v is a view of k's first columns."""
    wanted: tuple = ()
    """The inputs that require grad. There may be none with `out_of_range`."""
    incoming: tuple = ("out",)
    """The results that have a gradient."""

    @property
    def summed_in_any_order(self):
        """With a stride of 0, nothing tells which of k's columns v is, so their gradients stay apart."""
        return ("dk",) if self.shares_values and -1 in self.layout_of("k").expanded else ()

    def fill(self, values):
        self.add_queries(values, self.size, self.dtype)
        indices = self.add_lists(values, "indices", self.keys, self.topk)
        rows, heads = (self.batch, self.keys, self.key_heads), self.key_heads * self.group
        values.add_normal("k", (*rows, self.size), self.dtype, self.spread)
        if not self.shares_values:
            values.add_normal("v", (*rows, self.value_size), self.dtype)
        value_size = self._values(values.tensors).size(3)
        for name in "kv":
            values.mark_unused(name, unlisted(indices, self.keys)[..., None, None])
        if self.wanted and "out" in self.incoming:
            values.add_normal("grad_out", (self.batch, self.tokens, heads, value_size), self.dtype)
        if self.wanted and "lse" in self.incoming:
            values.add_normal("grad_lse", (self.batch, heads, self.tokens), torch.float32)

    def _values(self, tensors):
        return tensors["k"][..., : self.value_size] if self.shares_values else tensors["v"]

    def _operands(self, tensors):
        return tensors["q"], tensors["k"], self._values(tensors), tensors["indices"]

    def forward(self, tensors):
        out, lse = hipattn.sparse_attention(
            *self._operands(tensors), scale=self.scale, sinks=tensors.get("sinks"), return_lse=True
        )
        return {"out": out, "lse": lse}

    def run(self, tensors):
        return with_gradients(self.forward, tensors, self.wanted)

    def errors(self, tensors, results):
        def plainly(leaves):
            return oracle.attend(
                *self._operands(leaves), leaves.get("sinks"), self.scale, self.baseline_in_float32
            )

        is_missing = tensors["indices"] >= self.keys
        tensors = {**tensors, "indices": tensors["indices"].masked_fill(is_missing, -1)}
        exact = with_gradients(plainly, widened(tensors, torch.float64), self.wanted)
        return errors_beside(results, exact, with_gradients(plainly, tensors, self.wanted), is_missing.any(2))
