"""The references of the KV cache's functions, in torch ops. They serve CPU tensors."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hipattn._compat.internals import argument_names
from hipattn._ops.attention.fp8 import as_bits, decoded, descales_at, encoded, spoil_heads
from hipattn._ops.attention.reference import Options, attend, seen_keys
from hipattn._ops.common.overlap import require_own_memory

_ARGUMENT_NAMES = argument_names(torch.ops.hipattn._cache_attend.default)[:-1]  # all but the path


@dataclass(frozen=True, kw_only=True)
class CacheCall(Options):
    """The arguments of the private ops. `seqlens_k` is flash-attn's `cache_seqlens`."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k: Tensor | None
    v: Tensor | None
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    cache_batch_idx: Tensor | None
    cache_leftpad: Tensor | None
    block_table: Tensor | None
    rotary_interleaved: bool

    @staticmethod
    def of(arguments: Sequence[Any]) -> "CacheCall":
        return CacheCall(**dict(zip(_ARGUMENT_NAMES, arguments, strict=False)))

    @property
    def capacity(self) -> int:
        pages = 1 if self.block_table is None else self.block_table.size(1)
        return pages * self.k_cache.size(1) if self.k_cache.size(0) else 0

    def length(self, sequence: int) -> int:
        return self.capacity if self.seqlens_k is None else int(self.seqlens_k[sequence])

    def slots(self, sequence: int, begin: int, end: int) -> tuple[Tensor, Tensor]:
        """The caches' first two indices for those positions that exist. The first may be out of range."""
        positions = torch.arange(*slice(max(begin, 0), max(begin, end, 0)).indices(self.capacity))
        if self.block_table is not None:
            page_size = self.k_cache.size(1)
            return self.block_table[sequence, positions // page_size].long(), positions % page_size
        row = sequence if self.cache_batch_idx is None else int(self.cache_batch_idx[sequence])
        return torch.full_like(positions, row), positions


def append_and_attend(call: CacheCall, out: Tensor, lse: Tensor) -> None:
    """Fills `out` and `lse`. Every append comes first, as sequences may share pages."""
    if call.k is not None and call.v is not None and call.k.numel() + call.v.numel() > 0:
        _require_separate_caches(call)
    # Attention allocates as it goes, so it may fail after the appends.
    with ExitStack() as undo:
        for sequence in range(call.q.size(0)):
            _append(call, sequence, undo)
        for sequence in range(call.q.size(0)):
            _attend(call, sequence, out[sequence, None], lse[sequence, None])
        undo.pop_all()


def append_to_slots(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
) -> None:
    if len(slot_mapping) == 0:
        return
    read = {"k": k, "v": v, "slot_mapping": slot_mapping, "k_descale": k_descale, "v_descale": v_descale}
    require_own_memory({"k_cache": k_cache, "v_cache": v_cache}, read)
    pages, page_size = k_cache.shape[:2]
    tokens = ((slot_mapping >= 0) & (slot_mapping < pages * page_size)).nonzero()[:, 0]
    slots = slot_mapping[tokens].long()
    index = slots // page_size, slots % page_size
    keys, values = (
        encoded(new[tokens], k_cache.dtype, descales_at(descale, len(slot_mapping), tokens))
        for new, descale in ((k, k_descale), (v, v_descale))
    )
    as_bits(k_cache)[index], as_bits(v_cache)[index] = as_bits(keys), as_bits(values)


def _require_separate_caches(call: CacheCall) -> None:
    rows = call.q.size(0) if call.cache_batch_idx is None and call.block_table is None else None
    tensors = dict(vars(call))
    tensors["cache_seqlens"] = tensors.pop("seqlens_k")
    caches = {name: tensors.pop(name)[:rows] for name in ("k_cache", "v_cache")}
    if call.block_table is None or not _are_pages_apart(call.k_cache, call.v_cache):
        require_own_memory(caches, tensors)
    else:
        for name, cache in caches.items():
            require_own_memory({name: cache}, tensors)


def _are_pages_apart(keys: Tensor, values: Tensor) -> bool:
    page_bytes, distance = keys.stride(0) * keys.element_size(), values.data_ptr() - keys.data_ptr()
    is_alike = keys.stride() == values.stride() and keys.shape == values.shape
    return is_alike and page_bytes > 0 and distance != 0 and distance % page_bytes == 0


def _append(call: CacheCall, sequence: int, undo: ExitStack) -> None:
    length = call.length(sequence)
    if call.k is None or call.v is None or length < 0:
        return
    rows, slots = call.slots(sequence, length, length + call.k.size(1))
    tokens = ((rows >= 0) & (rows < call.k_cache.size(0))).nonzero()[:, 0]
    index = rows[tokens], slots[tokens]
    keys = _rotated(call, call.k[sequence, tokens], length + tokens)
    for cache, new, descale in (
        (call.k_cache, keys, call.k_descale),
        (call.v_cache, call.v[sequence, tokens], call.v_descale),
    ):
        bits = as_bits(cache)
        undo.callback(bits.index_put_, index, bits[index])
        bits[index] = as_bits(encoded(new, cache.dtype, descales_at(descale, call.q.size(0), sequence)))


def _attend(call: CacheCall, sequence: int, out: Tensor, lse: Tensor) -> None:
    batch, queries, heads, _ = call.q.shape
    length = call.length(sequence)
    begin = 0 if call.cache_leftpad is None else int(call.cache_leftpad[sequence])
    end = length + (0 if call.k is None else call.k.size(1))
    rows, slots = call.slots(sequence, begin + seen_keys(queries, end - begin, call.window_left).start, end)
    if min(begin, length) < 0 or end > call.capacity or ((rows < 0) | (rows >= call.k_cache.size(0))).any():
        out.fill_(math.nan)
        lse.fill_(math.nan)
        return
    step = int(call.causal or call.window_left >= 0 or call.window_right >= 0)
    q = _rotated(call, call.q[sequence], length + step * torch.arange(queries))
    slopes = None if call.alibi_slopes is None else call.alibi_slopes.expand(batch, heads)[sequence]
    descales = [descales_at(descale, batch, sequence) for descale in (call.k_descale, call.v_descale)]
    keys, values = decoded(call.k_cache, call.v_cache, (rows, slots), *descales)
    options = replace(call, seqlens_k=None, alibi_slopes=slopes)
    attend(q[None], keys[None], values[None], options, lse.dtype, out, lse)
    spoil_heads(out, lse, keys[None], *descales)


def _rotated(call: CacheCall, tokens: Tensor, positions: Tensor) -> Tensor:
    """`tokens` is `[length, heads, head size]`."""
    if call.rotary_cos is None or call.rotary_sin is None:
        return tokens
    rows, pairs = call.rotary_cos.shape
    dtype = torch.promote_types(tokens.dtype, torch.float32)
    is_past = (positions >= rows)[:, None, None]
    cos, sin = (
        table[positions.clamp(max=rows - 1), None].to(dtype).masked_fill(is_past, math.nan)
        for table in (call.rotary_cos, call.rotary_sin)
    )
    if call.rotary_interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    x, y = tokens[..., first], tokens[..., second]
    rotated = tokens.clone()
    rotated[..., first] = x * cos - y * sin
    rotated[..., second] = y * cos + x * sin
    return rotated
