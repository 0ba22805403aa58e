"""Cases of `flash_attn_with_kvcache`."""

import math
from dataclasses import dataclass

import torch

import hipattn
from tests.contracts.properties.case import beside_torch
from tests.contracts.properties.fp8 import assert_between
from tests.contracts.properties.serving import ServingCase

_CACHES = ("k_cache", "v_cache")
_OPTIONAL = ("k", "v", "rotary_cos", "rotary_sin", "cache_batch_idx", "cache_leftpad", "block_table")


@dataclass(frozen=True, kw_only=True, repr=False)
class KvCache(ServingCase):
    """`keys` is the cache's length before it is rounded up to whole pages. It has no dropout or gradients."""

    new: int | None = None
    """Tokens to append."""
    page_size: int = 0
    is_indexed: bool = False
    spare_rows: int = 0
    lengths: str = "tensor"
    """Or "number", or without an append "none"."""
    has_left_padding: bool = False
    rotary_pairs: int | None = None
    rotary_dtype: torch.dtype = torch.float32
    interleaved: bool = True

    @property
    def written(self):
        return (*self._written_caches, *super().written)

    @property
    def _written_caches(self):
        return () if self.new is None else _CACHES

    @property
    def capacity(self):
        least, step = max(self.keys, self.new or 0), self.page_size or 1
        return -(-least // step) * step

    @property
    def _same_length(self):
        room = self.capacity - (self.new or 0)
        return room if self.lengths == "none" else room - self.seed % (room // 2 + 1)

    def fill(self, values):
        self.add_queries(values, self.batch, self.queries)
        width = self.capacity // self.page_size if self.page_size else 1
        rows = self.batch * width + self.spare_rows
        slots = self.page_size or self.capacity
        self.add_caches(values, rows, slots, suffix="_cache", may_expand=self.new is None)
        if self.new is not None:
            self.add_keys(values, self.batch, self.new)
        if self.page_size or self.is_indexed:
            name, size = ("block_table", (self.batch, width)) if self.page_size else ("cache_batch_idx", None)
            values.add_int32(
                name, values.indices(self.batch * width, rows, self.out_of_range), size, self.new is None
            )
        if self.lengths == "tensor":
            values.add_int32(
                "cache_seqlens",
                values.lengths(self.batch, self.capacity - (self.new or 0), self.out_of_range),
            )
        if self.has_left_padding:
            values.add_int32(
                "cache_leftpad", values.lengths(self.batch, self.capacity // 3, self.out_of_range)
            )
        if self.rotary_pairs is not None:
            angles = values.normal(max(self.capacity, 1), self.rotary_pairs) * math.pi
            values.add("rotary_cos", angles.cos().to(self.rotary_dtype))
            values.add("rotary_sin", angles.sin().to(self.rotary_dtype))
        self._mark_unused(values)
        self.spoil_descales(values)

    def _mark_unused(self, values):
        tensors = values.tensors
        unused = torch.ones(*tensors["k_cache"].shape[:2], 1, 1, dtype=torch.bool, device=values.device)
        rows, slots = self._places(tensors)
        seen = self._seen(tensors)
        unused[rows.clamp(0, len(unused) - 1)[seen], slots[seen]] = False
        _, appended = self._appends(tensors)
        # The NaN that a bad descale stores would pass for dirt that was left alone.
        unused[rows[appended], slots[appended]] = not (self.fp8 and self.out_of_range)
        for name in _CACHES:
            values.mark_unused(name, unused)
        if self.page_size:
            needed = (seen | appended).unflatten(1, (-1, self.page_size)).any(2)
            values.mark_unused("block_table", ~needed)

    def forward(self, tensors):
        out, lse = hipattn.flash_attn_with_kvcache(
            *(tensors[name] for name in ("q", *_CACHES)),
            cache_seqlens=self._same_length if self.lengths == "number" else tensors.get("cache_seqlens"),
            rotary_interleaved=self.interleaved,
            **{name: tensors.get(name) for name in _OPTIONAL},
            **self.flash_options(tensors),
        )
        return {"out": out, "lse": lse}

    def reference(self, tensors, dtype):
        """An fp8 cache must hold the new tokens already."""
        keys, values = (tensors[name].to(dtype, copy=True) for name in _CACHES)
        rows, slots = self._places(tensors)
        appended = self._written_caches if not self.fp8 else ()
        if appended:
            _, place, new = self._new_tokens(tensors, dtype)
            keys[place], values[place] = new

        step = int(self.causal or max(self.window) >= 0)
        positions = self._lengths(tensors).clamp(min=0)[:, None] + step * torch.arange(self.queries).to(rows)
        q = self._rotated(tensors, tensors["q"].to(dtype), positions)
        first, end = self._key_range(tensors)
        shifted = (first[:, None] + torch.arange(self.capacity).to(rows)).clamp(max=self.capacity - 1)
        place = rows.gather(1, shifted).clamp(0, len(keys) - 1), slots.gather(1, shifted)
        given = {**tensors, "seqlens_k": end - first}
        out, lse = self.attend_to_cache(
            q, keys[place], values[place], given, dtype, self._is_invalid(tensors)
        )
        return {"out": out, "lse": lse, **dict(zip(appended, (keys, values), strict=False))}

    def errors(self, tensors, results):
        self.check_independence(tensors, results)
        if self.fp8 and self._written_caches:
            # A last bit of a rotated key can change its code, so attention is judged on the stored codes.
            self._check_codes(tensors, results)
            tensors = tensors | {name: results[name] for name in _CACHES}
        # Rounding the rotated q and k to 16 bits moves the logits, here as in torch's ops.
        own_rule = () if self.rotary_pairs and self.dtype != torch.float32 else ("lse",)
        exact, baseline = self.exact_and_baseline(tensors, results, own_rule)
        errors = {
            name: self.lse_error(results[name], exact[name])
            if name in own_rule
            else beside_torch(results[name], exact[name], baseline[name])
            for name in exact
        }
        for name in exact.keys() & _CACHES:
            is_copy = name == "v_cache" or not self.rotary_pairs
            differs = results[name] != exact[name]
            wrong = differs if is_copy else differs & (exact[name] == tensors[name])
            assert not wrong.any(), f"{name} has an element that is not the one appended, or the one it had"
        return errors

    def alone(self, tensors, sequence):
        names = ["q", "k", "v", "out", "cache_seqlens", "cache_batch_idx", "cache_leftpad", "block_table"]
        names += () if self.page_size or self.is_indexed else _CACHES
        row = slice(sequence, sequence + 1)
        return tensors | {x: tensors[x][row] for x in names if x in tensors}, {"out": row, "lse": row}

    def _new_tokens(self, tensors, dtype):
        """Of those that have a slot: the sequences, the indices into the caches, and the keys and values."""
        (tokens, appended), (rows, slots) = self._appends(tensors), self._places(tensors)
        sequence, position = appended.nonzero().T
        keys, values = (tensors[name][sequence, tokens[appended]].to(dtype) for name in "kv")
        return sequence, (rows[appended], slots[appended]), (self._rotated(tensors, keys, position), values)

    def _check_codes(self, tensors, results):
        """Rotated keys may have been summed in float32, and rounded to q's type, on the way."""
        sequence, place, new = self._new_tokens(tensors, torch.float64)
        for name, tokens in zip("kv", new, strict=True):
            slack = torch.zeros_like(tokens)
            if name == "k" and self.rotary_pairs:
                limits, largest = torch.finfo(self.dtype), tokens.abs().amax(-1, keepdim=True)
                rounding = limits.eps / 2 * tokens.abs().clamp(min=limits.smallest_normal) + 2**-21 * largest
                slack[..., : 2 * self.rotary_pairs] = rounding[..., : 2 * self.rotary_pairs]
            descales = self.fp8.descales(tensors, name, self.batch, self.key_heads)[sequence, :, None]
            bounds = [tensors[f"{name}_cache"].double() for _ in range(2)]
            for bound, unscaled in zip(bounds, (tokens - slack, tokens + slack), strict=True):
                bound[place] = self.fp8.encode(unscaled.float() / descales).double()
            assert_between(f"{name}_cache", results[f"{name}_cache"], *bounds)

    def _lengths(self, tensors):
        if "cache_seqlens" in tensors:
            return tensors["cache_seqlens"].long()
        return torch.full((self.batch,), self._same_length, device=self.device)

    def _key_range(self, tensors):
        end = (self._lengths(tensors).clamp(min=0) + (self.new or 0)).clamp(max=self.capacity)
        first = tensors["cache_leftpad"].long() if self.has_left_padding else torch.zeros_like(end)
        return first.clamp(min=0).minimum(end), end

    def _seen(self, tensors):
        first, end = self._key_range(tensors)
        if self.window[0] >= 0:
            first = first.maximum(end - self.queries - min(self.window[0], self.capacity))
        position = torch.arange(self.capacity, device=self.device)
        return (position >= first[:, None]) & (position < end[:, None])

    def _is_invalid(self, tensors):
        lengths, (rows, _) = self._lengths(tensors), self._places(tensors)
        is_missing = self._seen(tensors) & ((rows < 0) | (rows >= len(tensors["k_cache"])))
        is_invalid = (lengths < 0) | (lengths + (self.new or 0) > self.capacity) | is_missing.any(1)
        return is_invalid | (tensors["cache_leftpad"] < 0) if self.has_left_padding else is_invalid

    def _places(self, tensors):
        """For each sequence and position, the first two indices into the caches. The first may be invalid."""
        position = torch.arange(self.capacity, device=self.device).expand(self.batch, -1)
        if self.page_size:
            return tensors["block_table"].long().gather(
                1, position // self.page_size
            ), position % self.page_size
        rows = tensors.get("cache_batch_idx", torch.arange(self.batch, device=self.device))
        return rows.long()[:, None].expand_as(position), position

    def _appends(self, tensors):
        """For each sequence and position, the number of its new token, and whether it gets one."""
        lengths, (rows, _) = self._lengths(tensors)[:, None], self._places(tensors)
        tokens = torch.arange(self.capacity, device=self.device) - lengths
        exists = (rows >= 0) & (rows < len(tensors["k_cache"]))
        return tokens, exists & (lengths >= 0) & (tokens >= 0) & (tokens < (self.new or 0))

    def _rotated(self, tensors, tokens, positions):
        if not self.rotary_pairs:
            return tokens
        last = len(tensors["rotary_cos"]) - 1
        is_past, positions = (positions > last)[..., None, None], positions.clamp(max=last)
        cos, sin = (
            tensors[name][positions][..., None, :].to(tokens.dtype) for name in ("rotary_cos", "rotary_sin")
        )
        columns = torch.arange(2 * self.rotary_pairs, device=self.device)
        xs, ys = columns.view(-1, 2).T if self.interleaved else columns.view(2, -1)
        rotated = tokens.clone()
        rotated[..., xs] = tokens[..., xs] * cos - tokens[..., ys] * sin
        rotated[..., ys] = tokens[..., xs] * sin + tokens[..., ys] * cos
        rotated = rotated.masked_fill(is_past, math.nan)
        # The cache holds rotated keys in its own type, and the kernels round rotated queries too.
        return rotated if tokens.dtype == torch.float64 else rotated.to(self.dtype).to(tokens.dtype)
