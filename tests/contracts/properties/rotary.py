"""Cases of `apply_rotary`, with its gradient."""

import itertools
from dataclasses import dataclass

import torch

import hipattn
from tests.contracts.properties.case import Case, beside_torch, widened, with_gradients
from tests.ops.rotary.helpers import plain_rotary


@dataclass(frozen=True, kw_only=True, repr=False)
class Rotary(Case):
    batch: int = 1
    queries: int = 1
    """Of each sequence, or with `is_packed` at most."""
    heads: int = 1
    size: int = 8
    pairs: int = 4
    """Or as many as fit."""
    table_dtype: torch.dtype = torch.float32
    is_packed: bool = False
    first: int | torch.dtype = 0
    """Every sequence's first position, or the type of a tensor of them."""
    interleaved: bool = False
    conjugate: bool = False
    inplace: bool = False
    wanted: tuple = ()

    @property
    def written(self):
        return ("x",) * self.inplace

    def fill(self, values):
        tokens, latest = (self.batch, self.queries), self.first
        if self.is_packed:
            offsets = [0, *itertools.accumulate(values.lengths(self.batch, self.queries))]
            values.add_int32("cu_seqlens", offsets, may_expand=False)
            tokens = (offsets[-1],)
        if isinstance(self.first, torch.dtype):
            latest = 9
            firsts = torch.tensor(values.lengths(self.batch, latest), dtype=self.first, device=self.device)
            values.add("seqlen_offsets", firsts)
        shape = (*tokens, self.heads, self.size)
        values.add_normal("x", shape, self.dtype, may_expand=not self.inplace)
        for name in ("cos", "sin"):
            values.add_normal(
                name, (self.queries + latest, min(self.pairs, self.size // 2)), self.table_dtype
            )
        if self.wanted:
            values.add_normal("grad_out", shape, self.dtype)

    def results_of(self, rotate, tensors):
        name = "x" if self.inplace else "out"
        turn = {"interleaved": self.interleaved, "conjugate": self.conjugate}

        def forward(leaves):
            return {name: rotate(leaves["x"], leaves["cos"], leaves["sin"], **turn)}

        return with_gradients(forward, tensors, self.wanted)

    def run(self, tensors):
        places = {"seqlen_offsets": tensors.get("seqlen_offsets", self.first)}
        places["cu_seqlens"] = tensors.get("cu_seqlens")
        return self.results_of(
            lambda *given, **turn: hipattn.apply_rotary(*given, **places, **turn, inplace=self.inplace),
            tensors,
        )

    def errors(self, tensors, results):
        firsts = (
            tensors["seqlen_offsets"].tolist() if "seqlen_offsets" in tensors else [self.first] * self.batch
        )
        lengths = tensors["cu_seqlens"].diff().tolist() if self.is_packed else [self.queries] * self.batch
        listed = [
            first + token for first, length in zip(firsts, lengths, strict=True) for token in range(length)
        ]
        positions = torch.tensor(listed, dtype=torch.long, device=self.device).view(tensors["x"].shape[:-2])

        def plain(*given, **turn):
            return plain_rotary(*given, positions, **turn)

        exact, baseline = (
            self.results_of(plain, each) for each in (widened(tensors, torch.float64), tensors)
        )
        return {name: beside_torch(results[name], exact[name], baseline[name]) for name in exact}
