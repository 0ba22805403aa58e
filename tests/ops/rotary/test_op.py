"""`apply_rotary`. tests/contracts has its shapes and layouts at large."""

import pytest
import torch

from hipattn import apply_rotary
from tests.ops.attention.helpers import assert_same_bits, int32
from tests.ops.rotary.helpers import assert_rotated, make_tables

F16 = torch.float16


@pytest.mark.core
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("size", "pairs"), [(64, 32), (80, 16), (21, 9)])
def test_values_and_gradient(backend, size, pairs, interleaved):
    x, grad = (backend.randn(2, 37, 3, size, dtype=F16) for _ in range(2))
    tables, positions = make_tables(backend, 40, pairs, F16), torch.arange(3, 40)
    options = {"interleaved": interleaved, "seqlen_offsets": 3}
    out = apply_rotary(x.requires_grad_(), *tables, **options)
    assert_rotated(out, x, *tables, positions, interleaved)
    assert_rotated(*torch.autograd.grad(out, x, grad), grad, *tables, positions, interleaved, conjugate=True)
    own = x.detach().clone()
    assert apply_rotary(own, *tables, **options, inplace=True) is own
    assert_same_bits(own, out)


def test_tokens_of_no_sequence_are_copied_and_bad_positions_spoil_only_their_tokens(one_of_each):
    x, tables = one_of_each.randn(12, 2, 20), make_tables(one_of_each, 5, 8)
    firsts = torch.tensor([-1, 0, 3, 2**63 - 1, -(2**63)], device=one_of_each.device)
    out = apply_rotary(x, *tables, cu_seqlens=int32([1, 4, 4, 7, 9, 10], one_of_each), seqlen_offsets=firsts)
    copied, turned, spoiled = [0, 10, 11], [2, 3, 4, 5], [1, 6, 7, 8, 9]
    assert_same_bits(out[copied], x[copied])
    assert_rotated(out[turned], x[turned], *tables, [0, 1, 3, 4])
    assert out[spoiled, :, :16].isnan().all()
    assert_same_bits(out[..., 16:], x[..., 16:])


def test_it_has_derivatives_of_any_order_and_works_under_torch_func():
    x, (cos, sin) = torch.randn(3, 1, 4, 2, 6, dtype=torch.float64), torch.randn(2, 4, 2, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(lambda x: apply_rotary(x, cos, sin) ** 2, x[0].requires_grad_())
    gradients = torch.vmap(torch.func.grad(lambda x: apply_rotary(x, cos, sin).square().sum()))(x)
    twice = apply_rotary(2 * apply_rotary(x[:, 0], cos, sin), cos, sin, conjugate=True)
    torch.testing.assert_close(gradients[:, 0], twice)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(5, 2, 8)}, ValueError, r"x must be \[batch, length"),
        ({"cu_seqlens": torch.zeros(3).int()}, ValueError, r"x must be \[tokens, .* with cu_seqlens"),
        ({"x": torch.zeros(2, 5, 2, 7)}, ValueError, "rotary_dim at most x's head size, 7"),
        ({"x": torch.zeros(2, 7, 2, 8)}, ValueError, "a row for each of x's 7 positions"),
        ({"sin": torch.zeros(6, 3)}, ValueError, r"sin must have shape of cos = \[6, 4\]"),
        ({"sin": torch.zeros(6, 4).half()}, ValueError, "sin must have cos's type"),
        ({"seqlen_offsets": 2}, ValueError, "seqlen_offsets must be from 0 to 1, as cos has 6 rows"),
        ({"seqlen_offsets": -1}, ValueError, "seqlen_offsets must be from 0 to 1"),
        ({"seqlen_offsets": 1.0}, TypeError, "seqlen_offsets must be an int or a tensor"),
        ({"seqlen_offsets": torch.zeros(2)}, ValueError, "seqlen_offsets must be int32 or int64"),
        ({"seqlen_offsets": torch.zeros(3).int()}, ValueError, r"shape \[sequences\] = \[2\]"),
        ({"cos": torch.zeros(6, 4, requires_grad=True)}, NotImplementedError, "cos or sin requires grad"),
        ({"x": torch.zeros(2, 5, 2, 8, requires_grad=True) * 1}, ValueError, "in place has no gradient"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    call = {"x": torch.zeros(2, 5, 2, 8), "cos": torch.zeros(6, 4), "sin": torch.zeros(6, 4)}
    with pytest.raises(error, match=message):
        apply_rotary(**{**call, **change}, inplace=True)


def test_in_place_refuses_shared_memory_and_tells_autograd(one_of_each):
    x, tables = one_of_each.randn(1, 4, 1, 8), make_tables(one_of_each, 4, 4)
    before = x.clone()
    with pytest.raises(ValueError, match="is written, so its elements can't share memory"):
        apply_rotary(x.expand(2, 4, 1, 8), *tables, inplace=True)
    with pytest.raises(ValueError, match="sin shares memory with"):
        apply_rotary(x, tables[0], x[0, :, 0, 4:], inplace=True)
    assert_same_bits(x, before)
    product = x * one_of_each.randn(8).requires_grad_()
    apply_rotary(x, *tables, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_a_compiled_step_rotates_a_view_in_place_at_any_position(one_of_each, fresh_compiler):
    @torch.compile(fullgraph=True, dynamic=True)
    def step(qkv, cos, sin, position):
        apply_rotary(qkv[:, :, 1], cos, sin, seqlen_offsets=position, inplace=True)

    tables = make_tables(one_of_each, 20, 4)
    for position in (3, 11):
        qkv = one_of_each.randn(2, 5, 3, 2, 8)
        before = qkv.clone()
        with torch.compiler.set_stance("default" if position == 3 else "fail_on_recompile"):
            step(qkv, *tables, position)
        assert_rotated(qkv[:, :, 1], before[:, :, 1], *tables, torch.arange(5) + position)
        assert_same_bits(qkv[:, :, ::2], before[:, :, ::2])
