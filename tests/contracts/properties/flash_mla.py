"""Cases of FlashMLA's functions, and of `append_mla_cache`."""

from dataclasses import dataclass

import torch

import hipattn
from tests.contracts.properties.case import Case
from tests.contracts.properties.record import Record
from tests.contracts.properties.sparse import Listed, errors_beside, unlisted
from tests.ops.sparse import oracle, records


@dataclass(frozen=True, repr=False)
class Extra(Record):
    """A second cache."""

    keys: int
    topk: int
    page_size: int = 16
    codes: torch.dtype = records.FN


@dataclass(frozen=True, kw_only=True, repr=False)
class _FlashMla(Listed):
    has_lengths: bool = False
    """Of the lists. With `out_of_range`, some must be clamped."""

    def add_cut_lists(self, values, name, keys, topk):
        """Returns the entries that count."""
        self.add_lists(values, f"{name}indices", keys, topk)
        if self.has_lengths:
            lengths = values.lengths(self.batch, topk, self.out_of_range)
            values.add_int32(f"{name}lengths", lengths)
            values.mark_unused(f"{name}indices", self._is_cut(values.tensors, name))
        return self.cut_lists(values.tensors, name)

    def _is_cut(self, tensors, name):
        indices = tensors[f"{name}indices"]
        return (
            torch.arange(indices.size(2), device=indices.device) >= tensors[f"{name}lengths"][:, None, None]
        )

    def cut_lists(self, tensors, name):
        indices = tensors[f"{name}indices"].long()
        return indices.masked_fill(self._is_cut(tensors, name), -1) if self.has_lengths else indices

    def columns(self, tensors):
        return min(self.value_size, tensors["q"].size(3))

    def judged(self, tensors, results, keys, slots, is_spoilt):
        options = self.columns(tensors), slots, tensors.get("sinks"), self.scale, self.baseline_in_float32
        exact, baseline = (
            oracle.attend_as_flash_mla(q, keys, *options) for q in (tensors["q"].double(), tensors["q"])
        )
        return errors_beside(results, exact, baseline, is_spoilt)


@dataclass(frozen=True, kw_only=True, repr=False)
class MlaPrefill(_FlashMla):
    """`flash_mla_sparse_fwd`. Its tokens are `batch`, each with one list, and `tokens` must be 1."""

    scale: float = 0.11

    def fill(self, values):
        self.add_queries(values, self.size, self.dtype)
        slots = self.add_cut_lists(values, "", self.keys, self.topk)
        values.add_normal("k", (self.keys, self.key_heads, self.size), self.dtype, self.spread)
        values.mark_unused("k", unlisted(slots[None], self.keys)[0, :, None, None])

    def run(self, tensors):
        operands = tensors["q"][:, 0], tensors["k"], tensors["indices"]
        out, max_logits, lse = hipattn.flash_mla_sparse_fwd(
            *operands, self.scale, self.columns(tensors), tensors.get("sinks"), tensors.get("lengths")
        )
        return {"out": out[:, None], "lse": lse[..., None], "max_logits": max_logits[..., None]}

    def errors(self, tensors, results):
        slots = self.cut_lists(tensors, "")
        none = slots.new_zeros(slots.shape[:2], dtype=torch.bool)
        return self.judged(tensors, results, tensors["k"], slots.where(slots < self.keys, -1), none)


@dataclass(frozen=True, kw_only=True, repr=False)
class MlaDecode(_FlashMla):
    """`flash_mla_with_kvcache`. `keys` are the cache's, or with a block table each sequence's."""

    has_table: bool = False
    """In place of lists."""
    lengths: tuple | None = None
    """Of the sequences, if they are not to be drawn."""
    causal: bool = False
    page_size: int = 16
    record: int | None = None
    """Its bytes. It then decides the head size, and q is bfloat16."""
    codes: torch.dtype = records.FN
    has_any_scales: bool = False
    extra: Extra | None = None

    def fill(self, values):
        if self.record:
            self.add_queries(values, records.HEAD_SIZES[self.record], torch.bfloat16)
        else:
            self.add_queries(values, self.size, self.dtype)
        if self.has_table:
            self._add_sequences(values)
            return
        for name, cache in (("", self), ("extra_", self.extra)):
            if cache:
                capacity = -(-cache.keys // cache.page_size) * cache.page_size
                slots = self.add_cut_lists(values, name, capacity, cache.topk)
                self._add_cache(values, f"{name}k", cache, unlisted(slots[None], capacity)[0])

    def _add_sequences(self, values):
        width = -(-self.keys // self.page_size)
        pages = self.batch * width + 1
        table = values.indices(self.batch * width, pages, self.out_of_range)
        values.add_int32("block_table", table, (self.batch, width))
        drawn = values.lengths(self.batch, width * self.page_size, self.out_of_range)
        lengths = values.add_int32("cache_seqlens", self.lengths or drawn)
        starts = torch.arange(width, device=values.device) * self.page_size
        values.mark_unused("block_table", starts >= lengths[:, None])
        slots, _ = self._sequence_slots(values.tensors, pages)
        self._add_cache(values, "k", self, unlisted(slots[None], pages * self.page_size)[0])

    def _add_cache(self, values, name, cache, is_unused):
        if not self.record:
            pages = len(is_unused) // cache.page_size, cache.page_size
            values.add_normal(name, (*pages, self.key_heads, self.size), self.dtype, self.spread)
            values.mark_unused(name, is_unused.view(*pages, 1, 1))
            return
        # Each 64 columns have their own magnitude, so that a wrong scale shows.
        keys = values.normal(len(is_unused), records.HEAD_SIZES[self.record] // 64, 64) * self.spread
        keys = (keys * values.normal(*keys.shape[:2], 1).clamp(-2, 1).exp2()).flatten(1).bfloat16()
        rows = records.quantised(keys, cache.codes, self.has_any_scales)
        values.add(name, records.as_pages(rows, cache.page_size).view(cache.codes), may_expand=False)
        values.mark_unused(name, records.as_pages(is_unused[:, None].expand_as(rows), cache.page_size))

    def _sequence_slots(self, tensors, pages):
        """Each token's list, and which tokens have a bad length or page."""
        table, lengths = tensors["block_table"].long(), tensors["cache_seqlens"].long()[:, None]
        page = table.repeat_interleave(self.page_size, dim=1)
        position, token = (torch.arange(count, device=table.device) for count in (page.size(1), self.tokens))
        is_bad = ((page < 0) | (page >= pages)) & (position < lengths)
        is_spoilt = is_bad.any(1, keepdim=True) | (lengths < 0) | (lengths > page.size(1))
        ends = (lengths - self.causal * (self.tokens - 1 - token)).masked_fill(is_spoilt, 0)
        slots = (page * self.page_size + position % self.page_size)[:, None]
        return slots.where(position < ends[..., None], -1), is_spoilt.expand_as(ends)

    def run(self, tensors):
        out, lse = hipattn.flash_mla_with_kvcache(
            tensors["q"],
            tensors["k"],
            tensors.get("block_table"),
            tensors.get("cache_seqlens"),
            self.columns(tensors),
            *hipattn.get_mla_metadata(),
            self.scale,
            self.causal,
            bool(self.record),
            *map(tensors.get, ("indices", "sinks", "extra_k", "extra_indices", "lengths", "extra_lengths")),
        )
        return {"out": out, "lse": lse}

    def _keys_of(self, cache):
        if self.record:
            return records.dequantised(records.as_rows(cache), cache.dtype)[:, None]
        return cache.flatten(0, 1)

    def errors(self, tensors, results):
        keys = self._keys_of(tensors["k"])
        if self.has_table:
            return self.judged(tensors, results, keys, *self._sequence_slots(tensors, len(tensors["k"])))
        slots = self.cut_lists(tensors, "")
        is_missing = slots >= len(keys)
        if self.extra:
            more_keys, more = self._keys_of(tensors["extra_k"]), self.cut_lists(tensors, "extra_")
            is_missing = torch.cat([is_missing, more >= len(more_keys)], dim=2)
            slots = torch.cat([slots, more.where(more < 0, more + len(keys))], dim=2)
            keys = torch.cat([keys, more_keys])
        return self.judged(tensors, results, keys, slots.masked_fill(is_missing, -1), is_missing.any(2))


@dataclass(frozen=True, kw_only=True, repr=False)
class MlaAppend(Case):
    tokens: int = 1
    """Those in `slot_mapping`, of which about a fifth are skipped."""
    padding: int = 0
    """Tokens after them."""
    record: int = records.V32
    codes: torch.dtype = records.FN
    spread: float = 1.0
    page_size: int = 16
    slot_dtype: torch.dtype = torch.int64

    written = ("k_cache",)

    def fill(self, values):
        capacity = (self.tokens // self.page_size + 1) * self.page_size
        limits = torch.iinfo(self.slot_dtype)
        strays = [-1, -1, capacity, limits.min, limits.max, min(2**32, limits.max)]
        slots = [
            values.integers.choice(strays) if values.integers.random() < 0.2 else slot
            for slot in values.integers.sample(range(capacity), self.tokens)
        ]
        values.add("slot_mapping", torch.tensor(slots, dtype=self.slot_dtype, device=values.device), False)
        is_skipped = [not 0 <= slot < capacity for slot in slots] + [True] * self.padding
        keys = values.normal(len(is_skipped), records.HEAD_SIZES[self.record] // 64, 64) * self.spread
        values.add("k", (keys * (3 * values.normal(*keys.shape[:2], 1)).exp2()).flatten(1).bfloat16())
        values.mark_unused("k", torch.tensor(is_skipped, device=values.device).bool()[:, None])
        old = (values.normal(capacity // self.page_size, self.page_size, 1, self.record) * 1000).long() % 256
        values.add("k_cache", old.to(torch.uint8), may_expand=False)

    def run(self, tensors):
        hipattn.append_mla_cache(**tensors, k_cache_is_fnuz=self.codes == records.FNUZ)
        return {"k_cache": tensors["k_cache"]}

    def errors(self, tensors, results):
        """Every byte must be exact."""
        expected, slots = records.as_rows(tensors["k_cache"]), tensors["slot_mapping"].long()
        has_slot = (slots >= 0) & (slots < len(expected))
        expected[slots[has_slot]] = records.quantised(tensors["k"][: self.tokens][has_slot], self.codes)
        assert torch.equal(records.as_rows(results["k_cache"]), expected), "k_cache has a wrong byte"
        return {}
