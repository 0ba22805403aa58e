"""Dropout: its generator, its masks, and how it meets torch's seeds and graphs."""

import itertools
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import hipattn
from hipattn._ops.attention import dropout
from tests.ops.attention.gradient_helpers import (
    check_gradients,
    differentiate,
    incoming_for,
    make_call,
    next_dropout_seed,
)
from tests.ops.attention.helpers import assert_same_bits, flash_attn, int32, make_qkv


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_a_large_mask_has_no_structure(p):
    """Its rows and columns share words, so look for two that agree, and for a pattern in their sum."""
    size = 1024
    kept = (
        dropout.factors(p, torch.tensor([2024, 7]), torch.arange(2), torch.arange(size), size, torch.float64)
        != 0
    )
    standard = (kept.flatten(0, 1).double() - (1 - p)) / (p * (1 - p)) ** 0.5
    for lines in (standard, standard.T):
        products = (lines @ lines.T).fill_diagonal_(0) / lines.size(1) ** 0.5
        assert products.abs().max() < 8
        assert abs(products.square().mean() - 1) < 0.02
    # That of independent draws, by Marchenko and Pastur.
    assert torch.linalg.matrix_norm(standard, 2) < 1.02 * ((2 * size) ** 0.5 + size**0.5)


def kept_weights(backend, p, *leading, queries=70):
    """Equal scores over 64 keys, with an identity for values, show the mask: `[*leading, queries, 64]`."""
    query = torch.zeros(*leading, queries, 64, dtype=torch.float16, device=backend.device)
    identity = torch.eye(64, dtype=torch.float16, device=backend.device)
    return hipattn.scaled_dot_product_attention(query, identity, identity, dropout_p=p)


@pytest.mark.core
def test_every_back_end_draws_the_same_mask(backend):
    seed = next_dropout_seed(backend.device)
    heads, queries = torch.arange(6, device=seed.device).view(2, 3), torch.arange(70, device=seed.device)
    expected = dropout.factors(0.5, seed, heads, queries, 64, torch.float16) / 64
    assert_same_bits(kept_weights(backend, 0.5, 2, 3), expected)


@pytest.mark.parametrize("p", [0.01, 0.3, 0.9])
def test_masks_keep_their_share_and_are_independent(one_of_each, p):
    weights = kept_weights(one_of_each, p, 2, 4, queries=256)
    torch.testing.assert_close(weights.unique(), weights.new_tensor([0, 1 / 64 / (1 - p)]))
    standard = ((weights != 0).double() - (1 - p)) / (p * (1 - p)) ** 0.5
    neighbours = [
        standard.narrow(dim, 1, size - 1) * standard.narrow(dim, 0, size - 1)
        for dim, size in enumerate(standard.shape)
    ]
    for sample in (standard, *neighbours):
        assert sample.mean().abs() < 5 / sample.numel() ** 0.5


def test_masks_follow_torchs_generator(one_of_each):
    qkv = make_qkv(one_of_each)
    runs = []
    for _ in range(2):
        torch.manual_seed(7)
        runs.append([hipattn.flash_attn_func(*qkv, 0.2), hipattn.flash_attn_func(*qkv, 0.2)])
    assert_same_bits(*runs)
    assert not torch.equal(*runs[0])


def test_no_dropout_leaves_the_generator_alone(one_of_each):
    qkv = make_qkv(one_of_each)
    seed = next_dropout_seed(one_of_each.device)
    flash_attn(*qkv, dropout_p=0.0)
    assert_same_bits(next_dropout_seed(one_of_each.device), seed)


def test_dropping_everything_leaves_zeros_and_the_lse(one_of_each):
    call = make_call(one_of_each)
    result = check_gradients({**call, "dropout_p": 1.0})
    assert not any(result[name].any() for name in ("out", "q", "k", "v"))
    assert_same_bits(result["lse"], flash_attn(**call, dropout_p=0.5)[1])


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_masks_do_not_depend_on_how_batch_dimensions_are_sliced(one_of_each, order):
    dense = one_of_each.randn(2, 3, 2, 2, 9, 64, dtype=torch.float16)
    sliced = torch.empty_permuted(dense.shape, (*order, 3, 4, 5), dtype=dense.dtype, device=dense.device)
    results = []
    for x in (sliced.copy_(dense), dense.flatten(0, 2)):
        torch.manual_seed(1)
        # Three leaves, since the order in which autograd would add one leaf's gradients is its own.
        leaves = [x.detach().requires_grad_() for _ in "qkv"]
        out = hipattn.scaled_dot_product_attention(*leaves, dropout_p=0.5)
        results.append([y.reshape(dense.shape) for y in (out, *torch.autograd.grad(out, leaves, x))])
    assert_same_bits(*results)


@pytest.mark.usefixtures("fresh_compiler")
def test_equal_calls_in_a_compiled_function_draw_their_own_masks(one_of_each):
    def twice(q):
        return [hipattn.flash_attn_func(q, q, q, 0.5) for _ in range(2)]

    q = make_qkv(one_of_each)[0]
    compiled = torch.compile(twice, fullgraph=True)
    for requires_grad in (False, True):
        outputs = compiled(q.requires_grad_(requires_grad)) + compiled(q)
        assert not any(torch.equal(*pair) for pair in itertools.combinations(outputs, 2))


def kept_by_three_calls(q, values, offsets):
    """With the identity as v, `out` holds the kept weights, and with it as the gradient, so does v's."""
    dense = [hipattn.scaled_dot_product_attention(q, q, v, dropout_p=0.5) for v in values[:2]]
    packed = hipattn.flash_attn_varlen_func(
        *(x[:, None] for x in (q, q, values[2])), offsets, offsets, 32, 32, 0.5
    )
    return torch.stack([*dense, packed[:, 0]])


def selectively(is_saved):
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if is_saved(op) else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    return lambda *inputs: checkpoint(kept_by_three_calls, *inputs, use_reentrant=False, context_fn=contexts)


RECOMPUTED = {
    "plainly": kept_by_three_calls,
    "checkpoint": lambda *inputs: checkpoint(kept_by_three_calls, *inputs, use_reentrant=False),
    "saving attention": selectively(lambda op: op.namespace == "hipattn"),
    "saving seeds": selectively(lambda op: torch.Tag.nondeterministic_seeded in op.tags),
}
BUDGET = "activation_memory_budget"


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", ["cpu", "gpu"], indirect=True)
@pytest.mark.parametrize(
    ("how", "compiler", "settings"),
    [
        *((how, "aot_eager", {BUDGET: budget}) for how in RECOMPUTED for budget in (0.0, 0.5)),
        ("plainly", "aot_eager", {BUDGET: 0.01}),
        ("plainly", "aot_eager", {"aggressive_recomputation": True}),
        ("plainly", "inductor", {BUDGET: 0.0}),
    ],
    ids=str,
)
def test_a_compiled_backward_pass_has_the_forwards_masks(backend, how, compiler, settings):
    identities = torch.eye(32, device=backend.device).repeat(3, 1, 1)
    q, values = backend.randn(32, 32) / 4, identities.clone().requires_grad_()
    with torch._functorch.config.patch(settings):
        out = torch.compile(RECOMPUTED[how], backend=compiler, fullgraph=True)(
            q, values, int32([0, 32], backend)
        )
    torch.rand(1, device=backend.device)
    out.backward(identities)
    assert 0.4 < (out == 0).float().mean() < 0.6
    assert not any(torch.equal(*pair) for pair in itertools.combinations(out == 0, 2))
    torch.testing.assert_close(values.grad, out.mT)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_scan_keeps_its_masks_under_a_budget():
    q, identities = torch.randn(32, 32) / 4, torch.eye(32).repeat(2, 1, 1)

    def step(count, value):
        return count + 1, hipattn.scaled_dot_product_attention(q, q, value, dropout_p=0.5)

    def scanned(values):
        return torch._higher_order_ops.scan(step, torch.zeros(1), values)[1]

    values = identities.clone().requires_grad_()
    with torch._functorch.config.patch({BUDGET: 0.0}):
        out = torch.compile(scanned, backend="aot_eager", fullgraph=True)(values)
    out.backward(identities)
    torch.testing.assert_close(values.grad, out.mT)


def in_a_branch(attend, x):
    return torch.cond(x.sum() > 0, attend, attend, (x,))


def in_a_loop(attend, x):
    start = x.new_zeros((), dtype=torch.int64)
    return torch.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, attend(x)), (start, x))[1]


def mapped(attend, x):
    return torch._higher_order_ops.map(attend, x)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", ["cpu", "gpu"], indirect=True)
@pytest.mark.parametrize(
    ("flow", "compiler"), [(in_a_branch, "aot_eager"), (in_a_loop, "eager"), (mapped, "eager")]
)
@pytest.mark.filterwarnings("ignore:Error detected in CondAutogradOpBackward")
def test_control_flow_that_would_draw_again_is_refused(backend, flow, compiler):
    def attend(x):
        return hipattn.scaled_dot_product_attention(x, x, x, dropout_p=0.5).clone()

    x = backend.randn(2, 2, 8, 8).requires_grad_()
    with pytest.raises(RuntimeError, match="would draw another mask"):
        torch.compile(partial(flow, attend), backend=compiler, fullgraph=True)(x).sum().backward()


def test_each_replay_of_a_graph_draws_a_new_mask(gpu):
    call = {**make_call(gpu), "dropout_p": 0.3}
    incoming = incoming_for(call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = differentiate(flash_attn, call, incoming)
    # torch writes the old seed on the capture's stream, which a busy GPU may reach after a replay has begun.
    torch.cuda.synchronize()
    torch.manual_seed(3)
    replays = []
    for _ in range(2):
        graph.replay()
        replays.append({name: x.clone() for name, x in captured.items()})
    assert not torch.equal(replays[0]["out"], replays[1]["out"])
    torch.manual_seed(3)
    assert_same_bits(replays, [check_gradients(call, incoming) for _ in range(2)])
