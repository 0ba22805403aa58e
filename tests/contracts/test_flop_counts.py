"""What `FlopCounterMode` counts for each op."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import hipattn
from hipattn._ops.attention import derivatives as attention_derivatives
from hipattn._ops.attention.inputs import Inputs
from tests.contracts.helpers import flops, with_backward


def test_attention_flops_are_torchs():
    shapes = (2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 16)
    q, k, v = (torch.randn(shape, requires_grad=True) for shape in shapes)
    attend = partial(hipattn.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    forward, backward = sdpa_flop_count(*shapes), sdpa_backward_flop_count((2, 4, 5, 16), *shapes)
    assert flops(with_backward(attend), q, k[:, :2], v[:, :2]) == forward + backward
    with torch.inference_mode():
        assert flops(attend, q, k, v) == forward


def test_the_flops_of_a_second_derivative_are_those_of_its_products():
    q, k, v = (torch.randn(1, *size, requires_grad=True) for size in [(5, 4, 8), (7, 2, 8), (7, 2, 16)])
    (gradient,) = torch.autograd.grad(hipattn.flash_attn_func(q, k, v).sum(), q, create_graph=True)
    arguments = (
        *Inputs(q=q, k=k, v=v).as_arguments(),
        torch.ones(1, 5, 4, 16),
        None,
        q,
        None,
        None,
        None,
        None,
        [True] * 3 + [False] * 4,
    )
    with FlopCounterMode(display=False) as counter:
        gradient.sum().backward()
    counted = counter.get_flop_counts()["Global"][torch.ops.hipattn._flash_attn_double_backward]
    with torch.no_grad():
        assert counted == flops(attention_derivatives._compute, *arguments) > 0


def test_packed_flops_are_those_of_each_sequence():
    x, offsets = torch.randn(9, 2, 8, requires_grad=True), torch.tensor([0, 2, 9], dtype=torch.int32)
    each = [flops(with_backward(hipattn.flash_attn_func), *[part[None]] * 3) for part in x.split([2, 7])]
    assert (
        flops(with_backward(hipattn.flash_attn_varlen_func), x, x, x, offsets, offsets, 7, 7) == sum(each) > 0
    )


def test_cache_flops_count_the_whole_cache():
    q, new, (k, v) = torch.randn(2, 1, 4, 8), torch.randn(2, 1, 2, 8), torch.randn(2, 2, 32, 2, 8)
    expected = flops(hipattn.flash_attn_func, q, k, v)
    assert flops(hipattn.flash_attn_with_kvcache, q, k, v, new, new, cache_seqlens=3) == expected > 0
    pages, table = k.view(4, 16, 2, 8), torch.arange(4, dtype=torch.int32).view(2, 2)
    assert flops(hipattn.flash_attn_with_kvcache, q, pages, pages, block_table=table) == expected


@pytest.mark.parametrize("x_needs_grad", [False, True])
def test_convolution_flops_are_torchs(x_needs_grad):
    x, weight = (
        torch.randn(2, 3, 5, 4, requires_grad=x_needs_grad),
        torch.randn(7, 3, 1, 1, requires_grad=True),
    )
    ours, torchs = (flops(with_backward(conv), x, weight, stride=2) for conv in (hipattn.conv1x1, F.conv2d))
    assert ours == torchs > 0


def test_indexer_flops():
    q, k, weights = torch.randn(2, 3, 4, 8), torch.randn(2, 11, 8), torch.randn(2, 3, 4)
    expected = flops(torch.einsum, "bthd,bnd->bthn", q, k)
    assert flops(hipattn.indexer_scores, q, k, weights) == expected
    assert flops(hipattn.indexer_topk, q, k, weights, 5) == expected
    leaves = [x.clone().requires_grad_() for x in (q, k, weights)]
    assert flops(with_backward(hipattn.indexer_scores), *leaves) == 5 * expected
    indices = torch.zeros(2, 3, 22, dtype=torch.int32)
    assert flops(hipattn.sparse_indexer_scores, q, k, weights, indices) == 2 * expected


def test_sparse_flops_are_those_of_attention_over_topk_keys():
    q, k, v = (torch.randn(2, *size, requires_grad=True) for size in [(5, 4, 8), (9, 2, 8), (9, 2, 6)])
    indices = torch.full((2, 5, 3), -1, dtype=torch.int32)
    expected = flops(with_backward(hipattn.flash_attn_func), q, k[:, :3], v[:, :3])
    assert flops(with_backward(hipattn.sparse_attention), q, k, v, indices) == expected > 0


def test_flash_mla_flops_count_whole_lists_and_tables():
    q, pages, lists = (
        torch.randn(2, 5, 4, 8),
        torch.randn(4, 3, 1, 8),
        torch.zeros(2, 5, 6, dtype=torch.int32),
    )
    for_six_keys = 2 * (2 * 5 * 4) * 6 * (8 + 7)
    decode = partial(hipattn.flash_mla_with_kvcache, head_dim_v=7, tile_scheduler_metadata=None)
    assert flops(decode, q, pages, lists[:, 0, :2], lists[:, 0, 0]) == for_six_keys
    extra = {"extra_k_cache": pages, "extra_indices_in_kvcache": lists}
    assert flops(decode, q, pages, None, None, indices=lists, **extra) == 2 * for_six_keys
    assert flops(hipattn.flash_mla_sparse_fwd, q[0], pages[0], lists[0, :, None], 1.0, 7) == for_six_keys // 2
