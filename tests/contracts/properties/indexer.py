"""Cases of the indexer's scores and top-k, for dense and paged keys."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

import hipattn
from hipattn._testing import accuracy
from tests.contracts.properties.case import Case, Error
from tests.contracts.properties.memory import bits
from tests.ops.indexer.helpers import by_key, expected_scores, pack, shuffle, usual_share, visible_keys

_SHARE_IF_ROUNDED = 2e-3


@dataclass(frozen=True, kw_only=True, repr=False)
class IndexerCase(Case):
    """A subclass defines `fill`, `call(tensors, *topk, **order)` and `dense_operands(tensors)`."""

    batch: int = 1
    tokens: int = 1
    keys: int = 1
    heads: int = 1
    size: int = 8
    key_dtype: torch.dtype | None = None
    """If it is not q's."""
    weight_dtype: torch.dtype = torch.float32
    spread: float = 1.0
    scale: float = 1.0
    has_key_scales: bool = False
    round_to_half: bool = False
    use_fast_accum: bool = False
    out_of_range: bool = False
    """Some ranges or lengths are out of range."""
    topk: int | None = None
    sorts: bool = True

    def add_operands(self, values, *key_rows, may_expand=True):
        values.add_normal("q", (self.batch, self.tokens, self.heads, self.size), self.dtype, self.spread)
        values.add_normal("weights", (self.batch, self.tokens, self.heads), self.weight_dtype)
        values.add_normal("k", (*key_rows, self.size), self.key_dtype or self.dtype, self.spread, may_expand)
        if self.has_key_scales:
            values.add_normal("k_scale", key_rows, torch.float32, 1, may_expand)

    def options(self):
        return {name: getattr(self, name) for name in ("scale", "round_to_half", "use_fast_accum")}

    def void_sequences(self, tensors):
        """[batch, 1, 1] each: whose scores are NaN, and whose lists are all -1."""
        return tensors["weights"].new_zeros(2, self.batch, 1, 1, dtype=torch.bool)

    def run(self, tensors):
        results = {"scores": self.call(tensors)}
        if self.topk is not None:
            results["topk"] = self.call(tensors, self.topk, sorted=self.sorts)
        return results

    def errors(self, tensors, results):
        exact = expected_scores(**self.dense_operands(tensors), scale=self.scale)
        scores = results["scores"]
        assert scores.dtype == torch.float32
        void_scores, void_lists = self.void_sequences(tensors)
        is_void = void_scores & (exact != -torch.inf)
        assert scores[is_void].isnan().all(), "a sequence that overruns its table has a score"
        scores, exact = scores.masked_fill(is_void, 0), exact.masked_fill(is_void, 0)
        if self.topk is not None:
            # A score has the same bits in both calls, which decide the list. Adding 0 turns -0 into 0.
            ranked, keys = (scores + 0.0).sort(dim=-1, descending=True, stable=True)
            listed = F.pad(keys.masked_fill(ranked == -torch.inf, -1), (0, self.topk), value=-1)[
                ..., : self.topk
            ]
            listed = listed.int().masked_fill(void_lists, -1)
            is_right = torch.equal(results["topk"], listed if self.sorts else by_key(listed))
            assert is_right or scores.isnan().any(), "topk is not the order of the scores"
        largest = exact.nan_to_num(0, 0, 0).abs().max().item() if exact.numel() else 0.0
        is_rounded = self.round_to_half and self.dtype == torch.float32
        share = _SHARE_IF_ROUNDED if is_rounded else usual_share(tensors["q"], self.use_fast_accum)
        return {"scores": Error(accuracy.largest_error(scores, exact), share * largest)}


@dataclass(frozen=True, kw_only=True, repr=False)
class Indexer(IndexerCase):
    causal: bool = False
    pos0: int = 0
    ratio: int = 1
    bounds: tuple = ()
    """Which of "k_start" and "k_end" are given."""

    def fill(self, values):
        self.add_operands(values, self.batch, self.keys)
        for name in self.bounds:
            most = self.keys if name == "k_end" else self.keys // 2
            numbers = values.lengths(self.batch * self.tokens, most, self.out_of_range)
            values.add_int32(name, numbers, (self.batch, self.tokens))
        unseen = ~visible_keys(**self.dense_operands(values.tensors)).any(1)
        values.mark_unused("k", unseen[..., None])
        values.mark_unused("k_scale", unseen)

    def call(self, tensors, *topk, **order):
        options = self.dense_operands(tensors)
        operands = [options.pop(name) for name in ("q", "k", "weights")]
        function = hipattn.indexer_topk if topk else hipattn.indexer_scores
        return function(*operands, *topk, **self.options(), **options, **order)

    def dense_operands(self, tensors):
        return {**tensors, "causal": self.causal, "pos0": self.pos0, "ratio": self.ratio}


@dataclass(frozen=True, kw_only=True, repr=False)
class PagedIndexer(IndexerCase):
    """`keys` is rounded up to whole pages."""

    page_size: int = 1
    has_token_lengths: bool = False
    max_keys: int | None = None
    packing: int | None = None
    """The padding for each key of a packed cache. That needs fp8 and key scales."""
    has_whole_pages: bool = False
    """A packed cache is laid out as [pages, bytes], so that no gap falls between a page's rows."""
    shuffled: bool = False
    """That needs fp8, and rounds `page_size` and `size` up to multiples of 16."""

    def __post_init__(self):
        for name in ("page_size", "size") if self.shuffled else ():
            object.__setattr__(self, name, -(-getattr(self, name) // 16) * 16)

    def fill(self, values):
        width = -(-self.keys // self.page_size)
        pages, capacity = self.batch * width + 1, width * self.page_size
        self.add_operands(
            values, pages, self.page_size, may_expand=self.packing is None and not self.shuffled
        )
        table = values.add_int32("block_table", values.indices(pages - 1, pages), (self.batch, width), False)
        size = (self.batch, self.tokens)[: 1 + self.has_token_lengths]
        values.add_int32(
            "seqlens_k", values.lengths(torch.Size(size).numel(), capacity, self.out_of_range), size
        )

        position = torch.arange(capacity, device=values.device)
        unseen = (
            (position >= self._ends(values.tensors)[..., None]).all(1).unflatten(1, (width, self.page_size))
        )
        unused = unseen.new_ones(pages, self.page_size)
        unused[table.long()] = unseen
        values.mark_unused("block_table", unseen[..., 0])
        values.mark_unused("k", unused[..., None])
        values.mark_unused("k_scale", unused)
        if self.packing is None and not self.shuffled:
            return
        keys = values.soiled("k", torch.nan)
        keys = shuffle(keys) if self.shuffled else keys
        if self.packing is None:
            values.add("k_cache", keys, may_expand=False)
        else:
            cache = pack(keys, values.soiled("k_scale", torch.nan), self.packing)
            values.add("k_cache", cache.flatten(1) if self.has_whole_pages else cache, may_expand=False)

    def call(self, tensors, *topk, **order):
        cache, scales = tensors.get("k_cache", tensors["k"]), tensors.get("k_scale")
        if self.packing is not None:
            scales = None
            cache = cache.unflatten(1, (self.page_size, 1, -1)) if self.has_whole_pages else cache
            cache = cache.view(self.key_dtype) if self.key_dtype else cache
        function = hipattn.paged_indexer_topk if topk else hipattn.paged_indexer_scores
        operands = tensors["q"], cache, tensors["weights"], tensors["block_table"], tensors["seqlens_k"]
        return function(
            *operands,
            *topk,
            k_scale=scales,
            shuffled=self.shuffled,
            max_keys=self.max_keys,
            **self.options(),
            **order,
        )

    def void_sequences(self, tensors):
        capacity = tensors["block_table"].size(1) * self.page_size
        overruns = (self._ends(tensors) > capacity).any(1)[:, None, None]
        return overruns & ((self.max_keys or 0) > capacity), overruns

    def dense_operands(self, tensors):
        table = tensors["block_table"].long()
        capacity = table.size(1) * self.page_size
        keys = capacity if self.max_keys is None else self.max_keys

        def gathered(cache):
            rows = bits(cache)[table].view(cache.dtype).double().flatten(1, 2)
            return torch.cat([rows, rows.new_zeros(self.batch, keys, *rows.shape[2:])], 1)[:, :keys]

        return {
            **{name: tensors[name] for name in ("q", "weights")},
            **{name: gathered(tensors[name]) for name in ("k", "k_scale") if name in tensors},
            "k_end": self._ends(tensors),
        }

    def _ends(self, tensors):
        lengths = tensors["seqlens_k"].long()
        if self.has_token_lengths:
            return lengths
        return lengths[:, None] + torch.arange(1 - self.tokens, 1, device=lengths.device)
