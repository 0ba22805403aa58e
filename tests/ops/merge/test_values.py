"""The merge's results and gradients."""

import itertools
import math

import pytest
import torch

import hipattn
from hipattn import merge_attention
from tests.ops.merge.helpers import BF16, F16, F32, F64, assert_merged, assert_same, make_parts, plain_merge

INF, NAN = math.inf, math.nan


@pytest.mark.core
@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
def test_dense_and_packed_parts_of_any_head_size(backend, dtype):
    """The last head size takes two workgroups for a row."""
    for shape in [(2, 37, 3, 128), (41, 3, 96), (2, 1, 5, 1), (7, 1, 44), (3, 2, 0), (1, 2, 2, 2059)]:
        parts = make_parts(backend, shape, dtype)
        results = merge_attention(*parts)
        assert all(x.is_contiguous() for x in results)
        assert_merged(results, parts)


@pytest.mark.parametrize("types", list(itertools.permutations([F16, BF16, F32], 2)), ids=str)
def test_parts_of_different_types_give_float32(one_of_each, types):
    for size in (64, 13):
        parts = make_parts(one_of_each, (9, 2, size), *types)
        assert_merged(merge_attention(*parts), parts)


@pytest.mark.core
@pytest.mark.parametrize("empty", [-INF, INF])
@pytest.mark.parametrize("dirt", [NAN, INF])
def test_a_part_that_saw_no_key_counts_for_nothing(backend, empty, dirt):
    out, lse, unseen, no_lse = make_parts(backend)
    unseen.fill_(dirt)
    no_lse.fill_(empty)
    assert_same(merge_attention(out, lse, unseen, no_lse), (out, lse))
    assert_same(merge_attention(unseen, no_lse, out, lse), (out, lse))
    for other in (no_lse, -no_lse):
        assert_same(merge_attention(unseen, no_lse, unseen, other), (out * 0, lse - INF))


def test_every_pair_of_special_lse(backend):
    numbers = torch.tensor([-INF, INF, NAN, 0, 1, -200, 1e9, 1e9 + 64, 3e38, -3e38], device=backend.device)
    parts = make_parts(backend, (len(numbers), len(numbers), 8), F32)
    parts[1], parts[3] = torch.broadcast_tensors(numbers, numbers[:, None])
    out, lse = merge_attention(*parts)
    assert_merged((out, lse), parts)
    has_nan = parts[1].isnan() | parts[3].isnan()
    assert torch.equal(lse.isnan(), has_nan)
    assert torch.equal(out.isnan(), has_nan.T[..., None].expand_as(out))


@pytest.mark.parametrize("level", [2.0**22, -(2.0**22)])
def test_a_huge_lse_gives_the_weights_of_a_small_one(backend, level):
    out_a, lse_a, out_b, lse_b = make_parts(backend, dtype=F32)
    lse_a, lse_b = lse_a.round(), lse_b.round()
    huge = merge_attention(out_a, lse_a + level, out_b, lse_b + level)
    assert_same(huge[0], merge_attention(out_a, lse_a, out_b, lse_b)[0])


def test_a_nan_in_a_part_that_counts_reaches_its_own_element(one_of_each):
    parts = make_parts(one_of_each)
    parts[0][1, 2, 0, 7] = NAN
    out, lse = merge_attention(*parts)
    assert out.isnan().nonzero().tolist() == [[1, 2, 0, 7]]
    assert lse.isfinite().all()


def test_the_reference_gives_the_same_bits_in_chunks(monkeypatch):
    parts = [torch.randn(shape) for shape in [(2, 37, 3, 8), (2, 3, 37)] * 2]
    whole = merge_attention(*parts)
    monkeypatch.setattr("hipattn._ops.merge.reference._CHUNK_ELEMENTS", 200)
    assert_same(merge_attention(*parts), whole)


def test_merged_attention_trains_as_attention_over_all_keys(one_of_each):
    """The first 4 queries see no key of the second part, and the sinks are in the first part alone."""
    sizes = [(2, 9, 4, 32), (2, 20, 2, 32), (2, 20, 2, 32), (4,)]
    leaves = [one_of_each.randn(*size).requires_grad_() for size in sizes]
    incoming = one_of_each.randn(2, 9, 4, 32), one_of_each.randn(2, 4, 9)

    def attend(q, k, v, sinks=None, **options):
        return hipattn.flash_attn_func(q, k, v, sinks=sinks, return_lse=True, **options)

    q, k, v, sinks = leaves
    # Query i sees the keys up to i + 11 in both parts.
    first = attend(q, k[:, :15], v[:, :15], sinks, window_size=(-1, 5))
    second = attend(q, k[:, 15:], v[:, 15:], causal=True)
    assert second[1][..., :4].isinf().all()
    merged, whole = merge_attention(*first, *second), attend(*leaves, causal=True)
    torch.testing.assert_close(merged, whole)
    torch.testing.assert_close(*(torch.autograd.grad(each, leaves, incoming) for each in (merged, whole)))


def test_it_takes_the_results_of_packed_sequences(one_of_each):
    q, k = one_of_each.randn(7, 2, 32), one_of_each.randn(12, 2, 32)

    def attend(keys):
        offsets = torch.tensor([[0, 3, 7], [0, len(keys) // 2, len(keys)]], device=q.device).int()
        return hipattn.flash_attn_varlen_func(q, keys, keys, *offsets, 4, 6, return_lse=True)

    torch.testing.assert_close(merge_attention(*attend(k[::2]), *attend(k[1::2])), attend(k))


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("shape", [(2, 3, 2, 4), (3, 2, 4)], ids=str)
def test_first_and_second_derivatives(backend, shape):
    out_a, lse_a, out_b, lse_b = make_parts(backend, shape, F64)
    lse_a[..., 0, 0], lse_b[..., 1, 2] = -INF, INF
    leaves = [x.requires_grad_() for x in (out_a, lse_a, out_b, lse_b)]
    assert torch.autograd.gradcheck(merge_attention, leaves)
    assert torch.autograd.gradgradcheck(merge_attention, leaves)


@pytest.mark.parametrize("types", [(BF16, BF16), (F32, F16)], ids=str)
def test_a_part_that_saw_no_key_gets_gradients_of_zero(one_of_each, types):
    parts = make_parts(one_of_each, (3, 2, 8), *types)
    parts[0][:2], parts[1][:, :2], parts[2][1:], parts[3][:, 1:] = NAN, -INF, NAN, INF
    leaves = [x.requires_grad_() for x in parts]
    results = merge_attention(*leaves)
    grad_out, grad_lse = one_of_each.randn(3, 2, 8, dtype=types[1]), one_of_each.randn(2, 3)
    grads = torch.autograd.grad(results, leaves, (grad_out.to(results[0].dtype), grad_lse))
    is_a, is_b = torch.tensor([[0, 0, 1], [1, 0, 0]], device=one_of_each.device)
    expected = (
        grad_out * is_a[:, None, None],
        grad_lse * is_a,
        grad_out * is_b[:, None, None],
        grad_lse * is_b,
    )
    assert_same(grads, tuple(x.to(leaf.dtype) for x, leaf in zip(expected, leaves, strict=True)))


def test_the_gradient_of_a_small_part_is_not_lost_in_the_rounding_of_out(one_of_each):
    parts = make_parts(one_of_each)
    parts[3] = parts[1] - 12
    grad_out = one_of_each.randn(*parts[0].shape, dtype=BF16)
    grads = []
    for merge, leaves in ((merge_attention, parts), (plain_merge, [x.double() for x in parts])):
        out, _ = merge(*(x.requires_grad_() for x in leaves))
        grads.append(torch.autograd.grad(out, leaves[1], grad_out.to(out.dtype))[0].double())
    torch.testing.assert_close(*grads, rtol=0, atol=1e-5 * grads[1].abs().max().item())
