"""Inputs for the indexer, and its definition in float64. It shares no code with the package."""

import torch

import hipattn

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def make_inputs(backend, tokens=3, keys=70, heads=5, head_size=128, *, batch=2, dtype=BF16, k_dtype=None):
    q = backend.randn(batch, tokens, heads, head_size, dtype=dtype)
    k = backend.randn(batch, keys, head_size, dtype=k_dtype or dtype)
    return q, k, backend.randn(batch, tokens, heads)


def int32(values, backend):
    return torch.as_tensor(values, dtype=torch.int32, device=backend.device)


def visible_keys(q, k, causal=False, pos0=0, ratio=1, k_start=None, k_end=None, **_):
    key = torch.arange(k.size(-2), device=q.device)
    visible = torch.ones(*q.shape[:-2], len(key), dtype=torch.bool, device=q.device)
    if causal:
        visible &= key < (pos0 + torch.arange(q.size(-3), device=q.device)[:, None] + 1) // ratio
    if k_start is not None:
        visible &= key >= k_start[..., None]
    if k_end is not None:
        visible &= key < k_end[..., None]
    return visible


def expected_scores(q, k, weights, scale=1.0, k_scale=None, **options):
    dots = torch.einsum("...thd,...nd->...thn", q.double(), k.double())
    scores = scale * (dots.relu() * weights.double()[..., None]).sum(-2)
    if k_scale is not None:
        scores = scores * k_scale.double()[..., None, :]
    return scores.masked_fill(~visible_keys(q, k, **options), -torch.inf)


def plain_scores(q, k, weights, scale=1.0, k_scale=None, indices=None, **options):
    """In ordinary ops of the inputs' types, for autograd. With `indices`, the scores of those keys."""
    dtype = torch.promote_types(q.dtype, F32)
    dots = torch.einsum("bthd,bnd->bthn", q, k).to(dtype)
    scores = scale * (dots.relu() * weights.to(dtype)[..., None]).sum(2)
    if k_scale is not None:
        scores = scores * k_scale[:, None]
    if indices is None:
        return scores.masked_fill(~visible_keys(q, k, **options), -torch.inf)
    keys = k.size(1)
    listed = torch.nn.functional.pad(scores, (0, 1)).gather(2, indices.long().clamp(0, keys))
    return listed.masked_fill(indices < 0, -torch.inf).masked_fill(indices >= keys, torch.nan)


def on_grid(x):
    """Dot products of such values are exact, so no rounding moves one across relu's corner. Some are 0."""
    return (x.clamp(-8, 8) * 8).round() / 8


def expected_topk(scores, visible, topk):
    """By Python's stable sort, with NaN first."""
    lists = []
    for row, sees in zip(scores.flatten(0, -2).tolist(), visible.flatten(0, -2).tolist(), strict=True):
        keys = [key for key in range(len(row)) if sees[key]]
        keys.sort(key=lambda key, row=row: (1, -row[key]) if row[key] == row[key] else (0, 0))
        lists.append((keys + [-1] * topk)[:topk])
    return torch.tensor(lists, dtype=torch.int32, device=scores.device).view(*scores.shape[:-1], topk)


def by_key(lists):
    """What `sorted=False` gives for these lists: rising keys, and then -1."""
    last = torch.iinfo(torch.int32).max
    rising = lists.masked_fill(lists < 0, last).sort(dim=-1).values
    return rising.masked_fill(rising == last, -1)


def usual_share(q, use_fast_accum=False):
    """Hopper's fp8 units, which must be asked for, keep fewer bits of a sum than float32 does."""
    on_hopper = q.is_cuda and not torch.version.hip and torch.cuda.get_device_capability(q.device) == (9, 0)
    return 2e-3 if on_hopper and q.dtype == FN and use_fast_accum else 2e-4


def assert_scores(scores, expected, share=1e-5):
    """Infinities and NaN must match exactly, and the rest within `share` of the largest score."""
    largest = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(scores.double(), expected, rtol=0, atol=share * largest, equal_nan=True)


def run_and_check(q, k, weights, share=1e-5, **options):
    scores = hipattn.indexer_scores(q, k, weights, **options)
    assert scores.dtype == (F64 if q.dtype == F64 else F32)
    assert scores.is_contiguous()
    assert_scores(scores, expected_scores(q, k, weights, **options), share)
    return scores


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def paginate(k, k_scale, page_size):
    """Deals dense keys to shuffled pages. Returns their keys, their scales and the block table."""
    batch, keys, _ = k.shape
    order = torch.randperm(batch * keys // page_size, device=k.device)
    pages = k.view(torch.uint8).reshape(len(order), page_size, -1)[order].view(k.dtype)
    scales = k_scale.reshape(-1, page_size)[order]
    return pages, scales, order.argsort().view(batch, -1).int()


def shuffle(pages):
    """aiter's order: [16 keys, 16 columns] tiles, along the head and then down the page."""
    count, page_size, head_size = pages.shape
    tiles = pages.view(torch.uint8).reshape(count, page_size // 16, 16, head_size // 16, 16)
    return tiles.transpose(2, 3).reshape(pages.shape).view(pages.dtype)


def pack(pages, scales, padding=0):
    """DeepGEMM's and aiter's cache. aiter may add `padding` bytes for each key, at the end of a page."""
    count, page_size, _ = pages.shape
    spare = torch.full((count, page_size * padding), 255, dtype=torch.uint8, device=pages.device)
    parts = pages.view(torch.uint8).flatten(1), scales.view(torch.uint8), spare
    return torch.cat(parts, dim=1).view(count, page_size, 1, -1)
