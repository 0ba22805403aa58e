"""Every op, forward and backward, touches only its own memory, and its workspace grows linearly."""

from dataclasses import replace

import pytest
import torch

import hipattn
from tests.contracts.helpers import every_op
from tests.contracts.properties import Layout
from tests.contracts.properties.case import dense_copies
from tests.contracts.properties.memory import SIDES
from tests.contracts.properties.samples import ALL, ATTENTION, sample, with_layout

DIMS = (-1, -2, -3, -4)


@pytest.mark.core
@every_op
@pytest.mark.parametrize("side", SIDES)
def test_beside_unmapped_pages_and_across_4_gib(kernel_backend, op, side):
    with_layout(sample(op, kernel_backend, output_side=side), Layout(side=side)).check()


@every_op
def test_storage_offsets(one_of_each, op):
    case = sample(op, one_of_each)
    names = case.draw_values().tensors
    layouts = {name: Layout(offset=1 + index % 3, side="start") for index, name in enumerate(names)}
    replace(case, layouts=layouts).check()


@every_op
@pytest.mark.parametrize("dim", DIMS)
def test_inputs_and_gradients_with_a_stride_of_zero(one_of_each, op, dim):
    with_layout(sample(op, one_of_each), Layout(expanded=(dim,))).check()


@every_op
@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize("backend", ["gfx942", "gfx1151"], indirect=True)
def test_offsets_past_32_bits(backend, op, dim):
    with_layout(sample(op, backend), Layout(far=(dim, 2**33))).check()


def test_offsets_past_32_bits_on_the_gpu(gpu):
    """One test, and one tensor at a time, since each takes up to 8 GiB."""
    for op in ALL:
        case = sample(op, gpu)
        for name, tensor in case.draw_values().tensors.items():
            for dim in DIMS[: tensor.dim()]:
                with_layout(case, Layout(far=(dim, 2**33)), [name]).check()
                torch.cuda.empty_cache()


def test_outputs_past_32_bits(gpu):
    """65,537 copies of one sequence give 2^31 elements and more, so all must have the bits of the first."""
    small = {"batch": 1, "queries": 257, "keys": 3, "key_heads": 1, "group": 2, "padded": "", "mask": None}
    rules = {"slopes": 0, "sinks": None, "incoming": ("out",), "new": None, "rotary_pairs": None}
    for op in ("attention", "kv-cache"):
        case = sample(op, gpu, **small, **rules, spare_rows=0, has_left_padding=False, lengths="none")
        one = dense_copies(case.draw_values().tensors)
        expected = case.run(one)
        for name, result in case.run({n: x.expand(65537, *x.shape[1:]) for n, x in one.items()}).items():
            first = result[:1]
            assert all((part == first).all() for part in result.split(4096)), name
            # The small call may have had other tiles.
            limit = 2 * torch.finfo(torch.float16).eps * expected[name].abs().max().item()
            torch.testing.assert_close(first, expected[name], rtol=0, atol=limit)
        del result, first
        torch.cuda.empty_cache()


@every_op
def test_more_sequences_than_a_grid_dimension(gpu, op):
    tiny = {"queries": 1, "new": 1, "keys": 3, "key_heads": 1, "size": 8, "value_size": 8, "rotary_pairs": 2}
    sample(op, gpu, batch=65537, **tiny, tokens=1, topk=2, channels=8, filters=8, height=1, width=1).check()


@pytest.mark.parametrize("op", [op for op in ATTENTION if "varlen" in op or "cache" in op])
def test_more_heads_than_a_grid_dimension(gpu, op):
    tiny = {"queries": 1, "new": 1, "keys": 3, "size": 8, "value_size": 8, "rotary_pairs": 2}
    sample(op, gpu, key_heads=65537, **tiny).check()


@every_op
@pytest.mark.parametrize("dirt", ["nan", "inf"])
def test_dirt_in_padding_and_unused_slots_changes_no_bit(one_of_each, op, dirt):
    sample(op, one_of_each, dirt=dirt, is_ragged=True, seed=4, repeats_dense=True).check()


@every_op
def test_each_size_may_be_zero(one_of_each, op):
    sizes = (
        "batch",
        "queries",
        "tokens",
        "keys",
        "new",
        "size",
        "value_size",
        "channels",
        "filters",
        "height",
    )
    for name in (name for name in sizes if name in ALL[op][1]):
        if name != "batch" or "varlen" not in op:
            sample(op, one_of_each, **{name: 0}, rotary_pairs=None).check()


USUAL = 4096


def trained(function, *operands):
    leaves = [operand.requires_grad_() for operand in operands]
    out = function(*leaves)
    torch.autograd.grad(out, leaves, torch.empty_like(out))


def packed(q, k):
    offsets = torch.zeros(5, dtype=torch.int32, device=q.device)
    return hipattn.flash_attn_varlen_func(q, k, k, offsets, offsets, len(q), len(k))


def listed(q, k):
    indices = torch.empty(*q.shape[:2], 64, dtype=torch.int32, device=q.device)
    return hipattn.sparse_attention(q, k, k, indices)


CALLS = {
    "sparse": lambda new, n: trained(listed, new(1, n, 16, 64), new(1, n, 1, 64)),
    "attention": lambda new, n: trained(hipattn.flash_attn_func, *(new(1, n, 16, 64) for _ in "qkv")),
    "varlen": lambda new, n: trained(packed, new(n, 16, 64), new(n, 2, 64)),
    "decode": lambda new, n: hipattn.flash_attn_with_kvcache(
        new(1, 1, 8, 64), *(new(1, n, 2, 64) for _ in "kv")
    ),
    "conv1x1": lambda new, n: trained(hipattn.conv1x1, new(8, 128, n // 64, 64), new(256, 128)),
    "topk": lambda new, n: hipattn.indexer_topk(new(n, 8, 64), new(n, 64), new(n, 8), 64),
}


@pytest.mark.core
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_ten_times_the_lengths_take_at_most_ten_times_the_workspace(kernel_backend, call):
    def new(*size):
        return torch.empty(size, dtype=torch.float16, device=kernel_backend.device)

    def workspace(length):
        first = hipattn.explain(call, new, length)
        return sum(plan.workspace_bytes for plan in (first, *first.later_calls))

    assert 0 < workspace(10 * USUAL) <= 10 * workspace(USUAL)
