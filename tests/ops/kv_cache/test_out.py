"""`out=`, in the functions for packed sequences and for caches."""

import math

import pytest
import torch

import hipattn
from tests.ops.attention.helpers import assert_same_bits, int32
from tests.ops.kv_cache.helpers import copy_of, make_call, with_kvcache
from tests.ops.kv_cache.step_helpers import make_step


def _packed(backend):
    q, k, v = backend.randn(3, 9, 2, 64, dtype=torch.float16)
    offsets = int32([0, 2, 9], backend)
    return {"q": q, "k": k, "v": v, "cu_seqlens_q": offsets, "cu_seqlens_k": offsets}


CALLS = {
    "packed": (hipattn.flash_attn_varlen_func, _packed),
    "paged": (hipattn.flash_attn_varlen_func, lambda backend: make_step(backend, (1, 40), (600, 50))),
    "cache": (with_kvcache, lambda backend: make_call(backend, new=None)),
    "append": (with_kvcache, make_call),
}
each_call = pytest.mark.parametrize(("function", "make"), CALLS.values(), ids=CALLS)


@each_call
@pytest.mark.parametrize("offset", [8, 3], ids=["aligned", "unaligned"])
def test_out_gets_the_result_and_nothing_beside_it_changes(one_of_each, function, make, offset):
    call = make(one_of_each)
    expected = function(**copy_of(call), return_lse=True)
    memory = call["q"].new_full((*call["q"].shape[:-1], 80), 7)
    out, version = memory[..., offset : offset + 64].fill_(math.nan), memory._version
    result, lse = function(**call, out=out, return_lse=True)
    assert result is out
    assert memory._version > version
    assert_same_bits((out, lse), expected)
    out.fill_(7)
    assert (memory == 7).all()


@each_call
def test_out_under_compile(one_of_each, fresh_compiler, function, make):
    call = make(one_of_each)
    expected = function(**copy_of(call))
    outs = call["q"].new_zeros(2, *call["q"].shape)
    twice = torch.compile(lambda call, outs: 2 * function(**call, out=outs[1]), fullgraph=True, dynamic=True)
    assert_same_bits(twice(call, outs), 2 * expected)
    assert_same_bits(outs, torch.stack([torch.zeros_like(expected), expected]))


@each_call
@pytest.mark.parametrize(
    ("bad_out", "message"),
    [
        (lambda q: q.float(), "out must have q's type"),
        (lambda q: q[..., :8].clone(), "out must have shape"),
        (lambda q: q.mT.contiguous().mT, "the last stride of out must be 1"),
        (lambda q: q[:1].clone().expand_as(q), "out is written"),
        (lambda q: q, "q shares memory with out"),
        (lambda q: q.clone().requires_grad_(), "a call with out= has no gradient, but out requires grad"),
    ],
)
def test_refusals_change_nothing(one_of_each, function, make, bad_out, message):
    call = make(one_of_each)
    before = copy_of(call)
    with pytest.raises(ValueError, match=message):
        function(**call, out=bad_out(call["q"]))
    torch.testing.assert_close(call, before, rtol=0, atol=0, equal_nan=True)


@each_call
def test_out_refuses_inputs_that_need_a_gradient(one_of_each, function, make):
    call = make(one_of_each)
    out = torch.empty_like(call["q"])
    call["q"].requires_grad_()
    with pytest.raises(ValueError, match="but q requires grad"):
        function(**call, out=out)
    with torch.no_grad():
        assert_same_bits(function(**call, out=out), function(**call))
