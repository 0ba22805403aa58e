"""One step of a server on a paged cache: its data, hipattn's call, and torch's ways to the same result."""

from collections.abc import Callable
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

import hipattn
from hipattn._cli import calls, sdpa_peer
from hipattn._cli.scoring import Scoring
from hipattn._cli.workloads import Paged
from hipattn._compat.internals import packed_flash_attention

_CAUSAL = Scoring(causal=True)
# Powers of two, so that q's type holds each of the cache's values exactly.
_DESCALES = {"k_descale": 2**-4, "v_descale": 2**-5}


class PagedStep:
    """Each call returns an output for each sequence, so that a long one is held to its own, tighter limit."""

    def __init__(self, shape: Paged, randn: calls.Random) -> None:
        self.shape = shape
        self.q = randn(sum(shape.queries), shape.heads, shape.size)
        self.query_starts, self.key_starts = (
            self._int32([0, *accumulate(lengths)]) for lengths in (shape.queries, shape.keys)
        )
        self.lengths = self._int32(list(shape.keys))

        page_counts = [-(-keys // shape.page_size) for keys in shape.keys]
        pages = torch.split(randn.chances(sum(page_counts)).argsort(), page_counts)
        self.table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True).int()
        offsets = torch.arange(shape.page_size, device=self.q.device)
        self._slots = torch.cat(
            [
                (own[:, None] * shape.page_size + offsets).flatten()[:keys]
                for own, keys in zip(pages, shape.keys, strict=True)
            ]
        )

        self.caches = [randn(sum(page_counts), shape.page_size, shape.key_heads, shape.size) for _ in "kv"]
        self.descales: dict[str, Tensor] = {}
        if shape.cache_dtype != self.q.dtype:
            for index, (name, descale) in enumerate(_DESCALES.items()):
                self.caches[index] = (self.caches[index] / descale).to(shape.cache_dtype)
                scalar = self.q.new_full((1, 1), descale, dtype=torch.float32)
                self.descales[name] = scalar.expand(len(shape.keys), shape.key_heads)

    def ours(self) -> calls.Call:
        def expected() -> list[calls.Expected]:
            return [calls.attention(*operands, _CAUSAL).expected[0] for operands in self._sequences()]

        return calls.Call(
            lambda: self._attend(*self.caches, **self.descales), expected, calls.lse_bytes(self.q)
        )

    def ours_on_wide_cache(self) -> Callable[[], calls.Outputs]:
        """The cache is widened in the first call, which is not timed."""
        wide = cache(lambda: self._widened(self.caches))
        return lambda: self._attend(*wide())

    def sdpa_for_each_sequence(self) -> calls.Outputs:
        outputs = []
        for operands in self._sequences():
            q, k, v = (operand.transpose(1, 2) for operand in operands)
            outputs.append(sdpa_peer.prepare(q, k, _CAUSAL)(q, k, v).transpose(1, 2))
        return outputs

    def packed_flash(self) -> calls.Outputs:
        longest = max(self.shape.queries), max(self.shape.keys)
        starts = self.query_starts, self.key_starts
        k, v = self._gathered()
        return self.split(packed_flash_attention(self.q, k, v, starts, longest, causal=longest[0] > 1))

    def _attend(self, k: Tensor, v: Tensor, **descales: Tensor) -> calls.Outputs:
        out = hipattn.flash_attn_varlen_func(
            self.q,
            k,
            v,
            self.query_starts,
            max_seqlen_q=max(self.shape.queries),
            max_seqlen_k=max(self.shape.keys),
            causal=True,
            block_table=self.table,
            seqused_k=self.lengths,
            k_descale=descales.get("k_descale"),
            v_descale=descales.get("v_descale"),
        )
        return self.split(out)

    def _sequences(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """The q, k and v of each, as a batch of one."""
        k, v = (torch.split(packed[None], list(self.shape.keys), 1) for packed in self._gathered())
        return list(zip(self.split(self.q), k, v, strict=True))

    def _gathered(self) -> list[Tensor]:
        """Keys and values, packed, in q's type. torch copies 8-byte elements fastest, and not always fp8."""
        words = (each.flatten(0, 1).view(torch.int64) for each in self.caches)
        return self._widened([x.index_select(0, self._slots).view(self.shape.cache_dtype) for x in words])

    def _widened(self, keys_and_values: list[Tensor]) -> list[Tensor]:
        if not self.descales:
            return keys_and_values
        return [
            codes.to(self.q.dtype).mul_(descale)
            for codes, descale in zip(keys_and_values, _DESCALES.values(), strict=True)
        ]

    def split(self, packed: Tensor) -> calls.Outputs:
        return torch.split(packed[None], list(self.shape.queries), 1)

    def _int32(self, numbers: list[int]) -> Tensor:
        return self.q.new_tensor(numbers, dtype=torch.int32)
