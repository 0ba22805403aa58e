"""A cache that is written may share no memory with itself or with another argument."""

import itertools
import random

import pytest
import torch

from hipattn import _C
from tests.ops.attention.helpers import assert_same_bits, int32
from tests.ops.kv_cache.helpers import copy_of, make_call, results_of, with_kvcache


def assert_refused(call, message):
    before = copy_of(call)
    with pytest.raises(ValueError, match=message):
        with_kvcache(**call)
    assert_same_bits([call["k_cache"], call["v_cache"]], [before["k_cache"], before["v_cache"]])


@pytest.mark.parametrize(
    ("name", "cache"), [("k", "k_cache"), ("v", "v_cache"), ("k", "v_cache"), ("q", "k_cache")]
)
def test_an_argument_that_is_a_view_of_a_cache(one_of_each, name, cache):
    call = make_call(one_of_each, (5, 5), heads=2)
    call[name] = call[cache][:, 4:7]
    assert_refused(call, f"^{name} shares memory with {cache}, which is written")


def test_caches_that_overlap_in_part(one_of_each):
    call = make_call(one_of_each)
    both = one_of_each.randn(2, 96, 2, 120, dtype=torch.float16)
    call |= {"k_cache": both[..., :64], "v_cache": both[..., 56:]}
    assert_refused(call, "k_cache and v_cache are written, so they can't be the same memory")


def test_a_cache_whose_sequences_overlap(one_of_each):
    call = make_call(one_of_each)
    call["v_cache"] = call["v_cache"].as_strided((2, 96, 2, 64), (95 * 128, 128, 64, 1))
    assert_refused(call, "v_cache is written, so its elements can't share memory")


@pytest.mark.parametrize("dim", range(5))
def test_views_that_only_interleave_are_taken(one_of_each, dim):
    call = make_call(one_of_each, heads=2)
    expected = results_of(copy_of(call))
    halves = [torch.cat([call[f"{name}_cache"], call[name]], 1) for name in "kv"]
    for name, half in zip("kv", torch.stack(halves, dim).unbind(dim), strict=True):
        call[f"{name}_cache"], call[name] = half.split([96, 3], 1)
    assert_same_bits(results_of(call), expected)


def test_paged_caches_may_be_one_pool_whole_pages_apart(one_of_each):
    pool = one_of_each.randn(7, 8, 2, 64, dtype=torch.float16)
    q, k, v = one_of_each.randn(3, 2, 3, 2, 64, dtype=torch.float16)
    table, lengths = int32([[4], [0]], one_of_each), int32([5, 2], one_of_each)
    call = {"q": q, "k": k, "v": v, "k_cache": pool[:-1], "v_cache": pool[1:], "cache_seqlens": lengths}
    assert_refused(call, "k_cache and v_cache are written")
    call["block_table"] = table
    assert_refused({**call, "v_cache": pool[:-1]}, "k_cache and v_cache are written")
    assert_refused(
        {**call, "v_cache": pool.flatten(0, 1)[1:49].view(6, 8, 2, 64)}, "k_cache and v_cache are written"
    )
    assert_refused({**call, "k": pool[-1:, :3].expand_as(k)}, "k shares memory with v_cache")
    apart = copy_of(call)
    assert_same_bits(with_kvcache(**call), with_kvcache(**apart))
    for name in ("k_cache", "v_cache"):
        assert_same_bits(call[name][table], apart[name][table])


def test_overlap_is_found_exactly_for_any_strides():
    draw = random.Random(0)

    def layout(name):
        width, rank = draw.choice([2, 4]), draw.randint(1, 4)
        size = tuple(draw.randint(1, 3) for _ in range(rank))
        stride = tuple(draw.randint(0, 30) for _ in range(rank))
        return name, width * draw.randint(0, 30), width, size, stride

    def bytes_of(layout):
        _, address, width, size, stride = layout
        steps = itertools.product(
            *([i * step for i in range(n)] for n, step in zip(size, stride, strict=True))
        )
        return [address + width * sum(each) + byte for each in steps for byte in range(width)]

    outcomes = []
    for _ in range(3000):
        written, read = layout("written"), layout("read")
        own = bytes_of(written)
        outcomes.append(len(set(own)) < len(own) or not set(own).isdisjoint(bytes_of(read)))
        if outcomes[-1]:
            with pytest.raises(ValueError, match="memory"):
                _C.require_own_memory([written], [read])
        else:
            _C.require_own_memory([written], [read])
    assert 500 < sum(outcomes) < 2500
