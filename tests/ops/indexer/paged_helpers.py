"""Calls of the paged indexer."""

import pytest
import torch

import hipattn
from hipattn._testing.guard_pages import guarded_empty
from tests.ops.indexer.helpers import BF16, assert_same, expected_scores, int32, make_inputs, pack, paginate

KEYS = 768

# Keys in registers, on each wavefront size, and keys in LDS.
on_each_loader = pytest.mark.parametrize(
    "backend", ["cpu", "gfx942", "gfx1151", "gfx1030", "gpu", "gpu-portable"], indirect=True
)

# From the numbers of pages, slots and columns: the three strides, and the storage offset.
LAYOUTS = {
    "padded pages": lambda pages, slots, row: (slots * row + 44, row, 1, 0),
    "odd pages": lambda pages, slots, row: (slots * row + 1, row, 1, 0),
    "one layer of three": lambda pages, slots, row: (3 * slots * row, row, 1, slots * row),
    "an offset of 4": lambda pages, slots, row: (slots * row, row, 1, 4),
    "an offset of 1": lambda pages, slots, row: (slots * row, row, 1, 1),
    "padded rows": lambda pages, slots, row: (slots * (row + 12), row + 12, 1, 0),
    "odd rows": lambda pages, slots, row: (slots * (row + 1), row + 1, 1, 0),
    "slots outermost": lambda pages, slots, row: (row, pages * row, 1, 0),
    "slots innermost": lambda pages, slots, row: (slots * row, 1, slots, 0),
    "every other column": lambda pages, slots, row: (2 * slots * row, 2 * row, 2, 1),
}


def laid_out(cache, layout, backend):
    """A copy among NaN, which on the CPU ends at an unmapped page."""
    *strides, offset = LAYOUTS[layout](cache.size(0), cache.size(1), cache.size(-1))
    strides[2:2] = [0] * (cache.dim() - 3)
    count = offset + 1 + sum((size - 1) * stride for size, stride in zip(cache.shape, strides, strict=True))
    if backend.is_gpu:
        memory = cache.new_empty(count)
    else:
        # The start keeps the alignment that the layout asks for.
        memory = guarded_empty((-(-count // 16) * 16,), (1,), cache.dtype, "end")
    memory.view(torch.uint8).fill_(255)
    return memory.as_strided(cache.shape, strides, memory.storage_offset() + offset).copy_(cache)


def make_call(backend, page_size=16, dtype=BF16, keys=KEYS, heads=40):
    """Three sequences of two tokens."""
    q, k, weights = make_inputs(backend, 2, keys, heads, batch=3, dtype=dtype)
    pages, k_scale, table = paginate(k, backend.randn(3, keys), page_size)
    lengths = int32([keys, keys - 67, 300], backend)
    call = {"q": q, "weights": weights, "block_table": table, "seqlens_k": lengths}
    is_packed = dtype.itemsize == 1
    return call | ({"k_cache": pack(pages, k_scale)} if is_packed else {"k_cache": pages, "k_scale": k_scale})


def results(call):
    return hipattn.paged_indexer_scores(**call), hipattn.paged_indexer_topk(**call, topk=5)


def assert_voids(sequence, call, good):
    scores, lists = (x.clone() for x in good)
    assert scores[sequence].isfinite().any()
    scores[sequence] = scores[sequence].where(scores[sequence] == -torch.inf, torch.nan)
    lists[sequence] = -1
    assert_same(results(call), (scores, lists))


def with_page(call, sequence, entry, page):
    table = call["block_table"].clone()
    table[sequence, entry] = page
    return call | {"block_table": table}


def make_paged(backend, tokens, page_size, dtype, k_dtype=None, keys=384, head_size=128):
    """Three sequences of up to `keys` keys. Past their ends, the cache holds NaN and the table nonsense."""
    q, k, weights = make_inputs(backend, tokens, keys, 64, head_size, batch=3, dtype=dtype, k_dtype=k_dtype)
    k_scale, lengths = backend.randn(3, keys), int32([keys, 1, keys * 2 // 3 + 3], backend)
    k_end = lengths[:, None] + int32(range(1 - tokens, 1), backend)
    expected = expected_scores(q, k, weights, k_scale=k_scale, k_end=k_end)

    unused = torch.arange(keys, device=backend.device) >= lengths[:, None]
    k = k.float().masked_fill(unused[..., None], torch.nan).to(k.dtype)
    pages, scales, table = paginate(k, k_scale.masked_fill(unused, torch.nan), page_size)
    table = torch.where(unused[:, ::page_size], int32([[0], [-1], [2**31 - 1]], backend), table)
    return (q, pages, weights, table, lengths), scales, k_end, expected
