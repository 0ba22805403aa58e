"""Calls of the paged indexer."""

import torch

import hipattn
from tests.ops.indexer.helpers import BF16, assert_same, expected_scores, int32, make_inputs, pack, paginate

KEYS = 768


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
