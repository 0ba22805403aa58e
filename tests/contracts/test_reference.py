"""The judges themselves: the float64 reference, the error measures and the guard pages."""

import ctypes
import itertools
import math
import os
import resource
import signal

import pytest
import torch

from hipattn._ops.attention import reference as attention_reference
from hipattn._testing import accuracy, guard_pages
from tests.ops.attention.helpers import attention_errors


def attend_one_row(query, keys, values, position, bias, slope, sink, *, scale, softcap, left, right):
    """The definition, a key at a time."""
    seen = [j for j in range(len(keys)) if position - left <= j <= position + right]
    logits = [
        softcap * math.tanh(scale * float(query @ keys[j]) / softcap) + bias[j] - slope * abs(position - j)
        for j in seen
    ]
    total = sum(map(math.exp, logits)) + math.exp(sink)
    out = sum(math.exp(logit) / total * values[j] for logit, j in zip(logits, seen, strict=True))
    return out, math.log(total)


@pytest.mark.parametrize("top_left", [False, True])
@pytest.mark.parametrize("chunk", [1, 40, 150, 400, 1 << 21])
def test_reference_is_the_definition_however_it_is_chunked(monkeypatch, chunk, top_left):
    monkeypatch.setattr(attention_reference, "_CPU_CHUNK", chunk)
    q, k, v = (torch.randn(size).double() for size in [(3, 5, 4, 6), (3, 7, 2, 6), (3, 7, 2, 3)])
    mask, slopes, sinks = torch.randn(3, 4, 5, 7).double(), torch.rand(3, 4), torch.randn(4).double()
    lengths_q, lengths_k = [5, 4, 2], [7, 1, 6]
    out, lse = accuracy.attention(
        q,
        k,
        v,
        mask,
        0.3,
        causal_top_left=top_left,
        window_left=2,
        window_right=1,
        softcap=1.5,
        alibi_slopes=slopes,
        sinks=sinks,
        seqlens_q=torch.tensor(lengths_q),
        seqlens_k=torch.tensor(lengths_k),
    )
    for b, i, h in itertools.product(range(3), range(5), range(4)):
        count = lengths_k[b] if i < lengths_q[b] else 0
        position = i if top_left else i + lengths_k[b] - lengths_q[b]
        keys, values = k[b, :count, h // 2], v[b, :count, h // 2]
        row, row_lse = attend_one_row(
            q[b, i, h],
            keys,
            values,
            position,
            mask[b, h, i],
            float(slopes[b, h]),
            sinks[h],
            scale=0.3,
            softcap=1.5,
            left=2,
            right=1,
        )
        assert (out[b, i, h] - row).abs().max() < 1e-12
        assert abs(lse[b, h, i] - row_lse) < 1e-12


def test_error_counts_nan_and_a_wrong_infinity():
    expected = torch.tensor([1.0, -math.inf])
    assert accuracy.largest_error(torch.tensor([1.5, -math.inf]), expected) == 0.5
    assert accuracy.largest_error(torch.tensor([math.nan, -math.inf]), expected) == math.inf
    assert accuracy.largest_error(torch.tensor([1.0, 0.0]), expected) == math.inf


def test_a_dropped_key_is_far_outside_the_bound():
    q, k, v = (torch.randn(1, 200, 1, 64).bfloat16() for _ in range(3))
    wrong = accuracy.attention(q, k[:, :-1], v[:, :-1])[0].bfloat16()
    error, torch_error = attention_errors(wrong, q, k, v)
    assert error > 4 * torch_error


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("side", "offset"), [("end", 70), ("start", -1)])
def test_the_byte_beside_a_guarded_tensor_faults(side, offset):
    tensor = torch.randn(5, 7).half().t()
    copy = guard_pages.guarded(tensor, side)
    assert torch.equal(copy, tensor)
    assert copy.stride() == tensor.stride()
    child = os.fork()
    if child == 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        ctypes.string_at(copy.data_ptr() + offset, 1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGSEGV
