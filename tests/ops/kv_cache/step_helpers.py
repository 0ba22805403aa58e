"""A step of an inference engine, as keywords of `flash_attn_varlen_func`, and its judge."""

import itertools
import math

import torch

import hipattn
from hipattn._testing import accuracy
from tests import accuracy_record
from tests.ops.attention.helpers import int32

FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def make_step(
    backend,
    queries,
    keys,
    *,
    heads=4,
    key_heads=2,
    size=64,
    value_size=None,
    page_size=16,
    dtype=torch.float16,
    stored=None,
    padding=0,
    causal=True,
    **options,
):
    """Sequence i has `queries[i]` new tokens and `keys[i]` keys. Every unused slot holds NaN."""
    counts = [-(-length // page_size) for length in keys]
    free = (1 + torch.randperm(sum(counts))).split(counts)
    table = torch.full((len(keys), max([1, *counts])), -1)
    is_used = torch.zeros(sum(counts) + 2, page_size, dtype=torch.bool)
    for row, pages, length in zip(table, free, keys, strict=True):
        row[: len(pages)] = pages
        is_used[pages] = torch.arange(len(pages) * page_size).view(-1, page_size) < length
    step = {
        "q": backend.randn(sum(queries) + padding, heads, size, dtype=dtype),
        "cu_seqlens_q": int32([0, *itertools.accumulate(queries)], backend),
        "seqused_k": int32(keys, backend),
        "block_table": table.int().to(backend.device),
        "causal": causal,
    }
    for name, columns in (("k", size), ("v", size if value_size is None else value_size)):
        values = torch.randn(*is_used.shape, key_heads, columns).masked_fill(
            ~is_used[..., None, None], math.nan
        )
        if stored is not None:
            values *= 16
            step[f"{name}_descale"] = ((0.5 + torch.rand(len(keys), key_heads)) / 16).to(backend.device)
        step[name] = values.to(stored or dtype).to(backend.device)
    return step | options


def run_step(step):
    return hipattn.flash_attn_varlen_func(**step, return_lse=True)


def rows_of(step, sequence):
    return slice(*step["cu_seqlens_q"][sequence : sequence + 2].tolist())


def alone(step, sequence):
    """The step with only one of its sequences."""
    q = step["q"][rows_of(step, sequence)]
    own = {"q": q, "cu_seqlens_q": step["cu_seqlens_q"].new_tensor([0, len(q)])}
    lists = ("seqused_k", "block_table", "k_descale", "v_descale")
    return step | own | {name: step[name][sequence, None] for name in lists if name in step}


def _gathered(step, name, sequence):
    cache = step[name].cpu().double()
    pages = step["block_table"][sequence].cpu().clamp(0, len(cache) - 1)
    values = cache[pages].flatten(0, 1)[None, : step["seqused_k"][sequence]]
    if (descale := step.get(f"{name}_descale")) is None:
        return values
    return values * descale.cpu().expand(len(step["seqused_k"]), cache.size(2))[sequence, :, None]


def assert_right(step, out, lse, sequences=None):
    """Against float64 on the cache's exact values."""
    left, right = step.get("window_size", (-1, -1))
    options = {"window_left": left, "window_right": right, "softcap": step.get("softcap", 0.0)}
    options |= {name: step[name].cpu() for name in ("sinks", "alibi_slopes") if name in step}
    results = []
    for sequence in range(len(step["seqused_k"])) if sequences is None else sequences:
        rows = rows_of(step, sequence)
        operands = step["q"][None, rows].cpu(), _gathered(step, "k", sequence), _gathered(step, "v", sequence)
        expected, baseline = (
            accuracy.attention(
                *operands, None, step.get("softmax_scale"), step["causal"], dtype=dtype, **options
            )
            for dtype in (torch.float64, out.dtype)
        )
        torch.testing.assert_close(lse[None, :, rows].cpu().double(), expected[1], rtol=1e-5, atol=1e-5)
        results.append((out[rows].cpu(), expected[0][0], baseline[0][0]))
    actual, expected, baseline = map(torch.cat, zip(*results, strict=True))
    error = accuracy.largest_error(actual, expected)
    accuracy_record.judge("output", out.dtype, error, accuracy.torch_error(baseline, expected))


def check_step(step):
    out, lse = run_step(step)
    assert_right(step, out, lse)
    return out, lse
