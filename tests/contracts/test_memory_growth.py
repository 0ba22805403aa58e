"""Beside its outputs, a call takes only its workspace. That must not grow with the product of two lengths."""

import pytest
import torch

import hipattn

USUAL = 4096


def trained(function, *operands):
    leaves = [operand.requires_grad_() for operand in operands]
    out = function(*leaves)
    torch.autograd.grad(out, leaves, torch.empty_like(out))


def packed(q, k):
    offsets = torch.zeros(5, dtype=torch.int32, device=q.device)
    return hipattn.flash_attn_varlen_func(q, k, k, offsets, offsets, len(q), len(k))


CALLS = {
    "attention": lambda new, n: trained(hipattn.flash_attn_func, *(new(1, n, 16, 64) for _ in "qkv")),
    "varlen": lambda new, n: trained(packed, new(n, 16, 64), new(n, 2, 64)),
    "decode": lambda new, n: hipattn.flash_attn_with_kvcache(
        new(1, 1, 8, 64), *(new(1, n, 2, 64) for _ in "kv")
    ),
    "conv1x1": lambda new, n: trained(hipattn.conv1x1, new(8, 128, n // 64, 64), new(256, 128)),
    "topk": lambda new, n: hipattn.indexer_topk(new(n, 8, 64), new(n, 64), new(n, 8), 64),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_ten_times_the_lengths_take_at_most_ten_times_the_workspace(kernel_backend, call):
    def new(*size):
        return torch.empty(size, dtype=torch.float16, device=kernel_backend.device)

    def workspace(length):
        first = hipattn.explain(call, new, length)
        return sum(plan.workspace_bytes for plan in (first, *first.later_calls))

    assert 0 < workspace(10 * USUAL) <= 10 * workspace(USUAL)
