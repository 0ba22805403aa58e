"""`block_mask` through each entry point and transform. test_mask_map.py has the cases for the kernels."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor

import hipattn
from hipattn._ops.attention import reference
from hipattn._ops.attention.inputs import Inputs
from hipattn._testing import accuracy
from tests.conftest import Backend
from tests.integrations.model_helpers import LargestTensor
from tests.ops.attention.gradient_helpers import check_gradients, differentiate, incoming_for, make_call
from tests.ops.attention.helpers import assert_same_bits, flash_attn, int32, make_qkv
from tests.ops.attention.mask_helpers import as_dense, blocks_over

CPU = Backend("cpu")


def blocks(backend: Backend, *size: int) -> Tensor:
    return torch.rand(size, device=backend.device) < 0.6


def check_as_dense(
    call: dict[str, Any], block_mask: Tensor, block_size: tuple[int, int]
) -> dict[str, Tensor]:
    dense = as_dense(block_mask, block_size, call["q"].size(1), call["k"].size(1))
    return check_gradients(
        call,
        incoming_for(call, with_lse=True),
        function=partial(flash_attn, block_mask=block_mask, block_size=block_size),
        reference=partial(accuracy.attention, mask=dense),
    )


@pytest.mark.core
def test_it_means_the_dense_mask(backend: Backend) -> None:
    check_as_dense(make_call(backend, heads=4, key_heads=2), blocks(backend, 2, 4, 3, 7), (16, 13))


@pytest.mark.parametrize(
    "block_size", [(1, 1), (37, 83), (38, 5), (5, 2**31), (2**32 + 3, 7), (2**63 - 1,) * 2], ids=str
)
def test_any_block_size(one_of_each: Backend, block_size: tuple[int, int]) -> None:
    block_mask = blocks(one_of_each, 2, 2, *blocks_over(37, 83, block_size))
    block_mask[0, 0, 0, 0], block_mask[1, 1, 0, 0] = True, False
    check_as_dense(make_call(one_of_each), block_mask, block_size)


def test_every_broadcast(one_of_each: Backend) -> None:
    call = make_call(one_of_each, 9, 20)
    for size in (*itertools.product((1, 2), (1, 2), (1, 3), (1, 4)), (2, 3, 4), (3, 4), (4,), ()):
        check_as_dense(call, blocks(one_of_each, *size), (4, 5))


def test_a_row_that_sees_nothing(one_of_each: Backend) -> None:
    block_mask = torch.tensor([[True], [False]], device=one_of_each.device)
    result = check_as_dense(make_call(one_of_each), block_mask, (20, 64))
    assert not result["out"][:, 20:].any()
    assert not result["q"][:, 20:].any()
    assert (result["lse"][..., 20:] == -math.inf).all()


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 7), (2, 0, 7), (2, 5, 0)])
def test_empty_calls(one_of_each: Backend, batch: int, queries: int, keys: int) -> None:
    call = make_call(one_of_each, queries, keys, batch=batch)
    check_as_dense(call, blocks(one_of_each, batch, 2, *blocks_over(queries, keys, (4, 4))), (4, 4))


def test_the_reference_takes_it_a_chunk_at_a_time(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(reference, "_CPU_CHUNK", 4000)
    call, block_mask = make_call(CPU, 300, 290, heads=4, key_heads=2, size=2), blocks(CPU, 2, 4, 43, 3)
    check_as_dense(call, block_mask, (7, 100))
    with LargestTensor() as largest:
        accuracy.attention(**call, block_mask=block_mask, block_size=(7, 100))
    assert largest.nbytes < 300 * 290


@pytest.mark.parametrize("block_size", [(16, 8), [16, 8], (16, 2**70)], ids=str)
def test_flash_attns_functions(one_of_each: Backend, block_size: Any) -> None:
    qkv = one_of_each.randn(2, 37, 3, 2, 64, dtype=torch.float16)
    block_mask = blocks(one_of_each, 2, 2, *blocks_over(37, 37, block_size))
    options = {"block_mask": block_mask, "block_size": block_size, "causal": True}
    expected, _ = flash_attn(
        *qkv.unbind(2), causal=True, block_mask=block_mask, block_size=(16, min(block_size[1], 37))
    )
    assert not torch.equal(expected, hipattn.flash_attn_func(*qkv.unbind(2), causal=True))
    assert_same_bits(hipattn.flash_attn_func(*qkv.unbind(2), **options), expected)
    assert_same_bits(hipattn.flash_attn_qkvpacked_func(qkv, **options), expected)
    assert_same_bits(hipattn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], **options), expected)


def test_second_derivatives() -> None:
    qkv = [x.requires_grad_() for x in make_qkv(CPU, 5, 7, batch=1, key_heads=1, size=3, dtype=torch.float64)]
    block_mask = torch.tensor([[1, 0, 1], [0, 0, 0], [0, 1, 1]]).bool()
    attend = partial(hipattn.flash_attn_func, block_mask=block_mask, block_size=(2, 3))
    assert torch.autograd.gradgradcheck(attend, qkv)


def test_backward_refuses_a_block_mask_that_has_changed(one_of_each: Backend) -> None:
    (q, k, v), block_mask = make_qkv(one_of_each), blocks(one_of_each, 3, 6)
    out = hipattn.flash_attn_func(q.requires_grad_(), k, v, block_mask=block_mask, block_size=(16, 16))
    block_mask.logical_not_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize(("q_dim", "mask_dim"), [(0, 0), (0, None), (None, 1)])
@pytest.mark.parametrize("with_gradient", [False, True])
def test_vmap(one_of_each: Backend, q_dim: int | None, mask_dim: int | None, with_gradient: bool) -> None:
    _, k, v = make_qkv(one_of_each, 9, 20)
    queries, masks = one_of_each.randn(3, 2, 9, 2, 64, dtype=k.dtype), blocks(one_of_each, 3, 3, 4)

    def attend(q: Tensor, block_mask: Tensor) -> Tensor:
        return hipattn.flash_attn_func(q, k, v, block_mask=block_mask, block_size=(4, 5))

    function: Callable[..., Tensor] = (
        torch.func.grad(lambda *x: attend(*x).sum()) if with_gradient else attend
    )
    q, mask = queries[0] if q_dim is None else queries, masks[0] if mask_dim is None else masks
    entries = [
        function(q if q_dim is None else q[index], mask if mask_dim is None else mask.select(mask_dim, index))
        for index in range(3)
    ]
    torch.testing.assert_close(torch.vmap(function, (q_dim, mask_dim))(q, mask), torch.stack(entries))


@pytest.mark.usefixtures("fresh_compiler")
def test_one_compiled_graph_serves_every_length(one_of_each: Backend) -> None:
    def attend(q: Tensor, k: Tensor, v: Tensor, block_mask: Tensor, block_size: tuple[int, int]) -> Any:
        return hipattn.flash_attn_func(q, k, v, return_lse=True, block_mask=block_mask, block_size=block_size)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for number, lengths in enumerate([(37, 83), (50, 96), (80, 33)]):
        call = make_call(one_of_each, *lengths)
        call |= {"block_mask": blocks(one_of_each, *blocks_over(*lengths, (16, 8))), "block_size": (16, 8)}
        incoming = incoming_for(call)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_same_bits(differentiate(compiled, call, incoming), differentiate(attend, call, incoming))


def test_export_with_dynamic_lengths() -> None:
    class Sparse(torch.nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            index = torch.arange((x.size(1) + 15) // 16)
            return hipattn.flash_attn_func(x, x, x, block_mask=index[:, None] == index, block_size=(16, 16))

    shapes = ({1: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(Sparse(), (torch.randn(2, 50, 2, 8),), dynamic_shapes=shapes)
    x = torch.randn(2, 83, 2, 8)
    assert_same_bits(program.module()(x), Sparse()(x))


def test_opcheck(one_of_each: Backend) -> None:
    qkv = tuple(x.requires_grad_() for x in make_qkv(one_of_each))
    options = {"block_mask": blocks(one_of_each, 2, 3, 11), "block_size": (16, 8)}
    assert set(torch.library.opcheck(flash_attn.default, qkv, options).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"block_mask": None}, ValueError, "block_size needs block_mask, which is None"),
        ({"block_size": None}, ValueError, "block_mask needs block_size, which is None"),
        ({"block_mask": [[True]]}, TypeError, "block_mask must be a bool tensor, but is a list"),
        ({"block_mask": torch.ones(3, 6)}, ValueError, "block_mask must be bool, but is float32"),
        ({"block_mask": torch.ones(2, 6).bool()}, ValueError, r"= \[2, 2, 3, 6\], but has shape \[2, 6\]"),
        ({"block_mask": torch.ones(3, 3, 6).bool()}, ValueError, "block_mask must broadcast to"),
        ({"block_mask": torch.ones(1, 1, 1, 3, 6).bool()}, ValueError, "block_mask must broadcast to"),
        ({"block_size": (0, 16)}, ValueError, r"block_size must be positive, not \(0, 16\)"),
        ({"block_size": (16, -1)}, ValueError, r"block_size must be positive, not \(16, -1\)"),
        ({"block_size": (16,)}, ValueError, r"block_size must be \(rows, keys\), but is \[16\]"),
        ({"block_size": (16, 16, 16)}, ValueError, r"block_size must be \(rows, keys\)"),
        ({"block_size": 16}, TypeError, "block_size must be two integers"),
        ({"block_size": (16.0, 16)}, TypeError, "block_size must be two integers"),
    ],
)
def test_bad_arguments(
    one_of_each: Backend, change: dict[str, Any], error: type[Exception], message: str
) -> None:
    options = {"block_mask": blocks(CPU, 3, 6), "block_size": (16, 16)} | change
    if isinstance(options["block_mask"], Tensor):
        options["block_mask"] = options["block_mask"].to(one_of_each.device)
    with pytest.raises(error, match=message):
        hipattn.flash_attn_func(*make_qkv(one_of_each), **options)


@pytest.mark.parametrize("backend", ["gfx942", "gpu"], indirect=True)
def test_the_plan_refuses_it_with_packed_sequences(backend: Backend) -> None:
    call, offsets = make_call(backend, 9, 9, batch=1), int32([0, 9], backend)
    call |= {"block_mask": blocks(backend, 3, 3), "block_rows": 4, "block_keys": 4}
    inputs = Inputs(**call, offsets_q=offsets, offsets_k=offsets).as_arguments()
    with pytest.raises(ValueError, match="block_mask and offsets_q are both given"):
        torch.ops.hipattn._flash_attn(*inputs, [0, 1, 2], False, "auto")
