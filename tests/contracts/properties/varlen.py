"""Cases of `flash_attn_varlen_func`: packed sequences with their gradients, and packed queries over pages."""

import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import hipattn
from tests.contracts.properties.memory import bits
from tests.contracts.properties.serving import ServingCase
from tests.contracts.properties.values import INT32_MAX, past


@dataclass(frozen=True, kw_only=True, repr=False)
class Varlen(ServingCase):
    """`queries` and `keys` are the most that one sequence has. `batch` is at least 1."""

    is_ragged: bool = True
    margins: tuple = (0, 0)
    """Tokens before the first sequence and after the last."""

    def fill(self, values):
        queries, keys = (
            self.add_offsets(values, side, self.draw_lengths(values, most))
            for side, most in (("q", self.queries), ("k", self.keys))
        )
        self.add_queries(values, queries)
        self.mark_margins(values, queries, "q", "grad_out")
        self.add_keys(values, keys)
        self.mark_margins(values, keys, "k", "v")

    def draw_lengths(self, values, most):
        return values.lengths(self.batch, most) if self.is_ragged else [most] * self.batch

    def add_offsets(self, values, side, lengths):
        """Returns the number of tokens."""
        offsets = list(itertools.accumulate(lengths, initial=self.margins[0]))
        values.add_int32(f"cu_seqlens_{side}", offsets, may_expand=False)
        return offsets[-1] + self.margins[1]

    def mark_margins(self, values, total, *names):
        token = torch.arange(total, device=values.device)[:, None, None]
        for name in names:
            values.mark_unused(name, (token < self.margins[0]) | (token >= total - self.margins[1]))

    def forward(self, tensors):
        out, lse = hipattn.flash_attn_varlen_func(
            *(tensors.get(name) for name in ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k")),
            INT32_MAX,
            INT32_MAX,
            self.dropout,
            block_table=tensors.get("block_table"),
            seqused_k=tensors.get("seqused_k"),
            **self.flash_options(tensors),
        )
        return {"out": out, "lse": lse}

    def reference(self, tensors, dtype):
        """Pads the sequences to a dense batch."""
        starts_q, starts_k = (tensors[f"cu_seqlens_{side}"].long() for side in "qk")
        q = _padded(tensors["q"], starts_q, self.queries + 1)
        k, v = (_padded(tensors[name], starts_k, self.keys) for name in "kv")
        lengths = {"seqlens_q": starts_q.diff(), "seqlens_k": starts_k.diff()}
        return self.packed(*self.attend(q, k, v, {**tensors, **lengths}, dtype), starts_q)

    def packed(self, out, lse, starts):
        """The first sequence's last padded query stands for those in the margins."""
        real = (~past(starts.diff(), self.queries + 1)).flatten().nonzero()[:, 0]
        rows = F.pad(real, self.margins, value=self.queries)
        return {"out": out.flatten(0, 1)[rows], "lse": lse.transpose(0, 1).flatten(1)[:, rows]}

    def alone(self, tensors, sequence):
        own = {
            name: tensors[name][sequence : sequence + count]
            for name, count in (
                ("cu_seqlens_q", 2),
                ("cu_seqlens_k", 2),
                ("seqused_k", 1),
                ("block_table", 1),
            )
            if name in tensors
        }
        rows = slice(*own["cu_seqlens_q"].tolist())
        own["cu_seqlens_q"] = own["cu_seqlens_q"] - rows.start
        own |= {name: tensors[name][rows] for name in ("q", "out") if name in tensors}
        return tensors | own, {"out": rows, "lse": (..., rows)}


@dataclass(frozen=True, kw_only=True, repr=False)
class PagedVarlen(Varlen):
    """A step of an inference engine. It has no gradients."""

    page_size: int = 16
    has_key_offsets: bool = False
    """The call passes `cu_seqlens_k` in place of `seqused_k`."""
    decode_share: float = 0.0
    """Of the sequences, which then have a query or a few."""
    short_share: float = 0.0
    """Of the sequences, which then have few keys, so that the others are split."""

    @property
    def capacity(self):
        return (self.keys // self.page_size + 1) * self.page_size

    def fill(self, values):
        def shortened(most, share, choices):
            lengths = self.draw_lengths(values, most)
            for sequence in values.integers.sample(range(self.batch), round(share * self.batch)):
                lengths[sequence] = min(most, values.integers.choice(choices))
            return lengths

        queries = shortened(self.queries, self.decode_share, (1, 1, 1, 2, 4))
        total = self.add_offsets(values, "q", queries)
        self.add_queries(values, total)
        self.mark_margins(values, total, "q")
        strays = [-1, self.capacity + 1, *(() if self.has_key_offsets else (INT32_MAX, -INT32_MAX - 1))]
        keys = [
            values.integers.choice(strays)
            if self.out_of_range and values.integers.random() < 0.15
            else length
            for length in shortened(self.keys, self.short_share, range(40))
        ]
        if self.has_key_offsets:
            self.add_offsets(values, "k", keys)
        else:
            values.add_int32("seqused_k", keys)

        width = self.capacity // self.page_size
        pages = self.batch * width + 1
        self.add_caches(values, pages, self.page_size)
        table = values.add_int32("block_table", values.indices(pages - 1, pages), (self.batch, width), False)
        self._mark_unused(values)
        for row in table if self.out_of_range else ():
            if values.integers.random() < 0.25:
                row[values.integers.randrange(width)] = values.integers.choice([-1, pages, INT32_MAX])
        self.spoil_descales(values)

    def _mark_unused(self, values):
        table, seen = values.tensors["block_table"], self._seen(values.tensors)
        unused = seen.new_ones(len(values.tensors["k"]), self.page_size)
        unused[table.long()] = ~seen
        values.mark_unused("block_table", ~seen.any(2))
        for name in "kv":
            values.mark_unused(name, unused[..., None, None])

    def _lengths(self, tensors):
        """With 0 for those that don't fit, and which those are."""
        lengths = tensors["cu_seqlens_k"].diff() if self.has_key_offsets else tensors["seqused_k"]
        is_bad = (lengths < 0) | (lengths > self.capacity)
        return lengths.masked_fill(is_bad, 0), is_bad

    def _seen(self, tensors):
        """[sequences, pages of a sequence, page size]."""
        end, position = self._lengths(tensors)[0][:, None], torch.arange(self.capacity, device=self.device)
        window = min(self.window[0], self.capacity) if self.window[0] >= 0 else self.capacity
        first = end - tensors["cu_seqlens_q"].diff()[:, None] - window
        return ((position >= first) & (position < end)).unflatten(1, (-1, self.page_size))

    def reference(self, tensors, dtype):
        starts, table = tensors["cu_seqlens_q"].long(), tensors["block_table"].long()
        pages = table.clamp(0, len(tensors["k"]) - 1)
        keys, is_invalid = self._lengths(tensors)
        is_invalid = is_invalid | (self._seen(tensors).any(2) & (pages != table)).any(1)
        q = _padded(tensors["q"], starts, self.queries + 1)
        k, v = (bits(tensors[name])[pages].view(tensors[name].dtype).flatten(1, 2) for name in "kv")
        given = {**tensors, "seqlens_q": starts.diff(), "seqlens_k": keys}
        out, lse = self.attend_to_cache(q, k, v, given, dtype, is_invalid)
        out[0, -1], lse[0, :, -1] = 0, tensors.get("sinks", -torch.inf)  # the margins belong to no sequence
        return self.packed(out, lse, starts)


def _padded(packed, starts, length):
    tokens = starts[:-1, None] + torch.arange(length, device=packed.device)
    spare = packed.new_zeros(1, *packed.shape[1:])
    return torch.cat([packed, spare])[tokens.masked_fill(tokens >= starts[1:, None], len(packed))]
