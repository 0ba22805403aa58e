"""The sparse ops' refusals, and their place in torch's tools."""

from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import hipattn
from hipattn._ops.sparse import reference
from tests.contracts.properties.case import dense_copies
from tests.contracts.properties.samples import RECORDS, SPARSE, sample
from tests.contracts.test_autograd import CHECKPOINTS
from tests.contracts.test_in_place import RUNNERS, gradient
from tests.ops.indexer.helpers import assert_same
from tests.ops.sparse.helpers import BF16, F16, F32, TRAINED, sparse_case, tensors_of
from tests.ops.sparse.records import FN

ops = torch.ops.hipattn
on_kernels = pytest.mark.parametrize("backend", ["gfx942", "gpu"], indirect=True)


def zeros(*size, dtype=BF16):
    return torch.zeros(size, dtype=dtype)


int32, records = partial(zeros, dtype=torch.int32), partial(zeros, dtype=torch.uint8)
_DECODE = {"q": zeros(2, 1, 4, 576), "head_dim_v": 512, "tile_scheduler_metadata": None}
_NO_TABLE = {"block_table": None, "cache_seqlens": None}
_EXTRA = {"extra_k_cache": records(1, 2, 1, 656), "extra_indices_in_kvcache": int32(2, 1, 3)}

CALLS = {
    "sparse": (
        hipattn.sparse_attention,
        {"q": zeros(2, 3, 4, 8), "k": zeros(2, 5, 2, 8), "v": zeros(2, 5, 2, 6), "indices": int32(2, 3, 7)},
    ),
    "dense": (
        hipattn.flash_mla_with_kvcache,
        {**_DECODE, "k_cache": zeros(3, 4, 1, 576), "block_table": int32(2, 1), "cache_seqlens": int32(2)},
    ),
    "listed": (
        hipattn.flash_mla_with_kvcache,
        {
            **_DECODE,
            **_NO_TABLE,
            "k_cache": records(3, 4, 1, 656),
            "indices": int32(2, 1, 7),
            "is_fp8_kvcache": True,
        },
    ),
    "prefill": (
        hipattn.flash_mla_sparse_fwd,
        {"q": zeros(3, 4, 512), "kv": zeros(5, 1, 512), "indices": int32(3, 1, 7), "sm_scale": 0.1},
    ),
    "append": (
        hipattn.append_mla_cache,
        {"k": zeros(3, 576) + 1, "k_cache": records(3, 4, 1, 656), "slot_mapping": int32(3)},
    ),
}
REFUSALS = [
    ("sparse", {"q": zeros(3, 4, 8)}, r"q must be \[batch, tokens, heads, head size\]"),
    ("sparse", {"q": int32(2, 3, 4, 8)}, "q must be float16"),
    ("sparse", {"q": zeros(2, 3, 4, 577), "k": zeros(2, 5, 2, 577)}, "head size 577, but at most 576"),
    ("sparse", {"q": zeros(2, 3, 3, 8)}, "k's 2 heads must divide q's 3"),
    ("sparse", {"k": zeros(1, 5, 2, 8)}, "k must have q's batch size"),
    ("sparse", {"k": zeros(2, 5, 2, 9)}, "k must have q's head size"),
    ("sparse", {"k": zeros(2, 5, 2, 8, dtype=F16)}, "k must have q's type"),
    ("sparse", {"v": zeros(2, 5, 2, 6, dtype=F32)}, "v must have q's type"),
    ("sparse", {"v": zeros(2, 4, 2, 6)}, "v must have shape"),
    ("sparse", {"v": zeros(2, 5, 6)}, r"v must be \[batch, keys"),
    ("sparse", {"v": zeros(2, 5, 2, 513)}, "head size must be from 0 to 512, but is 513"),
    ("sparse", {"indices": int32(2, 3, 7).long()}, "indices must be int32"),
    ("sparse", {"indices": int32(2, 3, 1, 7)}, r"indices must be \[batch, tokens, topk\]"),
    ("sparse", {"indices": int32(2, 4, 7)}, "indices must have shape"),
    ("sparse", {"sinks": zeros(2)}, "sinks must have shape"),
    ("sparse", {"sinks": int32(4)}, "sinks must be float16"),
    ("sparse", {"scale": 1e39}, "scale must be finite"),
    ("dense", {"q": zeros(2, 4, 576)}, r"q must be \[batch, tokens"),
    ("dense", {"q": zeros(1, 576)}, r"q must be \[batch, tokens"),
    ("dense", {"num_splits": 2}, "num_splits must be None"),
    ("dense", _NO_TABLE, "either indices or block_table must be given"),
    ("dense", {"cache_seqlens": None}, "block_table needs cache_seqlens"),
    ("dense", {"cache_seqlens": int32(3)}, r"cache_seqlens must have shape \[2\]"),
    ("dense", {"cache_seqlens": int32(2).long()}, "cache_seqlens must be int32"),
    ("dense", {"block_table": int32(3, 1)}, "block_table must have a row for each"),
    ("dense", {"k_cache": zeros(3, 0, 1, 576)}, "page size must be at least 1"),
    ("dense", {"k_cache": records(3, 4, 1, 656)}, "need is_fp8_kvcache=True"),
    ("dense", {"k_cache_is_fnuz": True}, "need is_fp8_kvcache=True"),
    ("dense", {"is_fp8_kvcache": True}, "k_cache must hold records as uint8"),
    ("dense", {"head_dim_v": -1}, "head_dim_v must be from 0 to 512"),
    ("dense", {"softmax_scale": torch.nan}, "softmax_scale must be finite"),
    ("dense", {"topk_length": int32(2)}, "topk_length needs indices"),
    ("dense", {**_EXTRA, "extra_k_cache": zeros(1, 2, 1, 576)}, "extra_k_cache needs indices"),
    ("listed", {"causal": True}, "causal must be false with indices"),
    ("listed", {"q": zeros(2, 1, 4, 576, dtype=F16)}, "q must be bfloat16 beside fp8 records"),
    ("listed", {"k_cache": records(3, 4, 1, 584)}, r"k_cache must be \[pages, page size, 1, 656\]"),
    ("listed", {"k_cache": records(3, 4, 2, 656)}, r"k_cache must be \[pages, page size, 1, 656\]"),
    (
        "listed",
        {"k_cache": records(3, 4, 1, 528)},
        "k_cache has records of 528 bytes, which are DeepSeek V4.1's",
    ),
    ("listed", {**_EXTRA, "extra_k_cache": records(1, 2, 1, 288)}, "extra_k_cache .* 288 bytes, .* V4.1's"),
    ("listed", {"k_cache": records(1, 1, 1, 656).expand(1, 2**20 + 1, 1, 656)}, "page of records is 1048577"),
    ("listed", {**_EXTRA, "extra_k_cache": None}, "extra_indices_in_kvcache needs extra_k_cache"),
    ("listed", {**_EXTRA, "extra_indices_in_kvcache": None}, "extra_k_cache needs extra_indices_in_kvcache"),
    ("listed", {"extra_topk_length": int32(2)}, "extra_topk_length needs extra_k_cache"),
    ("listed", {"topk_length": int32(2, 1)}, r"topk_length must have shape \[2\]"),
    ("listed", {"attn_sink": zeros(3)}, "attn_sink must have shape"),
    ("prefill", {"q": zeros(1, 3, 4, 512)}, r"q must be \[tokens, heads, head size\]"),
    ("prefill", {"kv": zeros(5, 512)}, r"kv must be \[keys, 1, head size\]"),
    ("prefill", {"kv": zeros(5, 1, 576)}, "kv must have q's head size"),
    ("prefill", {"indices": int32(3, 2, 7)}, r"indices must be \[3, 1, topk\]"),
    ("prefill", {"q": zeros(3, 4, 64), "kv": zeros(5, 1, 64)}, "d_v must be at most q's head size"),
    ("prefill", {"topk_length": int32(1)}, r"topk_length must have shape \[3\]"),
    ("append", {"k": zeros(3, 576, dtype=F32)}, "k must be bfloat16"),
    ("append", {"k": zeros(3, 1, 576)}, r"k must be \[tokens, head size\]"),
    ("append", {"k": zeros(3, 512)}, "k's head size is 512"),
    ("append", {"k_cache": zeros(3, 4, 1, 656)}, "k_cache must hold records as uint8"),
    ("append", {"k_cache": records(3, 4, 1, 528)}, "DeepSeek V4.1's"),
    ("append", {"k_cache": records(1, 4, 1, 656).expand(3, -1, -1, -1)}, "can't be broadcast"),
    ("append", {"slot_mapping": int32(4)}, "slot_mapping must list slots for at most k's 3 tokens"),
    ("append", {"slot_mapping": zeros(3)}, "slot_mapping must be int32 or int64"),
]


@pytest.mark.parametrize(("call", "changes", "message"), REFUSALS, ids=[f"{x[0]}: {x[2]}" for x in REFUSALS])
def test_a_refusal_names_its_cause(call, changes, message):
    function, arguments = CALLS[call]
    arguments = {**arguments, **changes}
    with pytest.raises(ValueError, match=message):
        function(**arguments)
    assert call != "append" or not arguments["k_cache"].any()


@pytest.mark.parametrize(
    ("call", "name"), [("dense", "cache_seqlens"), ("prefill", "kv"), ("append", "k_cache")]
)
def test_a_number_for_a_tensor_is_named(call, name):
    function, arguments = CALLS[call]
    with pytest.raises(RuntimeError, match=f"^{name} must be a tensor, but is int"):
        function(**{**arguments, name: 3})


@pytest.mark.parametrize(
    ("call", "name"), [("sparse", "scale"), ("dense", "softmax_scale"), ("prefill", "sm_scale")]
)
def test_a_scale_that_requires_grad_is_refused(call, name):
    function, arguments = CALLS[call]
    with pytest.raises(TypeError, match=f"^{name} must be a number"):
        function(**{**arguments, name: torch.ones((), requires_grad=True)})


def test_keys_inside_the_cache_that_they_go_to_are_refused(one_of_each):
    cache = torch.ones(2, 4, 1, 656, dtype=torch.uint8, device=one_of_each.device)
    keys = cache.flatten()[:1152].view(BF16)[None]
    with pytest.raises(ValueError, match="k_cache"):
        hipattn.append_mla_cache(keys, cache, int32(1).to(cache.device))
    assert (cache == 1).all()


def test_an_append_counts_as_a_change_and_leaves_a_lazy_clones_original(one_of_each):
    case = sample("fp8-mla-append", one_of_each)
    tensors = tensors_of(case)
    before, clone = dense_copies(tensors), torch._lazy_clone(tensors["k_cache"])
    version = clone._version
    case.run({**tensors, "k_cache": clone})
    assert clone._version > version
    assert_same(tensors, before)
    assert_same(clone, case.run(before)["k_cache"])


def test_there_is_no_second_derivative(one_of_each):
    case = sparse_case(one_of_each)
    tensors = tensors_of(case)
    q = tensors["q"].requires_grad_()
    (first,) = torch.autograd.grad(case.forward(tensors)["out"].sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="sparse_attention has no second derivative"):
        first.sum().backward()


def changing(name, tensors, q):
    """A layer that changes one of the call's tensors in place after the call."""
    given = {"q": q * 1, **{each: tensors[each].clone() for each in ("k", "v", "indices")}}
    given["out"], given["lse"] = hipattn.sparse_attention(**given, return_lse=True)
    for each in ("out", "lse"):
        if each != name:
            given[each] = given[each] + 1
    if name:
        given[name].add_(1)
    return given["out"].sin() * given["lse"].mT[..., None].clamp(min=0)


@pytest.mark.parametrize("runner", ["plainly", "checkpoint", "hooks that alias"])
@pytest.mark.parametrize("name", ["q", "k", "v", "indices"])
def test_a_changed_input_is_refused(one_of_each, name, runner):
    tensors = tensors_of(sparse_case(one_of_each))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(partial(RUNNERS[runner], partial(changing, name, tensors)), tensors["q"])


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("name", ["out", "lse"])
def test_a_changed_result_gives_the_same_gradient(one_of_each, name, runner):
    tensors = tensors_of(sparse_case(one_of_each))
    layers = (partial(RUNNERS[runner], partial(changing, each, tensors)) for each in (name, None))
    assert_same(*(gradient(layer, tensors["q"]) for layer in layers))


@on_kernels
def test_a_graph_that_was_traced_without_gradients_trains(backend):
    def attend(q, k, indices):
        return hipattn.sparse_attention(q, k, k, indices)

    tensors = tensors_of(sparse_case(backend))
    q, *rest = (tensors[name] for name in ("q", "k", "indices"))
    traced = make_fx(attend, tracing_mode="fake")(q, *rest)
    assert_same(gradient(lambda q: traced(q, *rest), q), gradient(lambda q: attend(q, *rest), q))


@pytest.mark.parametrize("op", SPARSE)
def test_the_reference_gives_the_same_results_a_token_at_a_time(op, monkeypatch):
    kind, fields = SPARSE[op]
    monkeypatch.setattr(reference, "_MOST_ELEMENTS", 1)
    kind(target="cpu", **fields).check()


@pytest.mark.parametrize("op", [*SPARSE, *RECORDS])
def test_autocast_changes_no_bit_of_a_call_in_its_type(one_of_each, op):
    case = sample(op, one_of_each)
    expected = case.run(tensors_of(case))
    tensors = tensors_of(case)
    with torch.autocast(one_of_each.device.type, BF16):
        assert_same(case.run(tensors), expected)


@pytest.mark.parametrize("op", [*SPARSE, *RECORDS])
def test_explain_names_the_public_function(one_of_each, op):
    case = sample(op, one_of_each)
    tensors = tensors_of(case)
    before, plan = dense_copies(tensors), hipattn.explain(case.run, tensors)
    expected = {
        "mla-prefill": ["flash_mla_sparse_fwd"],
        "mla-decode": ["flash_mla_with_kvcache"],
        "fp8-mla-decode": ["flash_mla_with_kvcache"],
        "fp8-mla-append": ["append_mla_cache"],
    }.get(op, ["sparse_attention", "sparse_attention_backward"])
    assert [each.op for each in (plan, *plan.later_calls)] == expected
    assert all(
        torch.equal(x.view(torch.uint8), before[name].view(torch.uint8)) for name, x in tensors.items()
    )


@on_kernels
@pytest.mark.parametrize("tokens", [2**12, 2**17])
def test_the_workspace_of_backward_is_a_chunk_and_the_keys_sums(backend, tokens):
    def step():
        out = hipattn.sparse_attention(q, k, k[..., :64], indices)
        torch.autograd.grad(out, k, out)

    with backend.device:
        q, k = zeros(1).expand(1, tokens, 1, 128), zeros(1).expand(1, tokens, 1, 128).requires_grad_()
        indices = int32(1).expand(1, tokens, 2048)
    (backward,) = hipattn.explain(step).later_calls
    assert 1 < backward.tiles["chunk_tokens"] < tokens
    assert backward.workspace_bytes <= 2**30 + tokens * (128 + 64) * 4


@on_kernels
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_checkpoint_gives_the_same_bits(backend, kind):
    def layer(q, k):
        return hipattn.sparse_attention(q * 2, k, k[..., :24], tensors["indices"]).sin()

    tensors, gradients = tensors_of(sparse_case(backend)), []
    for run in (layer, partial(checkpoint, layer, **CHECKPOINTS[kind])):
        leaves = [tensors[name].clone().requires_grad_() for name in "qk"]
        run(*leaves).sum().backward()
        gradients.append([leaf.grad for leaf in leaves])
    assert_same(*gradients)


@on_kernels
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_grad_around_vmap(backend):
    def loss(q):
        return case.forward({**tensors, "q": q})["out"].sum()

    case = sparse_case(backend)
    tensors = tensors_of(case)
    samples = torch.stack([tensors["q"], -tensors["q"]])
    mapped = torch.func.grad(lambda samples: torch.vmap(loss)(samples).sum())(samples)
    assert_same(mapped, torch.stack([torch.func.grad(loss)(q) for q in samples]))


def test_opcheck(one_of_each, fresh_compiler):
    given = tensors_of(sparse_case(one_of_each, sinks=F32, batch=1, **TRAINED))
    inputs = [given[name] for name in ("q", "k", "v", "indices", "sinks")]
    out, _, *saved = ops._sparse_forward(*inputs, 0.2, True, "auto")
    incoming = given["grad_out"], given["grad_lse"]
    torch.library.opcheck(
        ops._sparse_backward, (*incoming, *inputs, 0.2, out, *saved, False, [True] * 3, "auto")
    )
    for is_paged in (False, True):
        arguments = given["q"], given["k"], given["indices"], *[None] * 5, given["sinks"], None, 8, is_paged
        torch.library.opcheck(ops._mla_forward, (*arguments, False, "auto"))
    leaves = [x.requires_grad_() if x.is_floating_point() else x for x in inputs]
    torch.library.opcheck(ops._sparse_forward, (*leaves, 0.2, True, "auto"))
    given = tensors_of(sample("fp8-mla-append", one_of_each))
    torch.library.opcheck(
        ops._record_append, (given["k"], given["k_cache"], given["slot_mapping"], True, "auto")
    )


@on_kernels
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
def test_one_compiled_graph_trains_at_any_length(backend, compiler, fresh_compiler):
    def attend(q, k, indices, sinks):
        return hipattn.sparse_attention(q, k, k[..., :24], indices, sinks=sinks, return_lse=True)

    compiled = torch.compile(attend, backend=compiler, fullgraph=True, dynamic=True)
    for tokens, keys, topk in ((4, 50, 37), (5, 19, 11)):
        given = tensors_of(sparse_case(backend, tokens=tokens, keys=keys, topk=topk, sinks=F32, **TRAINED))
        q, k, sinks = leaves = [given[name].requires_grad_() for name in ("q", "k", "sinks")]
        with torch._dynamo.config.patch(error_on_recompile=True):
            results = [each(q, k, given["indices"], sinks) for each in (compiled, attend)]
        incoming = given["grad_out"], given["grad_lse"]
        assert_same(*((each, torch.autograd.grad(each, leaves, incoming)) for each in results))
    plan = hipattn.explain(torch.autograd.grad, compiled(q, k, given["indices"], sinks), leaves, incoming)
    assert (plan.op, list(plan.later_calls)) == ("sparse_attention_backward", [])


class Step(torch.nn.Module):
    """An engine's step: an append to one layer of its cache, and attention that reads what it wrote."""

    def forward(self, q, keys, caches, slots):
        hipattn.append_mla_cache(keys, caches[1], slots, k_cache_is_fnuz=True)
        options = {"is_fp8_kvcache": True, "k_cache_is_fnuz": True, "indices": slots.expand(q.size(0), 1, -1)}
        return hipattn.flash_mla_with_kvcache(
            q, caches[1], None, None, 512, *hipattn.get_mla_metadata(), **options
        )


def step_arguments(backend, tokens, stored):
    torch.manual_seed(tokens)
    q, keys = backend.randn(tokens, 1, 2, 512, dtype=BF16), backend.randn(tokens, 512, dtype=BF16)
    with backend.device:
        return q, keys, records(2, 3, 4, 1, 584).view(stored), torch.randperm(12)[:tokens].int()


@on_kernels
@pytest.mark.parametrize("stored", [torch.uint8, pytest.param(FN, marks=pytest.mark.exhaustive)], ids=str)
@pytest.mark.parametrize(
    "tool", ["aot_eager", "export", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_a_traced_step_appends_before_it_attends(backend, tool, stored, fresh_compiler):
    if tool == "export":
        tokens = {0: torch.export.Dim("tokens", min=2, max=12)}
        example, dynamic = step_arguments(backend, 5, stored), (tokens, tokens, None, tokens)
        step = torch.export.export(Step(), example, dynamic_shapes=dynamic).run_decompositions().module()
    else:
        step = torch.compile(Step(), backend=tool, fullgraph=True, dynamic=True)
    given, expected = (step_arguments(backend, 7, stored) for _ in range(2))
    assert_same(step(*given), Step()(*expected))
    assert expected[2].view(torch.uint8).any()
    assert torch.equal(given[2].view(torch.uint8), expected[2].view(torch.uint8))
