"""Any strides give the bits of a dense copy, and no byte outside a tensor is touched."""

import itertools

import pytest
import torch

from hipattn._testing.guard_pages import guarded, guarded_empty
from hipattn.testing import emulated_targets
from tests.ops.attention.gradient_helpers import (
    call_with_options,
    check_gradients,
    differentiate,
    incoming_for,
    make_call,
)
from tests.ops.attention.helpers import assert_same_bits, flash_attn, int32, make_qkv, run_and_check
from tests.ops.attention.layout_helpers import LAYOUTS, permuted


@pytest.mark.parametrize("size", [59, 64])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_give_the_bits_of_a_dense_copy(backend, layout, size):
    dense = (*make_qkv(backend, heads=4, key_heads=2, size=size), backend.randn(2, 4, 37, 83))
    strided = [LAYOUTS[layout](tensor, index) for index, tensor in enumerate(dense)]
    assert_same_bits(flash_attn(*strided), flash_attn(*dense))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("size", [27, 32])
def test_whole_tiles_of_narrow_heads_in_any_layout(gpu, dtype, size):
    def results(*qkv):
        leaves = [x.detach().requires_grad_() for x in qkv]
        out = flash_attn(*leaves)[0]
        return out, *torch.autograd.grad(out, leaves, qkv[0])

    dense = make_qkv(gpu, 200, 200, heads=4, key_heads=2, size=size, dtype=dtype)
    run_and_check(*dense)
    assert_same_bits(results(*(x.movedim(1, 3).contiguous().movedim(3, 1) for x in dense)), results(*dense))
    for layout in LAYOUTS.values():
        assert_same_bits(results(*(layout(x, index) for index, x in enumerate(dense))), results(*dense))


@pytest.mark.parametrize("dim", range(4))
def test_stride_zero(backend, dim):
    expanded = [x.narrow(dim, 0, 1).expand_as(x) for x in make_qkv(backend)]
    assert_same_bits(flash_attn(*expanded), flash_attn(*(x.contiguous() for x in expanded)))


def test_strided_options(one_of_each):
    q, k, v = make_qkv(one_of_each)
    strided = {
        "seqlens_q": int32([30, 0, 4], one_of_each)[::2],
        "seqlens_k": int32([50], one_of_each).expand(2),
        "alibi_slopes": one_of_each.randn(2, 2).abs().t(),
        "sinks": one_of_each.randn(5)[1::2],
    }
    dense = {name: tensor.contiguous() for name, tensor in strided.items()}
    assert_same_bits(flash_attn(q, k, v, **strided), flash_attn(q, k, v, **dense))


@pytest.mark.parametrize("side", ["end", "start"])
@pytest.mark.parametrize(("queries", "keys", "size"), [(4, 656, 64), (67, 33, 59), (1, 1, 40), (1, 2049, 40)])
@pytest.mark.parametrize("backend", emulated_targets(), indirect=True)
def test_no_read_beside_an_input(backend, queries, keys, size, side):
    qkv = make_qkv(backend, queries, keys, heads=4, key_heads=2, size=size)
    options = {
        "mask": backend.randn(queries, keys) > -1,
        "seqlens_q": int32([queries] * 2, backend),
        "seqlens_k": int32([keys + 99] * 2, backend),
        "alibi_slopes": backend.randn(4).abs(),
        "sinks": backend.randn(4),
    }
    for given in ({}, options):
        result = flash_attn(
            *(guarded(x, side) for x in qkv), **{n: guarded(x, side) for n, x in given.items()}
        )
        assert_same_bits(result, flash_attn(*qkv, **given))


@pytest.mark.parametrize("dim", [0, 1, 2, 3])
def test_offsets_past_2_to_the_31(kernel_backend, dim):
    """q, k, v and the mask interleave in one buffer, of which only a few pages are touched."""
    dense = [kernel_backend.randn(2, 17, 2, 64, dtype=torch.float16) for _ in range(3)]
    dense.append(kernel_backend.randn(2, 2, 17, 17, dtype=torch.float16))
    length = 2**31 + 2**20
    if kernel_backend.is_gpu:
        buffer = torch.empty(length, dtype=torch.float16, device="cuda")
    else:
        buffer = guarded_empty([length], [1], torch.float16)
    spread = []
    for index, tensor in enumerate(dense):
        stride = list(tensor.stride())
        stride[dim] = -(-(2**28) // (tensor.size(dim) - 1)) * 8
        spread.append(buffer.as_strided(tensor.shape, stride, index * 2**14).copy_(tensor))
    assert_same_bits(flash_attn(*spread), flash_attn(*dense))


@pytest.mark.parametrize("backend", ["cpu", "gpu", "gpu-portable"], indirect=True)
@pytest.mark.parametrize(("batch", "heads", "key_heads"), [(65537, 1, 1), (1, 65537, 65537), (1, 65538, 2)])
def test_more_batches_or_heads_than_a_grid_dimension(backend, batch, heads, key_heads):
    call = make_call(backend, 2, 3, batch=batch, heads=heads, key_heads=key_heads, size=8)
    run_and_check(*call.values())
    if backend.is_gpu and heads == key_heads:
        check_gradients(call)


@pytest.mark.parametrize("size", [59, 64])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("backend", ["cpu", "gfx90a", "gfx1030", "gfx1151", "gpu"], indirect=True)
def test_backward_with_strides_gives_the_bits_of_a_dense_copy(backend, layout, size):
    call = make_call(backend, 70, batch=2, heads=2, key_heads=1, size=size)
    grad_out, grad_lse = incoming_for(call, with_lse=True)
    strided = {name: LAYOUTS[layout](x, index) for index, (name, x) in enumerate(call.items())}
    assert_same_bits(
        differentiate(flash_attn, strided, [LAYOUTS[layout](grad_out, 0), grad_lse]),
        differentiate(flash_attn, call, [grad_out, grad_lse.contiguous()]),
    )


@pytest.mark.parametrize("dims", [(0,), (1,), (2,), (3,), (0, 1, 2, 3)], ids=str)
def test_incoming_gradients_with_a_stride_of_zero(backend, dims):
    call = make_call(backend, 70)
    index = tuple(slice(1) if dim in dims else slice(None) for dim in range(4))
    expanded = [x[index[: x.dim()]].expand_as(x) for x in incoming_for(call, with_lse=True)]
    assert_same_bits(
        differentiate(flash_attn, call, expanded),
        differentiate(flash_attn, call, [x.contiguous() for x in expanded]),
    )


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_gradients_come_in_the_order_of_their_inputs(one_of_each, order):
    call = {name: permuted(x, *order, 3) for name, x in make_call(one_of_each, 5, 7).items()}
    result = differentiate(flash_attn, call, incoming_for(call))
    assert [result[name].stride() for name in call] == [x.stride() for x in call.values()]


@pytest.mark.parametrize("side", ["end", "start"])
@pytest.mark.parametrize(("queries", "keys", "size"), [(4, 200, 64), (67, 33, 59), (1, 1, 40)])
@pytest.mark.parametrize("backend", emulated_targets(), indirect=True)
def test_backward_reads_nothing_beside_a_tensor(backend, queries, keys, size, side):
    masked = call_with_options(backend, queries, keys, batch=1, size=size)
    incoming = incoming_for(masked, with_lse=True)
    for call in ({name: masked[name] for name in "qkv"}, masked):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: guarded(x, side), lambda x: x):
            result = differentiate(flash_attn, call, [guarded(x, side) for x in incoming])
        assert_same_bits(result, differentiate(flash_attn, call, incoming))


@pytest.mark.parametrize("dim", range(4))
@pytest.mark.parametrize("backend", ["gfx90a", "gpu"], indirect=True)
def test_backward_with_offsets_past_2_to_the_31(backend, dim):
    call = make_call(backend, 17, 17)
    incoming, length = incoming_for(call), 2**31 + 2**20
    buffer = (
        torch.empty(length, dtype=torch.float16, device="cuda")
        if backend.is_gpu
        else guarded_empty([length], [1], torch.float16)
    )
    stride = list(call["q"].stride())
    stride[dim] = -(-(2**28) // (call["q"].size(dim) - 1)) * 8
    *qkv, grad_out = (
        buffer.as_strided(x.shape, stride, index * 2**14).copy_(x)
        for index, x in enumerate([*call.values(), *incoming])
    )
    result = differentiate(flash_attn, dict(zip(call, qkv, strict=True)), [grad_out])
    assert_same_bits(result, differentiate(flash_attn, call, incoming))
