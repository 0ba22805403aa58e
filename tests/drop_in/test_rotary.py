"""`flash_attn.layers.rotary`."""

import pytest
import torch

from tests.ops.attention.helpers import assert_same_bits, int32
from tests.ops.rotary.helpers import assert_rotated, make_tables, plain_rotary

POSITIONS = torch.arange(2, 7)
# The shape, the function and its arguments after the tables, and where q and k lie.
FORMS = {
    "alone": ((2, 5, 3, 16), "apply_rotary_emb", {"inplace": True}, slice(3), slice(0)),
    "qkv": ((2, 5, 3, 2, 16), "apply_rotary_emb_qkv_", {}, slice(2), slice(2, 4)),
    "grouped": ((2, 5, 8, 16), "apply_rotary_emb_qkv_", {"num_heads_q": 4}, slice(4), slice(4, 6)),
    "kv": ((2, 5, 2, 3, 16), "apply_rotary_emb_kv_", {}, slice(3), slice(0)),
}


def expected_for(x, form, tables, key_tables=None, conjugate=False):
    expected = x.detach().flatten(2, -2).clone()
    for heads, own in zip(FORMS[form][3:], (tables, key_tables or tables), strict=True):
        expected[:, :, heads] = plain_rotary(expected[:, :, heads], *own, POSITIONS, conjugate=conjugate)
    return expected.view(x.shape)


@pytest.mark.parametrize("is_dense", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_rotates_a_leaf_in_place_and_leaves_the_incoming_gradient(
    one_of_each, rotary, form, is_dense
):
    shape, name, options, *_ = FORMS[form]
    x, grad = (one_of_each.randn(*shape[::-1]).permute(*reversed(range(len(shape)))) for _ in range(2))
    x = (x.contiguous() if is_dense else x).requires_grad_()
    tables, kept = make_tables(one_of_each, 7, 6), grad.clone()
    expected = expected_for(x, form, tables)
    out = getattr(rotary, name)(x, *tables, seqlen_offsets=2, **options)
    out.backward(grad)
    torch.testing.assert_close(
        (out, x, x.grad), (expected, expected, expected_for(grad, form, tables, None, True))
    )
    assert_same_bits(grad, kept)


@pytest.mark.parametrize("needs_grad", [True, False])
def test_a_compiled_call_rotates_in_place_too(rotary, fresh_compiler, needs_grad):
    qkv, grad = torch.randn(2, 5, 3, 2, 16, requires_grad=needs_grad), torch.randn(2, 5, 3, 2, 16)
    tables, key_tables = torch.randn(2, 7, 6).unbind(), torch.randn(2, 7, 6).unbind()
    expected = expected_for(qkv, "qkv", tables, key_tables)
    out = torch.compile(rotary.apply_rotary_emb_qkv_, fullgraph=True)(qkv, *tables, *key_tables, False, 2)
    torch.testing.assert_close((out, qkv), (expected, expected))
    if needs_grad:
        out.backward(grad)
        torch.testing.assert_close(qkv.grad, expected_for(grad, "qkv", tables, key_tables, conjugate=True))


def test_results_of_a_split_rotate_in_place_with_the_right_gradient(rotary):
    x, tables = torch.randn(2, 5, 6, 8, requires_grad=True), torch.randn(2, 5, 4).unbind()

    def loss(inplace):
        q, k, v = (2 * x).chunk(3, 2)
        q, k = (rotary.apply_rotary_emb(each, *tables, inplace=inplace) for each in (q, k))
        return (q * k * v).sum()

    torch.testing.assert_close(*(torch.autograd.grad(loss(inplace), x) for inplace in (True, False)))


@pytest.mark.parametrize("interleaved", [False, True])
def test_packed_tokens_and_the_torch_form(one_of_each, flash_attn, rotary, interleaved):
    x, tables = one_of_each.randn(7, 2, 16), make_tables(one_of_each, 9, 6)
    places = (int32([4, 1], one_of_each), int32([0, 3, 7], one_of_each), 4)
    positions = [4, 5, 6, 1, 2, 3, 4]
    for out in (
        rotary.apply_rotary_emb(x, *tables, interleaved, False, *places),
        rotary.apply_rotary_emb_func(x.clone(), *tables, interleaved, True, *places),
        flash_attn.ops.triton.rotary.apply_rotary(x.clone(), *tables, *places, interleaved, True),
        rotary.apply_rotary_emb_torch(x, *(table[positions] for table in tables), interleaved),
    ):
        assert_rotated(out, x, *tables, positions, interleaved)


def test_the_module_grows_its_tables_and_keeps_their_precision(rotary):
    module = rotary.RotaryEmbedding(12, base=500).to(torch.bfloat16)
    angles = torch.outer(torch.arange(3007.0), 500 ** -(torch.arange(6) / 6)).double()
    with torch.inference_mode():
        module(torch.randn(2, 5, 3, 2, 16), max_seqlen=7)
    for first in (2, 3002):
        qkv = torch.randn(2, 5, 3, 2, 16, requires_grad=True)
        expected = expected_for(qkv, "qkv", (angles[first - 2 :].cos(), angles[first - 2 :].sin()))
        out = module(qkv, seqlen_offset=first)
        out.sum().backward()
        torch.testing.assert_close(out, expected, rtol=0, atol=2e-3)
    assert module.state_dict() == {}


@pytest.mark.parametrize("validates_compiled", [False, True])
def test_a_compiled_module_trains_after_inference_mode(rotary, fresh_compiler, validates_compiled):
    module, qkv = rotary.RotaryEmbedding(12), torch.randn(2, 5, 3, 2, 16, requires_grad=True)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    with torch.inference_mode():
        (compiled if validates_compiled else module)(qkv.clone(), max_seqlen=9)
    actual, expected = (
        torch.autograd.grad(each(qkv.clone()), qkv, qkv) for each in (compiled, rotary.RotaryEmbedding(12))
    )
    torch.testing.assert_close(actual, expected)
    assert len(module._cos_cached) == 9  # later calls with offsets in a tensor rely on it


def test_with_xpos_scores_depend_on_distance_alone_and_decay(rotary):
    module = rotary.RotaryEmbedding(2, base=1, scale_base=4)
    q, kv = module(torch.ones(1, 6, 1, 2), torch.ones(1, 6, 2, 1, 2))
    distances = torch.arange(6.0)[:, None] - torch.arange(6.0)
    expected = 2 * distances.cos() * (0.4 / 1.4) ** (distances / 4)
    torch.testing.assert_close(q[0, :, 0] @ kv[0, :, 0, 0].T, expected)
    qkv = module(torch.ones(1, 6, 3, 1, 2))
    torch.testing.assert_close((qkv[:, :, 0], qkv[:, :, 1:]), (q, kv))


def test_bad_calls_are_named_and_change_nothing(rotary):
    qkv, tables = torch.ones(1, 5, 7, 8), torch.randn(2, 5, 4).unbind()
    for call, message in [
        (lambda: rotary.apply_rotary_emb_qkv_(qkv, *tables), "qkv must be .* num_heads_q=None"),
        (lambda: rotary.apply_rotary_emb_qkv_(qkv, *tables, num_heads_q=4), "qkv must be .* num_heads_q=4"),
        (lambda: rotary.apply_rotary_emb_qkv_(qkv, *tables, tables[0][:2], num_heads_q=3), "of cos"),
        (lambda: rotary.apply_rotary_emb_kv_(qkv, *tables), r"kv must be \[batch, length, 2,"),
        (lambda: rotary.RotaryEmbedding(8)(qkv, seqlen_offset=torch.tensor([1])), "needs max_seqlen"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert (qkv == 1).all()
