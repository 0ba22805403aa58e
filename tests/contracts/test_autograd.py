"""Every op under autograd, autocast, compiled autograd and activation checkpointing."""

import sys
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import hipattn
from tests.contracts.helpers import (
    BF16,
    F16,
    F32,
    Model,
    flops,
    tensors_of,
    with_backward,
)
from tests.contracts.properties.case import dense_copies
from tests.contracts.properties.samples import ONLY_FP8, WITH_PRODUCTS, sample
from tests.integrations.model_helpers import on_kernels, profiled_ops
from tests.ops.indexer.helpers import assert_same

sdpa = hipattn.scaled_dot_product_attention


def attention(new):
    def attend(q, k, v, mask, sinks):
        return torch.ops.hipattn.flash_attn(q, k, v, mask, 0.3, sinks=sinks, softcap=5.0)[0]

    return attend, [new(2, 5, 2, 8), new(2, 7, 2, 8), new(2, 7, 2, 8), new(5, 7), new(2)]


def attention_without_mask(new):
    attend, (q, k, v, _, sinks) = attention(new)
    return lambda q, k, v, sinks: attend(q, k, v, None, sinks), [q, k, v, sinks]


def heads_first(new):
    # As many heads as queries and keys, so that no shape would give a missed swap away.
    return sdpa, [new(2, 5, 5, 8), new(2, 5, 5, 8), new(2, 5, 5, 8), new(5, 5)]


def sparse(new):
    def attend(q, k, v, sinks):
        indices = torch.arange(30, dtype=torch.int32, device=q.device).view(2, 5, 3) % 8 - 1
        return hipattn.sparse_attention(q, k, v, indices, sinks=sinks)

    return attend, [new(*size, dtype=BF16) for size in ((2, 5, 2, 8), (2, 7, 2, 8), (2, 7, 2, 8), (2,))]


def convolution(new):
    return lambda *operands: hipattn.conv1x1(*operands, (2, 1)), [new(2, 8, 5, 4), new(6, 8), new(6)]


@pytest.fixture(params=[attention, attention_without_mask, heads_first, sparse, convolution])
def call(request, one_of_each):
    function, operands = request.param(one_of_each.randn)
    return function, [operand.requires_grad_() for operand in operands]


def test_each_gradient_alone_is_what_all_together_give(call):
    function, operands = call
    out = function(*operands)
    grad = torch.randn_like(out)
    together = torch.autograd.grad(out, operands, grad, retain_graph=True)
    for operand, expected in zip(operands, together, strict=True):
        torch.testing.assert_close(torch.autograd.grad(out, operand, grad, retain_graph=True)[0], expected)
        frozen = function(*(each if each is operand else each.detach() for each in operands))
        torch.testing.assert_close(torch.autograd.grad(frozen, operand, grad)[0], expected)


def test_no_autograd_function_runs_in_python(call):
    function, operands = call
    entered = set()
    sys.setprofile(lambda frame, event, _: entered.add(frame.f_code.co_filename))
    out = function(*operands)
    sys.setprofile(None)
    assert out.requires_grad
    assert torch._ops.__file__ in entered
    assert torch.autograd.function.__file__ not in entered


def test_a_changed_input_is_noticed(call):
    function, operands = call
    out = function(*operands)
    operands[1].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_changed_key_that_needs_no_gradient_is_noticed():
    q, k = torch.randn(1, 2, 5, 8, requires_grad=True), torch.randn(1, 2, 5, 8)
    out = sdpa(q, k, k)
    k.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_changed_result_that_a_selective_checkpoint_keeps_is_noticed(call):
    function, operands = call
    out = checkpoint(lambda: function(*operands).add_(1).square(), **CHECKPOINTS["selective"])
    with pytest.raises(RuntimeError, match="has been mutated"):
        out.sum().backward()


def test_inference_mode_wins_over_enable_grad(call):
    function, operands = call
    with torch.inference_mode(), torch.enable_grad():
        out = function(*operands)
    assert not out.requires_grad
    assert torch.equal(out, function(*operands))


def test_sdpa_puts_one_node_between_its_result_and_its_inputs(one_of_each):
    operands = [one_of_each.randn(1, 2, 5, 8).requires_grad_() for _ in "qkv"]
    nodes = [node for node, _ in sdpa(*operands).grad_fn.next_functions]
    assert [id(node.variable) for node in nodes] == list(map(id, operands))


@pytest.mark.parametrize("counted", ["forward", "backward"])
def test_a_checkpoint_may_run_one_pass_under_a_mode(call, counted):
    function, operands = call
    expected = torch.autograd.grad(function(*operands).square().sum(), operands)
    modes = {"forward": nullcontext(), "backward": nullcontext(), counted: FlopCounterMode(display=False)}
    with modes["forward"]:
        loss = checkpoint(function, *operands, use_reentrant=False).square().sum()
    with modes["backward"]:
        gradients = torch.autograd.grad(loss, operands)
    assert modes[counted].get_total_flops() > 0
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)


def test_sdpa_trains_inside_a_vmap_over_something_else():
    q, factors = torch.randn(1, 2, 5, 8, requires_grad=True), torch.tensor([1.0, 2.0])
    mapped = torch.vmap(lambda factor: factor * sdpa(q, q, q))(factors)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), q) for out in (mapped, 3 * sdpa(q, q, q))))


def test_a_dropped_result_frees_what_was_saved(call):
    function, operands = call
    middle = operands[0] * 1
    storage = weakref.ref(middle.untyped_storage())
    out = function(middle, *operands[1:])
    del middle
    assert storage() is not None
    del out
    assert storage() is None


def assert_compiled_autograd_matches(function, operands):
    expected = torch.autograd.grad(function(*operands).square().sum(), operands)
    loss = function(*operands).square().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        loss.backward()
    torch.testing.assert_close([operand.grad for operand in operands], list(expected))


def test_compiled_autograd(call, fresh_compiler):
    assert_compiled_autograd_matches(*call)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("window_size", [(-1, -1), (0, 62)]),
        ("window_size", [(1, 1), (2, 64)]),
        ("softmax_scale", [None, 0.0]),
    ],
)
def test_compiled_autograd_tells_apart_options_whose_tuples_hash_alike(name, values, fresh_compiler):
    for value in values:
        operands = [torch.randn(1, 150, 1, 8, requires_grad=True) for _ in "qkv"]
        assert_compiled_autograd_matches(partial(hipattn.flash_attn_func, **{name: value}), operands)


@pytest.mark.parametrize(
    ("function", "name"),
    [(sdpa, "scale"), (hipattn.flash_attn_func, "softmax_scale"), (hipattn.flash_attn_func, "softcap")],
)
def test_a_number_that_requires_grad_is_refused(function, name):
    q, number = torch.randn(1, 2, 5, 8), torch.tensor(0.5)
    assert torch.equal(function(q, q, q, **{name: number}), function(q, q, q, **{name: 0.5}))
    with pytest.raises(TypeError, match=f"{name} must be a number"):
        function(q, q, q, **{name: number.requires_grad_()})
    with torch.no_grad():
        assert torch.equal(function(q, q, q, **{name: number}), function(q, q, q, **{name: 0.5}))


@pytest.mark.parametrize("function", [sdpa, hipattn.flash_attn_func])
@pytest.mark.parametrize("dim", [0, 1], ids=["batch first", "batch second"])
def test_trains_compiled_on_a_batch_that_depends_on_data(function, dim, fresh_compiler):
    def loss(x, keep):
        kept = x.index_select(dim, keep.nonzero()[:, 0]).movedim(dim, 0)
        return function(kept, kept, kept).square().sum()

    x = torch.randn(4, 4, 5, 8, requires_grad=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
        for keep in torch.tensor([[1, 0, 1, 1], [0, 0, 1, 0]]):
            torch.testing.assert_close(*(torch.autograd.grad(each(x, keep), x) for each in (compiled, loss)))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_tangent_on_any_operand_is_refused(call, requires_grad):
    function, operands = call
    operands = [operand.requires_grad_(requires_grad) for operand in operands]
    for chosen in operands:
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
            function(*(forward_ad.make_dual(x, x) if x is chosen else x for x in operands))


def test_sdpa_reads_a_lazily_negated_tensor(one_of_each):
    q = one_of_each.randn(1, 2, 5, 8)
    negated = torch.complex(q, q).conj().imag
    assert negated.is_neg()
    torch.testing.assert_close(sdpa(q, q, negated), -sdpa(q, q, q))


def test_a_result_made_without_grad_can_join_a_graph_in_place():
    q, factor = torch.randn(1, 2, 5, 8), torch.ones((), requires_grad=True)
    with torch.no_grad():
        out = sdpa(q, q, q)
    out.mul_(factor).sum().backward()
    torch.testing.assert_close(factor.grad, sdpa(q, q, q).sum())


_NEVER_CAST = (*ONLY_FP8, "paged-varlen", "mla-prefill", "mla-decode", "fp8-mla-decode")


@pytest.mark.parametrize(
    "op", [op for op in WITH_PRODUCTS if op not in _NEVER_CAST and op != "latent-sparse"]
)
@pytest.mark.parametrize("types", [(F32, BF16), (BF16, F32)], ids=str)
def test_mixed_types_under_autocast(one_of_each, op, types):
    """They give the bits of inputs converted by hand, and each gradient has its input's type."""
    case = sample(op, one_of_each, dtype=F16)
    tensors = tensors_of(case)
    names = [name for name in ("q", "k", "v", "mask", "x", "weight", "bias") if name in tensors]
    floats = [name for name in names if tensors[name].is_floating_point()]
    mixed = {name: tensors[name].to(types[index % 2]) for index, name in enumerate(floats)}
    expected = case.run({**dense_copies(tensors), **{name: x.to(F16) for name, x in mixed.items()}})
    with torch.autocast(one_of_each.device.type, F16):
        results = case.run({**tensors, **mixed})
    for name in mixed:
        if f"d{name}" in expected:
            expected[f"d{name}"] = expected[f"d{name}"].to(mixed[name].dtype)
    assert_same(results, expected)


def keep_hipattn_outputs(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op.namespace == "hipattn" else CheckpointPolicy.PREFER_RECOMPUTE


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": partial(create_selective_checkpoint_contexts, keep_hipattn_outputs),
    },
}


@on_kernels
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpoint_gives_the_same_bits_with_dropout(backend, kind):
    model = Model(attend=partial(hipattn.scaled_dot_product_attention, dropout_p=0.25)).to(backend.device)
    x = backend.randn(2, 8, 2, 9)
    gradients = []
    for run in (model, partial(checkpoint, model, **CHECKPOINTS[kind])):
        leaf = x.clone().requires_grad_()
        torch.manual_seed(1)
        out = run(leaf)
        with profiled_ops() as ops:
            out.square().sum().backward()
        gradients.append(leaf.grad)
    assert "hipattn::_flash_attn_backward" in ops
    assert torch.equal(*gradients)


def test_selective_checkpoint_does_not_attend_again():
    model, x = Model(), torch.randn(2, 8, 2, 9, requires_grad=True)
    costs = {
        kind: flops(with_backward(partial(checkpoint, model, **CHECKPOINTS[kind])), x)
        for kind in ("non-reentrant", "selective")
    }
    assert costs["non-reentrant"] == costs["selective"] + flops(model, x)
    assert costs["selective"] == flops(with_backward(model), x)
