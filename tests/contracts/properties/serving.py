"""What the cases of packed sequences and of caches share: fp8, `out=`, splits, and NaN for bad numbers."""

import math
from dataclasses import dataclass, replace

from tests.contracts.properties.attention import AttentionCase
from tests.contracts.properties.case import assert_same_bits, dense_copies
from tests.contracts.properties.fp8 import Fp8

_UNWRITTEN = 777.0


@dataclass(frozen=True, kw_only=True, repr=False)
class ServingCase(AttentionCase):
    """A subclass also defines `alone(tensors, sequence)`: a call of that one, and its part of each result."""

    splits: int = 0
    has_out: bool = False
    """The call passes `out=`, and so has no gradients."""
    fp8: Fp8 | None = None
    """Of a cache."""
    out_of_range: bool = False
    """Some of a cache's lengths, rows, pages and descales are out of range."""

    @property
    def written(self):
        return ("out",) * self.has_out

    def layout_of(self, name):
        layout = super().layout_of(name)
        if name != "out":
            return layout
        far = () if layout.far[:1] == (-1,) else layout.far
        return replace(layout, order=(-1, *layout.order), gaps=(0, *layout.gaps[1:]), far=far)

    def add_queries(self, values, *tokens):
        super().add_queries(values, *tokens)
        if self.has_out:
            out = values.tensors["q"].new_full((*tokens, self.heads, self.value_size), _UNWRITTEN)
            values.add("out", out, may_expand=False)

    def add_caches(self, values, *slots, suffix="", may_expand=True):
        if not self.fp8:
            self.add_keys(values, *slots, suffix=suffix, may_expand=may_expand)
            return
        for name, size, std in (("k", self.size, self.spread), ("v", self.value_size, 1)):
            self.fp8.add_to(values, name, suffix, (*slots, self.key_heads, size), self.batch, std, may_expand)

    def spoil_descales(self, values):
        if self.fp8 and self.out_of_range:
            self.fp8.spoil_descales(values)

    def flash_options(self, tensors):
        given = {name: tensors.get(name) for name in ("out", "k_descale", "v_descale")}
        return {**super().flash_options(tensors), **given, "num_splits": self.splits}

    def attend_to_cache(self, q, k, v, tensors, dtype, is_invalid):
        """k and v are each sequence's, as stored. `is_invalid` is `[B]`."""
        is_nan = is_invalid[:, None].expand(self.batch, self.key_heads)
        if self.fp8:
            scales = [self.fp8.descales(tensors, name, self.batch, self.key_heads) for name in "kv"]
            is_nan = is_nan | (sum(scales).isnan() & (tensors["seqlens_k"] > 0)[:, None])
            k, v = (
                codes.double().nan_to_num() * scale.nan_to_num(1)[:, None, :, None]
                for codes, scale in zip((k, v), scales, strict=True)
            )
        out, lse = self.attend(q, k, v, tensors, dtype)
        is_nan = is_nan.repeat_interleave(self.group, 1)[..., None]
        return out.masked_fill(is_nan[:, None], math.nan), lse.masked_fill(is_nan, math.nan)

    def exact_and_baseline(self, tensors, results, own_rule=("lse",)):
        """Takes the NaNs that are due out of all three."""
        exact, baseline = super().exact_and_baseline(tensors, results, own_rule)
        for name in ("out", "lse"):
            is_nan = exact[name].isnan()
            assert results[name][is_nan].isnan().all(), f"{name} has a value that should be NaN"
            for each in (results, exact, baseline):
                each[name] = each[name].masked_fill(is_nan, 0)
        return exact, baseline

    def errors(self, tensors, results):
        self.check_independence(tensors, results)
        return super().errors(tensors, results)

    def check_independence(self, tensors, results):
        if self.splits != 1 or self.dropout or self.batch < 2:
            return
        sequence = self.seed % self.batch
        tensors = dense_copies(tensors)
        for name in ("alibi_slopes", "k_descale", "v_descale"):
            if name in tensors and tensors[name].dim() == 2:
                tensors[name] = tensors[name].expand(self.batch, -1)[sequence, None]
        own, parts = self.alone(tensors, sequence)
        with self.on_target():
            for name, result in self.forward(own).items():
                assert_same_bits(name, result, results[name][parts[name]], "depends on the batch")
