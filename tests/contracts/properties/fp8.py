"""The codes and descales of a case's fp8 caches."""

import math
from dataclasses import dataclass

import torch

from tests.contracts.properties.record import Record

DESCALE_SHAPES = ("full", "scalar", "heads", "rows", None)


@dataclass(frozen=True, repr=False)
class Fp8(Record):
    dtype: torch.dtype = torch.float8_e4m3fn
    k_descale: str | None = "full"
    """One of DESCALE_SHAPES."""
    v_descale: str | None = "full"
    code_spread: float = 16.0
    """The standard deviation of codes that have a descale. Past about 100, many saturate."""

    def add_to(self, values, name, suffix, size, rows, std, may_expand):
        """Adds the cache of "k" or "v", and its descales for `rows` sequences or tokens."""
        if shape := getattr(self, f"{name}_descale"):
            heads = size[-2]
            sizes = {"full": (rows, heads), "scalar": (), "heads": (heads,), "rows": (rows, 1)}
            values.add(
                f"{name}_descale", (0.5 + values.normal(*sizes[shape]).sigmoid()) * std / self.code_spread
            )
            std = self.code_spread
        values.add(name + suffix, self.encode(values.normal(*size) * std), may_expand)

    def spoil_descales(self, values):
        for name in ("k_descale", "v_descale"):
            descale = values.tensors.get(name)
            if descale is not None and descale.numel() > 0 and values.integers.random() < 0.4:
                index = tuple(map(values.integers.randrange, descale.shape))
                descale[index] = values.integers.choice([0, -1, math.inf, math.nan])

    def descales(self, tensors, name, rows, heads):
        """`[rows, heads]`, with NaN for those that are not positive and finite."""
        descale = tensors.get(f"{name}_descale", torch.ones((), device=next(iter(tensors.values())).device))
        return descale.where((descale > 0) & descale.isfinite(), math.nan).expand(rows, heads)

    def encode(self, scaled):
        largest = torch.finfo(self.dtype).max
        return scaled.float().clamp(-largest, largest).to(self.dtype)


def assert_between(name, cache, lowest, highest):
    """Each of these is NaN where the others are."""
    cache, lowest, highest = (each.double() for each in (cache, lowest, highest))
    is_right = torch.where(lowest.isnan(), cache.isnan(), (lowest <= cache) & (cache <= highest))
    assert is_right.all(), f"{name} has an element that is not the one appended, or the one it had"
