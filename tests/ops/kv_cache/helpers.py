"""Inputs for `flash_attn_with_kvcache`, and a reference that handles one token at a time."""

import math

import torch

import hipattn
from hipattn._testing import accuracy
from tests.ops.attention.helpers import assert_same_bits, int32

with_kvcache = hipattn.flash_attn_with_kvcache


def make_call(
    backend,
    lengths=(70, 5),
    *,
    queries=3,
    new=3,
    capacity=96,
    heads=4,
    key_heads=2,
    size=64,
    value_size=None,
    dtype=torch.float16,
    sequences=None,
    page_size=None,
    rotary_dim=None,
    **options,
):
    """Keywords for one call. Lists among the `options` become int32 tensors."""
    batch, value_size = len(lengths), size if value_size is None else value_size
    call = {name: int32(x, backend) if isinstance(x, list) else x for name, x in options.items()}
    rows = (sequences or batch, capacity)
    if page_size:
        pages = batch * capacity // page_size
        rows = (pages + 2, page_size)
        call.setdefault("block_table", int32((1 + torch.randperm(pages)).view(batch, -1).tolist(), backend))
    call["q"] = backend.randn(batch, queries, heads, size, dtype=dtype)
    call["cache_seqlens"] = int32(lengths, backend)
    for name, columns in (("k", size), ("v", value_size)):
        call[f"{name}_cache"] = backend.randn(*rows, key_heads, columns, dtype=dtype)
        if new is not None:
            call[name] = backend.randn(batch, new, key_heads, columns, dtype=dtype)
    if rotary_dim is not None:
        angles = backend.randn(capacity, rotary_dim // 2) * math.pi
        call.update(rotary_cos=angles.cos().to(dtype), rotary_sin=angles.sin().to(dtype))
    return call


def map_tensors(function, call):
    return {name: function(x) if torch.is_tensor(x) else x for name, x in call.items()}


def copy_of(call):
    return map_tensors(lambda x: x.clone(memory_format=torch.contiguous_format), call)


def results_of(call, function=with_kvcache):
    return (*function(**call, return_lse=True), call["k_cache"], call["v_cache"])


def _rotate(call, token, position):
    """`token` is [heads, head size], and gives the type to compute in."""
    if "rotary_cos" not in call:
        return token
    rows, pairs = call["rotary_cos"].shape
    if position >= rows:
        return torch.full_like(token, math.nan)
    cos, sin = (call[name][position].to(token.dtype) for name in ("rotary_cos", "rotary_sin"))
    order = torch.arange(2 * pairs)
    xs, ys = order.view(pairs, 2).T if call.get("rotary_interleaved", True) else order.view(2, pairs)
    rotated = token.clone()
    rotated[:, xs] = token[:, xs] * cos - token[:, ys] * sin
    rotated[:, ys] = token[:, xs] * sin + token[:, ys] * cos
    return rotated


def _places(call, sequence):
    """For each of a sequence's positions, the first two indices into the caches."""
    slots = range(call["k_cache"].size(1))
    if "block_table" in call:
        return [(page, slot) for page in call["block_table"][sequence].tolist() for slot in slots]
    row = int(call["cache_batch_idx"][sequence]) if "cache_batch_idx" in call else sequence
    return [(row, slot) for slot in slots]


def reference(call, dtype):
    """`out`, `lse` and both caches, by torch ops in `dtype` on the CPU. Bad indices act as documented."""
    call = map_tensors(torch.Tensor.cpu, call)
    q, keys, values = (call[name].to(dtype, copy=True) for name in ("q", "k_cache", "v_cache"))
    lengths = call["cache_seqlens"].tolist()
    new = call["k"].size(1) if "k" in call else 0
    for sequence, length in enumerate(lengths):
        for token, place in enumerate(_places(call, sequence)[length : length + new] if length >= 0 else []):
            if 0 <= place[0] < len(keys):
                keys[place] = _rotate(call, call["k"][sequence, token].to(dtype), length + token)
                values[place] = call["v"][sequence, token]

    causal, (left, right) = call.get("causal", False), call.get("window_size", (-1, -1))
    options = {"window_left": left, "window_right": right, "dtype": dtype}
    options.update({name: call[name] for name in ("softcap", "sinks") if name in call})
    outputs = []
    for sequence, length in enumerate(lengths):
        for i in range(q.size(1)):
            q[sequence, i] = _rotate(
                call, q[sequence, i], max(length, 0) + (i if causal or max(left, right) >= 0 else 0)
            )
        first = int(call["cache_leftpad"][sequence]) if "cache_leftpad" in call else 0
        places = _places(call, sequence)
        used = places[first : length + new]
        seen = used[-q.size(1) - left :] if left >= 0 else used
        is_valid = (
            first >= 0 and 0 <= length <= len(places) - new and all(0 <= row < len(keys) for row, _ in seen)
        )
        index = ([min(max(row, 0), len(keys) - 1) for row, _ in used], [slot for _, slot in used])
        if "alibi_slopes" in call:
            options["alibi_slopes"] = call["alibi_slopes"].expand(len(lengths), -1)[sequence]
        operands = (x[None] for x in (q[sequence], keys[index], values[index]))
        results = accuracy.attention(*operands, None, call.get("softmax_scale"), causal, **options)
        outputs.append([x if is_valid else x.fill_(math.nan) for x in results])
    out, lse = map(torch.cat, zip(*outputs, strict=True))
    return out, lse, keys, values


def run_and_check(call):
    """Calls the function, and judges its outputs and all that it left in its arguments against float64."""
    dtype = call["q"].dtype
    before, expected, baseline = copy_of(call), reference(call, torch.float64), reference(call, dtype)
    results = results_of(call)
    out, lse, keys, values = (result.cpu() for result in results)
    assert (out.dtype, lse.dtype) == (dtype, torch.float32)
    assert out.is_contiguous()
    for actual, index in ((out, 0), (lse, 1)):
        assert torch.equal(actual.isnan(), expected[index].isnan())
        for tensor in (expected[index], baseline[index]):
            tensor.masked_fill_(actual.isnan(), 0)
    out, lse = (x.masked_fill(x.isnan(), 0) for x in (out, lse))
    assert accuracy.largest_error(out, expected[0]) <= 2 * accuracy.torch_error(baseline[0], expected[0])

    assert_same_bits(values.double(), expected[3])
    untouched = expected[2] == before["k_cache"].cpu()
    assert_same_bits(keys[untouched], before["k_cache"].cpu()[untouched])
    if "rotary_cos" in call:
        # Rounding the rotated q and k moves the logits, here as in torch's ops.
        for actual, i in ((lse, 1), (keys, 2)):
            assert accuracy.largest_error(actual, expected[i]) <= 2 * accuracy.torch_error(
                baseline[i], expected[i]
            )
    else:
        assert_same_bits(keys.double(), expected[2])
        torch.testing.assert_close(lse.double(), expected[1], rtol=1e-5, atol=1e-5)
    for name, value in call.items():
        if torch.is_tensor(value) and not name.endswith("_cache"):
            assert_same_bits(value, before[name])
    return results
