"""`_flash_attn_forward`, `_flash_attn_backward` and their varlen forms, and `return_attn_probs`."""

import inspect
import itertools
import math

import pytest
import torch

import hipattn
from hipattn._ops.common.emulation import running_on
from hipattn._testing import accuracy
from tests.ops.attention.gradient_helpers import check_gradients, incoming_for, make_call
from tests.ops.attention.helpers import assert_same_bits, int32, make_qkv

PLAIN = (0.0, None, False, -1, -1, 0.0, None)
"""dropout_p, softmax_scale, causal, the window, softcap and alibi_slopes."""


def joined(interface, parts=1):
    """Attention as an engine builds it, over the keys in `parts` pieces. It takes the op's keywords."""

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v, options):
            pieces = zip(k.tensor_split(parts, 1), v.tensor_split(parts, 1), strict=True)
            results = [interface._flash_attn_forward(q, *piece, *options, False) for piece in pieces]
            out, lse, _, ctx.rng_state = results[0]
            for other in results[1:]:
                out, lse = hipattn.merge_attention(out.float(), lse, *other[:2])
            ctx.options, ctx.tensors = options, (q, k, v, out.to(q.dtype), lse)
            return out.to(q.dtype), lse.masked_fill(lse.isinf(), -math.inf)

        @staticmethod
        def backward(ctx, dout, _):
            q, k, v, *results = ctx.tensors
            dq, dk, dv = q.new_empty(parts, *q.shape), torch.empty_like(k), torch.empty_like(v)
            for part, (keys, values, *grads) in enumerate(
                zip(*(x.tensor_split(parts, 1) for x in (k, v, dk, dv)), strict=True)
            ):
                arguments = (dout, q, keys, values, *results, dq[part], *grads, *ctx.options, False)
                interface._flash_attn_backward(*arguments, ctx.rng_state)
            return dq.sum(0), dk, dv, None

    def attend(q, k, v, **options):
        names = ("dropout_p", "scale", "causal", "window_left", "window_right", "softcap", "alibi_slopes")
        return Attention.apply(q, k, v, [options.get(*each) for each in zip(names, PLAIN, strict=True)])

    return attend


@pytest.mark.core
@pytest.mark.parametrize("parts", [1, 3])
def test_backward_follows_an_out_and_lse_that_were_merged(backend, interface, parts):
    check_gradients(make_call(backend, 37, 83, heads=4, key_heads=2), function=joined(interface, parts))


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},  # the first rows see no key
        {"window_left": 9, "window_right": 3, "scale": -0.2},
        {"softcap": 2.0, "alibi_slopes": [0.5, 0.1]},
        {"dropout_p": 0.3},
    ],
    ids=str,
)
def test_both_passes_take_each_option(one_of_each, interface, options):
    if "alibi_slopes" in options:
        options = {
            **options,
            "alibi_slopes": torch.tensor(options["alibi_slopes"], device=one_of_each.device),
        }
    check_gradients({**make_call(one_of_each, 45, 37), **options}, function=joined(interface))


def test_an_lse_of_0_is_not_taken_for_a_saturated_row(one_of_each, interface):
    q, k, v = make_qkv(one_of_each, 1, 2, batch=1, heads=1)
    q, k = torch.zeros_like(q), torch.zeros_like(k)
    q[..., 0], k[0, :, 0, 0] = 8, torch.tensor([0.75, 0.25]).log()
    (dout,) = incoming_for({"q": q, "v": v})
    out, lse, *_ = interface._flash_attn_forward(q, k, v, *PLAIN, False)
    assert lse.abs() < 1e-3
    grads = [[torch.empty_like(x) for x in (q, k, v)] for _ in range(2)]
    for own, number in zip(grads, (0, 1e-7), strict=True):
        interface._flash_attn_backward(dout, q, k, v, out, torch.full_like(lse, number), *own, *PLAIN, False)
    torch.testing.assert_close(*grads)


def test_packed_passes_give_autograds_results_in_a_packed_buffer(one_of_each, interface):
    qkv = one_of_each.randn(50, 3, 2, 64, dtype=torch.float16)
    offsets, dout = int32([0, 7, 7, 48], one_of_each), one_of_each.randn(50, 2, 64, dtype=torch.float16)
    options = (offsets, offsets, 41, 41, 0.0, 0.1, True, -1, -1, 0.0, None)
    out, lse, probabilities, rng_state = interface._wrapped_flash_attn_varlen_forward(
        *qkv.unbind(1), *options
    )
    dqkv = torch.full_like(qkv, math.nan)
    delta = interface._wrapped_flash_attn_varlen_backward(
        dout, *qkv.unbind(1), out, lse, *dqkv.unbind(1), *options, False
    )
    exact = qkv.cpu().double().requires_grad_()
    with running_on(None):
        expected = hipattn.flash_attn_varlen_qkvpacked_func(exact, offsets.cpu(), 41, 0.0, 0.1, True)
        expected.backward(dout.cpu().double())
    torch.testing.assert_close(
        (out.cpu(), dqkv.cpu()), (expected.half(), exact.grad.half()), rtol=1e-3, atol=2e-3
    )
    torch.testing.assert_close(delta, (out.float() * dout).sum(2).T)
    assert (lse[:, 48:] == math.inf).all()
    assert (probabilities.numel(), rng_state.shape, rng_state.dtype) == (0, (2,), torch.int64)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_both_passes_ignore_autocast(interface, dtype):
    q = torch.randn(1, 5, 2, 8, dtype=dtype, requires_grad=True)

    def passes():
        out, _ = joined(interface)(q, q, q)
        return out, *torch.autograd.grad(out.sum(), q)

    with torch.autocast("cpu", torch.bfloat16):
        actual = passes()
    assert_same_bits(actual, passes())


def test_the_compiled_modules_functions_give_autograds_results(interface):
    q, k, v, dout = torch.randn(4, 1, 9, 2, 8)
    slopes, offsets, scores = torch.rand(2), torch.tensor([0, 9]).int(), (False, 4, 2, 3.0)
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    torch.manual_seed(1)
    expected = hipattn.flash_attn_func(*leaves, 0.2, 0.3, False, (4, 2), 3.0, slopes)
    expected = expected, *torch.autograd.grad(expected, leaves, dout)
    binding, absent = interface.flash_attn_gpu, (None, None, None)

    torch.manual_seed(1)
    options = (slopes, 0.2, 0.3, *scores, False, None)
    out, lse, _, rng_state = binding.fwd(q, k, v, None, *options)
    *grads, _ = binding.bwd(dout, q, k, v, out, lse, *absent, *options, rng_state)
    torch.testing.assert_close((out, *grads), expected)
    with pytest.raises(ValueError, match="takes no out_"):
        binding.fwd(q, k, v, out, *options)

    torch.manual_seed(1)
    options, packed = (slopes, 9, 9, 0.2, 0.3, False, *scores, False, None), (q[0], k[0], v[0])
    out, lse, _, rng_state = binding.varlen_fwd(*packed, None, offsets, offsets, *absent, *options)
    *grads, _ = binding.varlen_bwd(dout[0], *packed, out, lse, *absent, offsets, offsets, *options, rng_state)
    torch.testing.assert_close((out, *grads), [x[0] for x in expected])


def test_the_paged_forward_takes_used_lengths(interface):
    q, (k, v) = torch.randn(3, 2, 8), torch.randn(2, 4, 4, 2, 8)
    offsets, table, used = (torch.tensor(x).int() for x in ([0, 1, 3], [[2, 0], [1, 3]], [5, 7]))
    out, *_ = interface._flash_attn_varlen_forward(
        q, k, v, offsets, offsets, 2, 7, 0.0, None, True, block_table=table, seqused_k=used
    )
    expected = hipattn.flash_attn_varlen_func(
        q, k, v, offsets, block_table=table, seqused_k=used, causal=True
    )
    assert_same_bits(out, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dout": torch.zeros(1, 4, 2, 7)}, "dout must have shape of the result"),
        ({"out": torch.zeros(1, 4, 2, 8).half()}, "out must have q's type"),
        ({"softmax_lse": torch.zeros(1, 4, 2)}, r"softmax_lse must have shape \[batch, heads, queries\]"),
        ({"dk": torch.zeros(1, 4, 2, 8)}, "dk must have shape of k"),
        ({"dv": torch.zeros(1, 6, 8, 2).mT}, "the last stride of dv must be 1"),
        ({"dq": "q"}, "q shares memory with dq"),
        ({"dv": "dk"}, "dk and dv are written"),
        ({"dropout_p": 0.1}, "dropout needs the rng_state of the forward pass"),
    ],
)
@pytest.mark.parametrize("one_of_each", ["cpu", "gfx942"], indirect=True)
def test_backward_names_a_bad_argument_and_writes_nothing(one_of_each, interface, change, message):
    lengths = {"dout": 4, "q": 4, "k": 6, "v": 6, "out": 4, "dq": 4, "dk": 6, "dv": 6}
    call = {name: torch.ones(1, length, 2, 8) for name, length in lengths.items()}
    names = list(inspect.signature(interface._flash_attn_backward).parameters)[9:]
    options = {"softmax_lse": torch.ones(1, 2, 4), **dict(zip(names, (*PLAIN, False), strict=False))}
    change = {name: call[value] if isinstance(value, str) else value for name, value in change.items()}
    with pytest.raises(ValueError, match=message):
        interface._flash_attn_backward(**{**call, **options, **change})
    assert all((tensor == 1).all() for tensor in call.values())


def test_both_passes_compile_whole(one_of_each, flash_attn, interface, fresh_compiler):
    def passes(q, k, v, dout):
        out, lse, _, rng_state = interface._wrapped_flash_attn_forward(q, k, v, *PLAIN, False)
        grads = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        interface._wrapped_flash_attn_backward(dout, q, k, v, out, lse, *grads, *PLAIN, False, rng_state)
        public = flash_attn.flash_attn_func(q, k, v, return_attn_probs=True)[:2]
        return out, lse, *grads, *public, flash_attn.flash_attn_func(q, k, v, 0.0, None, True)

    q, k, v = make_qkv(one_of_each)
    assert_same_bits(torch.compile(passes, fullgraph=True)(q, k, v, q), passes(q, k, v, q))


def weighted_values(signed, v, dropout_p):
    """`out` as the probabilities say it is."""
    weights = signed.double().clamp_min(0) / signed.double().abs().sum(3, keepdim=True) / (1 - dropout_p)
    return (weights[..., : v.size(1)] @ v.double().transpose(1, 2)).transpose(1, 2)


def test_the_probabilities_show_what_dropout_dropped(one_of_each, flash_attn):
    qkv = one_of_each.randn(2, 37, 3, 2, 64, dtype=torch.float16).requires_grad_()
    out, _, signed = flash_attn.flash_attn_qkvpacked_func(qkv, 0.25, causal=True, return_attn_probs=True)
    assert signed.shape == (2, 2, 128, 128)
    assert (signed[:, :, :37].abs().amax(3) == 1).all()
    assert accuracy.largest_error(out, weighted_values(signed[:, :, :37], qkv[:, :, 2], 0.25)) < 5e-3
    assert out.requires_grad

    starts, packed = [0, 30, 74], qkv.detach().flatten(0, 1)
    arguments = (packed, int32(starts, one_of_each), 44, 0.25, None, False, (-1, -1), 0.0, None, False, True)
    out, _, signed = flash_attn.flash_attn_varlen_qkvpacked_func(*arguments)
    for own, (first, end) in zip(signed.split(1), itertools.pairwise(starts), strict=True):
        expected = weighted_values(own[:, :, : end - first], packed[None, first:end, 2], 0.25)
        assert accuracy.largest_error(out[None, first:end], expected) < 5e-3


def test_public_results_have_flash_attns_form(flash_attn):
    q, k = torch.randn(1, 3, 2, 8), torch.randn(1, 2, 2, 8)
    _, lse, probabilities = flash_attn.flash_attn_func(q, k, k, 1e-30, causal=True, return_attn_probs=True)
    _, from_cache = flash_attn.flash_attn_with_kvcache(q, k, k, causal=True, return_softmax_lse=True)
    assert (lse[..., 0] == math.inf).all()
    assert lse[..., 1:].isfinite().all()
    assert probabilities.numel() == 0
    assert_same_bits(from_cache, lse)
    with pytest.raises(ValueError, match="flash-attn's arguments alone, but got sinks"):
        flash_attn.flash_attn_func(q, k, k, 0.1, return_attn_probs=True, sinks=torch.zeros(2))
