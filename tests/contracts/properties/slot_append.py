"""Cases of `append_kv_cache`."""

from dataclasses import dataclass

import torch

import hipattn
from tests.contracts.properties.case import Case
from tests.contracts.properties.fp8 import Fp8, assert_between


@dataclass(frozen=True, kw_only=True, repr=False)
class SlotAppend(Case):
    tokens: int = 1
    """Those in `slot_mapping`, of which about a fifth are skipped."""
    padding: int = 0
    """Tokens after them."""
    key_heads: int = 1
    size: int = 8
    value_size: int = 8
    spread: float = 1.0
    page_size: int = 16
    spare_pages: int = 0
    slot_dtype: torch.dtype = torch.int64
    fp8: Fp8 | None = None
    out_of_range: bool = False
    """Some slots and descales are out of range."""

    written = ("k_cache", "v_cache")

    def fill(self, values):
        pages = -(-self.tokens // self.page_size) + self.spare_pages
        capacity, limits = pages * self.page_size, torch.iinfo(self.slot_dtype)
        strays = [-1]
        if self.out_of_range:
            strays += [-2, capacity, limits.min, limits.max, min(2**32, limits.max)]
        slots = [
            values.integers.choice(strays) if values.integers.random() < 0.2 else slot
            for slot in values.integers.sample(range(capacity), self.tokens)
        ]
        values.add("slot_mapping", torch.tensor(slots, dtype=self.slot_dtype, device=values.device), False)
        is_skipped = [not 0 <= slot < capacity for slot in slots] + [True] * self.padding
        for name, size in (("k", self.size), ("v", self.value_size)):
            values.add_normal(name, (len(is_skipped), self.key_heads, size), self.dtype, self.spread)
            values.mark_unused(name, torch.tensor(is_skipped, device=values.device).bool().view(-1, 1, 1))
            shape = (pages, self.page_size, self.key_heads, size)
            if self.fp8:
                self.fp8.add_to(values, name, "_cache", shape, self.tokens, self.spread, may_expand=False)
            else:
                values.add_normal(f"{name}_cache", shape, self.dtype, may_expand=False)
        if self.fp8 and self.out_of_range:
            self.fp8.spoil_descales(values)

    def run(self, tensors):
        hipattn.append_kv_cache(**tensors)
        return {name: tensors[name] for name in self.written}

    def errors(self, tensors, results):
        """Every element must be exact."""
        for name in "kv":
            new = tensors[name][: self.tokens]
            if self.fp8:
                descales = self.fp8.descales(tensors, name, self.tokens, self.key_heads)
                new = self.fp8.encode(new.float() / descales[..., None])
            expected, slots = tensors[f"{name}_cache"].double().flatten(0, 1), tensors["slot_mapping"].long()
            has_slot = (slots >= 0) & (slots < len(expected))
            expected[slots[has_slot]] = new.double()[has_slot]
            assert_between(f"{name}_cache", results[f"{name}_cache"].flatten(0, 1), expected, expected)
        return {}
