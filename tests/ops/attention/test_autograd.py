"""Attention's backward pass within torch: forced paths, checkpoints, tracing and memory."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import hipattn
from hipattn import kernel_path
from hipattn.testing import emulate
from tests.ops.attention.gradient_helpers import (
    call_with_options,
    check_gradients,
    differentiate,
    incoming_for,
    make_call,
)
from tests.ops.attention.helpers import assert_same_bits, flash_attn, int32, make_qkv
from tests.ops.attention.layout_helpers import permuted

F16, F32 = torch.float16, torch.float32
FORWARD, BACKWARD = torch.ops.hipattn._flash_attn.default, torch.ops.hipattn._flash_attn_backward.default


class Calls(TorchDispatchMode):
    """The arguments and results of the private ops."""

    def __init__(self):
        super().__init__()
        self.arguments, self.results = {}, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.arguments[func], self.results[func] = args, func(*args, **(kwargs or {}))
        return self.results[func]


def test_two_runs_give_the_same_bits(kernel_backend):
    call = call_with_options(kernel_backend, *((2000, 2100) if kernel_backend.is_gpu else (70, 83)))
    incoming = incoming_for(call, with_lse=True)
    for given in (call, {name: call[name] for name in "qkv"}):
        assert_same_bits(*(differentiate(flash_attn, {**given, "causal": True}, incoming) for _ in range(2)))


@pytest.mark.parametrize("name", ["q", "k", "v", "mask", "sinks"])
def test_only_the_gradients_that_are_needed_are_computed(one_of_each, name):
    call = call_with_options(one_of_each)
    incoming = incoming_for(call)
    expected = differentiate(flash_attn, call, incoming)[name]
    call[name].requires_grad_()
    with Calls() as calls:
        flash_attn(**call)[0].backward(incoming)
    assert_same_bits(call[name].grad, expected)
    computed = [each for each, grad in zip(call, calls.results[BACKWARD], strict=True) if grad is not None]
    assert computed == (["k", "v"] if name in "kv" else [name])


def test_nothing_is_kept_for_a_backward_pass_that_cannot_come(one_of_each):
    q, k, v = make_qkv(one_of_each)
    for requires_grad, enabled in itertools.product((False, True), repeat=2):
        with Calls() as calls, torch.set_grad_enabled(enabled):
            flash_attn(q.requires_grad_(requires_grad), k, v)
        kept = [x is not None for x in calls.results[FORWARD][2:4]]
        assert kept == [requires_grad and enabled] * 2


def test_partial_results_merge_by_their_lse(one_of_each):
    def merged(q, k, v):
        (first, first_lse), (second, second_lse) = (
            flash_attn(q, k[:, keys], v[:, keys]) for keys in (slice(30), slice(30, None))
        )
        lse = torch.logaddexp(first_lse, second_lse)
        return torch.lerp(second, first, (first_lse - lse).exp().mT[..., None]), lse

    call = make_call(one_of_each, dtype=F32)
    incoming = incoming_for(call, with_lse=True)
    torch.testing.assert_close(
        differentiate(merged, call, incoming), differentiate(flash_attn, call, incoming)
    )


def test_lse_alone_has_a_gradient(one_of_each):
    call = make_call(one_of_each)
    grad_out, grad_lse = incoming_for(call, with_lse=True)
    expected = check_gradients(call, [torch.zeros_like(grad_out), grad_lse])
    flash_attn(call["q"].requires_grad_(), call["k"], call["v"])[1].backward(grad_lse)
    assert_same_bits(call["q"].grad, expected["q"])


# The dimensions before the last two, of query, key, value and the mask.
LEADING = [
    ((), (), (), ()),
    ((2, 3), (1, 3), (2, 1), (3,)),
    ((1, 1), (2, 3), (2, 3), (2, 1)),
    ((2, 3, 2), (2, 3, 2), (2, 3, 2), (2, 3, 2)),
    ((2, 3, 2), (2, 3, 2), (2, 3, 2), ()),
    ((3, 2, 2), (3, 1, 2), (1, 2, 1), (2, 1)),
    ((3, 2, 2), (3, 1, 2), (1, 2, 1), (3, 1, 2)),
    ((2, 1, 3, 2, 2), (2, 2, 3, 2, 1), (3, 2, 2), (2, 1, 1, 1, 2)),
    ((2, 0, 2), (2, 1, 2), (2, 1, 2), ()),
    ((2, 12), (2, 2), (2, 3), ()),
    ((2, 12), (2, 2), (2, 3), (12,)),
]


@pytest.mark.parametrize("leading", LEADING, ids=str)
def test_sdpa_gradients_broadcast_as_torchs_do(one_of_each, leading):
    last = [(5, 64), (9, 64), (9, 40), (5, 9)]
    tensors = [
        one_of_each.randn(*first, *rest).requires_grad_() for first, rest in zip(leading, last, strict=True)
    ]
    gqa = 12 in leading[0]
    out = hipattn.scaled_dot_product_attention(*tensors, enable_gqa=gqa)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(*(x.double() for x in tensors), enable_gqa=gqa)
    grad_out = torch.randn_like(out)
    torch.testing.assert_close(
        torch.autograd.grad(out, tensors, grad_out),
        torch.autograd.grad(expected, tensors, grad_out.double(), materialize_grads=True),
    )


def maybe_compiled(function, compiled):
    return torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("backend", ["gfx942", "gpu"], indirect=True)
def test_backward_takes_the_forwards_path(backend, compiled):
    q, k, v = make_qkv(backend)
    function = maybe_compiled(hipattn.flash_attn_func, compiled)
    for forward, around_backward in [("scalar", "auto"), ("scalar", "matrix"), ("matrix", "scalar")]:
        with kernel_path(forward):
            out = function(q.requires_grad_(), k, v)
        with kernel_path(around_backward):
            plan = hipattn.explain(torch.autograd.grad, out, q, out.detach())
        assert (plan.op, plan.path) == ("flash_attn_backward", forward)
        assert f", {forward}, " in plan.launches[-1].kernel


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiled", [False, True])
def test_backward_runs_where_the_forward_ran(compiled):
    q = torch.randn(1, 5, 2, 64, dtype=F16, requires_grad=True)
    function = maybe_compiled(hipattn.flash_attn_func, compiled)
    on_cpu = function(q, q, q)
    with emulate("gfx942"):
        emulated = function(q, q, q)
        assert hipattn.explain(torch.autograd.grad, on_cpu, q, q.detach()).target == "cpu"
    assert hipattn.explain(torch.autograd.grad, emulated, q, q.detach()).target == "gfx942"
    assert hipattn.explain(flash_attn, q, q, q).target == "cpu"


def test_a_graph_traced_without_gradients_can_be_trained(one_of_each):
    call = make_call(one_of_each)
    traced = make_fx(lambda *qkv: flash_attn(*qkv), tracing_mode="fake")(*call.values())
    incoming = incoming_for(call)
    result = differentiate(lambda q, k, v: traced(q, k, v), call, incoming)
    assert_same_bits(result, differentiate(flash_attn, call, incoming))


def test_slopes_that_need_a_gradient_are_refused(one_of_each):
    call = {**make_call(one_of_each), "alibi_slopes": one_of_each.randn(2).requires_grad_()}
    with pytest.raises(NotImplementedError, match="alibi_slopes requires grad"):
        flash_attn(**call)
    with torch.no_grad():
        flash_attn(**call)


@pytest.mark.core
def test_opcheck(one_of_each):
    call = call_with_options(one_of_each, 9, 20, value_size=40)
    call["q"] = permuted(call["q"], 1, 0, 2, 3)
    for x in call.values():
        x.requires_grad_()
    call |= {"seqlens_k": int32([20, 7], one_of_each), "softcap": 2.0}
    with Calls() as calls:
        out, lse = flash_attn(**call, dropout_p=0.1)
        (out.sum() + lse.sum()).backward()

    def fresh(arguments, requires_grad):
        return [
            x.detach().requires_grad_(requires_grad and x.is_floating_point()) if torch.is_tensor(x) else x
            for x in arguments
        ]

    torch.library.opcheck(flash_attn.default, (), call)
    for op in (FORWARD, BACKWARD):
        assert torch.Tag.needs_fixed_stride_order in op.tags
        torch.library.opcheck(op, fresh(calls.arguments[op], op is FORWARD))


def training_step(qkv, bias, sinks):
    """Inductor is free to lay the copy, and the incoming gradients, out otherwise than eager does."""
    q, k, v = qkv.unbind(2)
    out, lse = flash_attn(q, k, v, bias, causal=True, sinks=sinks, dropout_p=0.25)
    operands = out.transpose(1, 2).contiguous(), k.transpose(1, 2), v.transpose(1, 2)
    return hipattn.scaled_dot_product_attention(*operands, dropout_p=0.25).transpose(1, 2), lse


def run_step(function, backend, length):
    torch.manual_seed(length)
    leaves = [backend.randn(2, length, 3, 4, 64, dtype=F16), backend.randn(length, length), backend.randn(4)]
    outputs = function(*(x.requires_grad_() for x in leaves))
    torch.autograd.backward(outputs, [backend.randn(*x.shape, dtype=x.dtype) for x in outputs])
    return outputs, [x.grad for x in leaves]


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("one_of_each", ["gfx942", "gpu"], indirect=True)
def test_a_compiled_training_step_matches_eager(one_of_each):
    compiled = torch.compile(training_step, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (37, 70):
            assert_same_bits(
                run_step(compiled, one_of_each, length), run_step(training_step, one_of_each, length)
            )


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("how", ["reentrant", "non-reentrant", "compiled"])
def test_a_checkpoint_changes_no_bit(one_of_each, how):
    def checkpointed(*tensors):
        return checkpoint(training_step, *tensors, use_reentrant=how == "reentrant")

    function = maybe_compiled(checkpointed, how == "compiled")
    # By default torch gives each random op of a compiled GPU checkpoint a generator of its own.
    with torch._functorch.config.patch(graphsafe_rng_functionalization=False):
        assert_same_bits(run_step(function, one_of_each, 37), run_step(training_step, one_of_each, 37))


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_checkpoint_drops_the_same_weights_in_both_passes(one_of_each):
    """With the identity as v, `out` holds the kept weights, and with it as the gradient, so does v's."""
    q, k = one_of_each.randn(2, 1, 64, 1, 64, dtype=F16)
    identity = torch.eye(64, dtype=F16, device=one_of_each.device)[None, :, None]

    def checkpointed(*tensors):
        return checkpoint(lambda *qkv: flash_attn(*qkv, dropout_p=0.5)[0], *tensors, use_reentrant=False)

    v = identity.clone().requires_grad_()
    out = torch.compile(checkpointed, fullgraph=True)(q / 4, k, v)
    out.backward(identity)
    assert 0.4 < (out == 0).float().mean() < 0.6
    assert torch.equal(out == 0, v.grad.transpose(1, 3) == 0)


def test_neither_pass_of_the_reference_holds_all_scores():
    q, bias = torch.randn(1, 4096, 1, 8, requires_grad=True), torch.randn(4096, requires_grad=True)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        flash_attn(*[q.detach()] * 3, causal=True)
        flash_attn(q, q, q, bias, causal=True)[0].sum().backward()
    largest = max(event.cpu_memory_usage for event in recorded.events() if event.name.startswith("aten::"))
    assert 0 < largest <= 4096 * 4096 * 4 / 8


def test_backward_allocates_only_the_gradients_and_row_terms(gpu):
    call = {**make_call(gpu, 2048, 2048, size=59), "mask": gpu.randn(2, 1, 1, 2048)}
    leaves = [x.requires_grad_() for x in call.values()]
    out, _ = flash_attn(**call)
    backward = (torch.autograd.grad, out, leaves, gpu.randn(1, dtype=F16).expand_as(out), True)
    workspace = hipattn.explain(*backward).workspace_bytes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    backward[0](*backward[1:])
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    assert peak - before == sum(x.nbytes for x in leaves) + workspace


def test_a_checkpoint_may_be_repeated_after_emulation_has_ended():
    """The repeated forward pass runs on the reference, and so saves nothing that the kernels could use."""
    q = torch.randn(1, 5, 2, 64, dtype=F16, requires_grad=True)
    with emulate("gfx942"):
        out = checkpoint(hipattn.flash_attn_func, q, q, q, use_reentrant=False)
        expected = torch.autograd.grad(hipattn.flash_attn_func(q, q, q), q, q.detach())
    assert_same_bits(torch.autograd.grad(out, q, q.detach()), expected)


def test_the_history_of_emulated_targets_is_bounded_and_inference_takes_no_room_in_it():
    def switch_targets():
        for _ in range(2**15):
            for target in ("gfx1201", None):
                hipattn._C.set_emulator(target, "")
                q.view_as(q)

    def target_of_backward():
        return hipattn.explain(torch.autograd.grad, out, q, q.detach(), retain_graph=True).target

    q = torch.randn(1, 5, 2, 64, dtype=F16, requires_grad=True)
    with emulate("gfx942"):
        out = hipattn.flash_attn_func(q, q, q)
    with torch.inference_mode():
        switch_targets()
    assert target_of_backward() == "gfx942"
    switch_targets()
    assert target_of_backward() == "cpu"


def test_backward_in_another_thread_runs_where_the_forward_ran():
    q = torch.randn(1, 5, 2, 64, dtype=F16, requires_grad=True)
    with emulate("gfx942"):
        out = hipattn.flash_attn_func(q, q, q)
    with ThreadPoolExecutor(1) as other:
        assert (
            other.submit(hipattn.explain, torch.autograd.grad, out, q, q.detach()).result().target == "gfx942"
        )
