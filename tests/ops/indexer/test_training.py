"""The scores of listed keys, and the gradients of both kinds of scores."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hipattn
from tests.contracts.properties.samples import sample, with_values
from tests.ops.indexer.helpers import (
    BF16,
    F16,
    F32,
    F64,
    FN,
    assert_same,
    assert_scores,
    int32,
    make_inputs,
    on_grid,
    plain_scores,
)

both_kinds = pytest.mark.parametrize("op", ["trained-indexer", "sparse-indexer"])
on_kernels = pytest.mark.parametrize("one_of_each", ["gfx942", "gpu"], indirect=True)


def gradients(function, inputs, grad):
    leaves = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(function(*leaves), leaves, grad)


def both_functions(backend):
    """For 2 batches of 3 tokens, and at least 9 keys."""
    indices = int32([[8, -1, 0, 8], [-1, -1, -1, -1], [3, 4, 5, 0]], backend).expand(2, 3, 4)
    return [
        (hipattn.indexer_scores, {"causal": True, "pos0": 5, "scale": 0.5}),
        (hipattn.sparse_indexer_scores, {"indices": indices, "scale": 0.5}),
    ]


@pytest.mark.core
@both_kinds
def test_gradients(backend, op):
    sample(op, backend, heads=70, topk=70 if op == "sparse-indexer" else None).check()


@both_kinds
@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
@pytest.mark.parametrize(
    "backend",
    [
        "gfx942",
        "gpu",
        *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("gfx90a", "gfx1151", "gfx1030")),
    ],
    indirect=True,
)
def test_wide_heads_and_other_types(backend, op, dtype):
    sample(op, backend, dtype=dtype, weight_dtype=dtype, size=203, batch=1, out_of_range=True).check()


@both_kinds
@pytest.mark.parametrize("wanted", ["q", "k", "weights"])
def test_one_gradient_alone(one_of_each, op, wanted):
    sample(op, one_of_each, size=136, batch=1, wanted=(wanted,)).check()


def test_a_workgroup_takes_several_causal_tokens(one_of_each):
    options = {"causal": True, "pos0": 200, "ratio": 4, "bounds": (), "keys": 70, "heads": 3}
    tokens, units = (3000, 0) if one_of_each.is_gpu or one_of_each.name == "cpu" else (70, 1)
    sample("trained-indexer", one_of_each, batch=1, tokens=tokens, compute_units=units, **options).check()


def test_every_entry_may_name_one_key(one_of_each):
    """More of them than a workgroup can note at once."""

    def name_one_key(tensors):
        tensors["indices"].masked_fill_(tensors["indices"] >= 0, 0)

    case = sample("sparse-indexer", one_of_each, batch=1, keys=1, topk=3000, heads=2, size=8, dtype=BF16)
    with_values(case, name_one_key).check()


def test_listed_scores_are_those_of_the_lists_from_topk(one_of_each):
    inputs = make_inputs(one_of_each, 5, 70, 40)
    options = {"scale": 0.1, "k_scale": one_of_each.randn(2, 70)}
    lists = hipattn.indexer_topk(*inputs, 40, causal=True, pos0=36, **options)
    best = hipattn.indexer_scores(*inputs, causal=True, pos0=36, **options).topk(40).values
    assert_scores(hipattn.sparse_indexer_scores(*inputs, lists, **options), best.double())


def test_a_nan_reaches_the_listed_scores_that_it_feeds(one_of_each):
    q, k, weights = make_inputs(one_of_each)
    q[0, 0, 1, 5] = k[1, 8, 0] = weights[0, 2, 4] = torch.nan
    _, (function, options) = both_functions(one_of_each)
    assert_scores(
        function(q, k, weights, **options), plain_scores(q.double(), k.double(), weights, **options)
    )


@pytest.mark.parametrize("power", [-40, 30])
def test_float16_gradients_do_not_depend_on_how_the_factors_are_scaled(one_of_each, power):
    """Neither the weights nor the scores' gradient would fit float16."""
    q, k, weights = make_inputs(one_of_each, heads=40, dtype=F16)
    for function, options in both_functions(one_of_each):
        score = partial(function, **options)
        grad = torch.randn_like(score(q, k, weights))
        scaled = gradients(score, (q, k, weights * 2.0**power), grad * 2.0**-power)
        assert_same(scaled[:2], gradients(score, (q, k, weights), grad)[:2])


def test_small_float16_gradients_keep_their_bits(one_of_each):
    """Each term is under float16's least value, and they grow along the row. Their sum is an ordinary one."""
    q, k, weights = (on_grid(x).abs() for x in make_inputs(one_of_each, 1, 300, dtype=F16))
    grad = torch.logspace(-12, -8, 300, device=q.device).expand(2, 1, 300)
    ours, *_ = gradients(hipattn.indexer_scores, (q, k * 1024, weights), grad)
    exact, *_ = gradients(plain_scores, (q.double(), k.double() * 1024, weights.double()), grad.double())
    assert_scores(ours, exact, 2**-9)


def test_the_reference_passes_gradcheck(monkeypatch):
    monkeypatch.setattr("hipattn._ops.indexer.training_reference._CHUNK_ELEMENTS", 20)
    monkeypatch.setattr("hipattn._ops.indexer.training_reference._CHUNK_SLOTS", 3)
    leaves = [
        torch.randn(*size, dtype=F64, requires_grad=True) for size in ((2, 3, 2, 3), (2, 9, 3), (2, 3, 2))
    ]
    for function, options in both_functions(leaves[0]):
        assert torch.autograd.gradcheck(lambda *x, f=function, o=options: f(*x, **o).clamp(min=-1e3), leaves)


@pytest.mark.usefixtures("fresh_compiler")
def test_torchs_tools_give_the_same_gradients(one_of_each):
    inputs = make_inputs(one_of_each)
    for function, options in both_functions(one_of_each):
        score = partial(function, **options)
        grad = torch.randn_like(score(*inputs))
        eager = gradients(score, inputs, grad)
        compiled = torch.compile(
            lambda *x, score=score: score(*x), fullgraph=True, dynamic=True, backend="aot_eager"
        )
        assert_same(gradients(compiled, inputs, grad), eager)
        assert_same(gradients(partial(checkpoint, score, use_reentrant=False), inputs, grad), eager)
        mapped = torch.func.vmap(torch.func.vjp(score, *inputs)[1])(torch.stack([grad, -grad]))
        assert_same([each[0] for each in mapped], list(eager))


def test_what_has_no_derivative_raises(one_of_each):
    q, k, weights = make_inputs(one_of_each)
    weights.requires_grad_()
    assert not hipattn.indexer_topk(q, k, weights, 3).requires_grad
    table, k_scale = int32([[0], [1]], one_of_each), one_of_each.randn(2, 70).requires_grad_()
    scores = hipattn.indexer_scores(q, k, weights).square().sum()
    results = {
        "no gradient with fp8 keys": hipattn.indexer_scores(q.to(FN), k.to(FN), weights),
        "no gradient with paged keys": hipattn.paged_indexer_scores(q, k, weights, table, table[:, 0] + 9),
        "no gradient for k_scale": hipattn.indexer_scores(q, k, weights, k_scale=k_scale),
        "no second derivative": torch.autograd.grad(scores, weights, create_graph=True)[0],
    }
    for message, result in results.items():
        with pytest.raises(NotImplementedError, match=message):
            result.sum().backward()


@pytest.mark.parametrize(
    ("dtype", "shape", "index_type", "message"),
    [
        (FN, (2, 3, 4), torch.int32, "q must be .*float32.*, but is .*float8_e4m3fn"),
        (BF16, (2, 3, 4), torch.int64, "indices must be .*int32"),
        (BF16, (3, 4), torch.int32, r"indices must be \[batch, tokens, topk\]"),
        (BF16, (2, 4, 4), torch.int32, r"indices must have shape .* = \[2, 3, 4\]"),
    ],
    ids=lambda x: str(x)[:16],
)
def test_bad_lists_are_named(one_of_each, dtype, shape, index_type, message):
    indices = torch.zeros(shape, dtype=index_type, device=one_of_each.device)
    with pytest.raises(ValueError, match=message):
        hipattn.sparse_indexer_scores(*make_inputs(one_of_each, dtype=dtype), indices)


@on_kernels
def test_the_workspace_does_not_grow_with_the_tokens(one_of_each):
    def workspace_bytes(tokens, **options):
        sizes = (1, tokens, 64, 128), (1, 4096, 128), (1, tokens, 64)
        inputs = [torch.empty((), dtype=BF16, device=one_of_each.device).expand(size) for size in sizes]
        function = partial(hipattn.sparse_indexer_scores if options else hipattn.indexer_scores, **options)
        grad = one_of_each.randn(1).expand(1, tokens, 2048 if options else 4096)
        [plan] = hipattn.explain(gradients, function, inputs, grad).later_calls
        assert plan.op == "indexer_backward"
        return plan.workspace_bytes

    most = (128 << 20) + 4096 * 128 * 4
    assert 0 < workspace_bytes(1000) <= most
    assert 0 < workspace_bytes(1000, indices=int32([0], one_of_each).expand(1, 1000, 2048)) <= most


@pytest.mark.parametrize("backend", ["gfx1151"], indirect=True)
def test_backward_runs_where_only_rounding_let_forward_take_the_matrix_path(backend):
    inputs = [on_grid(x) for x in make_inputs(backend, dtype=F32)]
    grad = backend.randn(2, 3, 70)
    with hipattn.kernel_path("matrix"):
        rounded = gradients(partial(hipattn.indexer_scores, round_to_half=True), inputs, grad)
    assert_same(rounded, gradients(hipattn.indexer_scores, inputs, grad))
