"""`flash_attn_with_kvcache` among torch's tools: errors, autocast, autograd, compilation and graphs."""

import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import hipattn
from tests.ops.attention.helpers import assert_same_bits, int32
from tests.ops.kv_cache.helpers import (
    copy_of,
    make_call,
    map_tensors,
    results_of,
    run_and_check,
    with_kvcache,
)

F16, BF16, F32, I32 = torch.float16, torch.bfloat16, torch.float32, torch.int32


def ones(*size, dtype=F16):
    return torch.ones(size, dtype=dtype)


BAD_ARGUMENTS = [
    ({"q": ones(2, 4, 64)}, r"q must be \[batch, length, heads, head size\], but has shape \[2, 4, 64\]"),
    ({"q": ones(2, 3, 4, 64, dtype=I32)}, "q must be float16, .* but is int32"),
    ({"q": ones(2, 3, 4, 32)}, r"k_cache must have q's head size, 32, but has shape \[2, 96, 2, 64\]"),
    ({"q": ones(2, 3, 3, 64)}, "k_cache has 2 heads, but must have a number that divides q's 3"),
    ({"q": ones(3, 3, 4, 64)}, "k_cache must hold at least q's 3 sequences"),
    ({"v_cache": ones(2, 96, 2, 64, dtype=BF16)}, "v_cache must have q's type, float16, but is bfloat16"),
    ({"v_cache": ones(2, 95, 2, 64)}, "v_cache must have the batch, length and heads of k_cache"),
    ({"v_cache": ones(2, 96, 2, 513)}, "v_cache has the head size 513, but at most 512"),
    ({"k": ones(2, 3, 4, 64)}, r"k must have shape .* \[2, 3, 2, 64\], but has \[2, 3, 4, 64\]"),
    ({"v": ones(2, 2, 2, 64)}, r"v must have shape .* \[2, 3, 2, 64\], but has \[2, 2, 2, 64\]"),
    ({"v": None}, "k needs v, which is None"),
    ({"k": None}, "v needs k"),
    ({"k": None, "v": None}, "rotary_cos needs k"),
    ({"rotary_sin": None}, "rotary_cos needs rotary_sin"),
    ({"rotary_cos": None}, "rotary_sin needs rotary_cos"),
    ({"rotary_cos": ones(96, 33)}, r"rotary_dim at most q's head size, 64, but has shape \[96, 33\]"),
    ({"rotary_cos": ones(95, 8)}, "rotary_cos must have a row for each of the cache's 96 positions"),
    ({"rotary_cos": ones(96, 8, dtype=BF16)}, "rotary_cos must be float32 or have q's type"),
    ({"rotary_sin": ones(96, 8, dtype=F32)}, r"rotary_sin must be like rotary_cos, float16 \[96, 8\]"),
    ({"cache_seqlens": None}, "k needs cache_seqlens"),
    ({"cache_seqlens": 94}, "cache_seqlens must be from 0 to 93, .* but is 94"),
    ({"cache_seqlens": -1}, "cache_seqlens must be from 0 to 93, .* but is -1"),
    ({"cache_seqlens": ones(2, dtype=torch.int64)}, "cache_seqlens must be int32, but is int64"),
    ({"cache_leftpad": ones(3, dtype=I32)}, r"cache_leftpad must have shape \[batch\] = \[2\]"),
    ({"cache_batch_idx": ones(2, 1, dtype=I32)}, r"cache_batch_idx must have shape \[batch\]"),
    ({"block_table": ones(2, 1, dtype=torch.int64)}, "block_table must be int32, but is int64"),
    ({"block_table": ones(3, 1, dtype=I32)}, r"block_table must have a row for each .* \[3, 1\]"),
    ({"block_table": ones(2, 1, dtype=I32), "cache_batch_idx": ones(2, dtype=I32)}, "at most one may be"),
    (
        {"block_table": ones(2, 1, dtype=I32), "k_cache": ones(2, 0, 2, 64), "v_cache": ones(2, 0, 2, 64)},
        "k_cache's page size must be at least 1",
    ),
    ({"alibi_slopes": ones(4)}, "alibi_slopes must be float32"),
    ({"sinks": ones(2)}, r"sinks must have shape \[heads\] = \[4\]"),
    ({"softcap": -1.0}, "softcap must be .* but is -1"),
    ({"window_size": (1,)}, r"window_size must be \(left, right\)"),
    ({"window_size": 128}, r"window_size must be \(left, right\)"),
    ({"num_splits": 129}, "num_splits must be from 1 to 128, or 0 .* but is 129"),
]


def assert_refused(call, error, message):
    before = copy_of(call)
    with pytest.raises(error, match=message):
        with_kvcache(**call)
    for name in ("k_cache", "v_cache"):
        assert_same_bits(call[name], before[name])


@pytest.mark.core
@pytest.mark.parametrize(("bad", "message"), BAD_ARGUMENTS)
def test_bad_arguments_are_named_and_change_nothing(one_of_each, bad, message):
    bad = map_tensors(lambda x: x.to(one_of_each.device), bad)
    assert_refused({**make_call(one_of_each, rotary_dim=16), **bad}, ValueError, message)


def test_a_broadcast_cache_can_be_read_but_not_written(one_of_each):
    call = make_call(one_of_each)
    call["v_cache"] = call["v_cache"][:1].expand(2, -1, -1, -1)
    assert_refused(call, ValueError, r"v_cache is written, so it can't be broadcast, but has strides \[0, ")
    del call["k"], call["v"]
    run_and_check(call)


def test_a_path_that_is_refused_changes_nothing(one_of_each):
    with hipattn.kernel_path("rocwmma"):
        assert_refused(make_call(one_of_each, dtype=F32), RuntimeError, "rocwmma")


@pytest.mark.parametrize("backend", ["gfx942", "gpu"], indirect=True)
def test_a_forced_path_and_its_explanation(backend):
    call = make_call(backend, rotary_dim=32, num_splits=2, page_size=16)
    before = copy_of(call)
    with hipattn.kernel_path("scalar"):
        plan = hipattn.explain(with_kvcache, **call)
        assert_same_bits(call, before)
        run_and_check(call)
    assert (plan.op, plan.path, plan.tiles["key_splits"]) == ("flash_attn_with_kvcache", "scalar", 2)
    kernels = [launch.kernel.partition("<")[0] for launch in plan.launches]
    assert kernels == ["CacheAppend", "AttentionForward", "AttentionMerge"]
    assert "Forward<" in hipattn.explain(with_kvcache, **make_call(backend, new=None)).kernel
    assert hipattn.explain(with_kvcache, **make_call(backend, num_splits=1)).workspace_bytes == 0


def test_explain_writes_nothing_on_the_cpu():
    q, k_cache, v_cache = ones(1, 1, 1, 8), ones(1, 4, 1, 8), ones(1, 4, 1, 8)
    plan = hipattn.explain(with_kvcache, q, k_cache, v_cache, 2 * q, 2 * q, cache_seqlens=0)
    assert (plan.op, plan.path) == ("flash_attn_with_kvcache", "aten")
    assert (k_cache == 1).all()


@pytest.mark.parametrize(("cache_type", "given_type"), [(F16, F32), (F32, BF16)])
def test_autocast_gives_q_k_and_v_the_type_of_the_cache(one_of_each, cache_type, given_type):
    call = make_call(one_of_each, dtype=cache_type, rotary_dim=16)
    given = {name: call[name].to(given_type) for name in "qkv"}
    expected = results_of({**copy_of(call), **map_tensors(lambda x: x.to(cache_type), given)})
    with torch.autocast(one_of_each.device.type, BF16):
        assert_same_bits(results_of({**call, **given}), expected)


@pytest.mark.parametrize("new", [None, 3])
@pytest.mark.parametrize("name", ["q", "k_cache", "sinks"])
def test_asking_for_a_gradient_raises(one_of_each, new, name):
    call = make_call(one_of_each, new=new, sinks=one_of_each.randn(4))
    expected = results_of(copy_of(call))
    call[name].requires_grad_()
    results = results_of(call)
    assert_same_bits(results, expected)
    with pytest.raises(NotImplementedError, match="flash_attn_with_kvcache has no backward pass"):
        results[0].sum().backward()


def test_autograd_notices_an_append_and_only_that(one_of_each):
    call = make_call(one_of_each)
    loss = (one_of_each.randn(1).requires_grad_() * call["v_cache"]).sum()
    with_kvcache(**{**call, "k": None, "v": None})
    loss.backward(retain_graph=True)
    with_kvcache(**call)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("appends", [False, True])
def test_opcheck(one_of_each, fresh_compiler, appends):
    call = make_call(
        one_of_each, page_size=16, value_size=40, **{"rotary_dim": 32} if appends else {"new": None}
    )
    names = "q k_cache v_cache k v rotary_cos rotary_sin - - block_table"
    tensors = [call.get(name) for name in names.split()]
    ops = torch.ops.hipattn
    private = ops._cache_append_attend if appends else ops._cache_attend
    assert torch.Tag.needs_fixed_stride_order in private.default.tags
    options = {"causal": True, "seqlens_k": call["cache_seqlens"]}
    all_options = [
        options.get(each.name, each.default_value) for each in ops.flash_attn.default._schema.arguments[3:-5]
    ]
    torch.library.opcheck(private, (*tensors, True, *all_options, None, None, 2, "auto"))
    torch.library.opcheck(ops._flash_attn_with_kvcache, (*tensors, True), options | {"num_splits": 2})


@pytest.mark.parametrize("backend", ["gfx942", "gpu"], indirect=True)
@pytest.mark.parametrize("storage", ["apart", "halves of one tensor"])
def test_inductor_appends_in_place(backend, fresh_compiler, storage):
    @torch.compile(fullgraph=True, dynamic=True)
    def step(caches, **call):
        return with_kvcache(k_cache=caches[0], v_cache=caches[1], **call, causal=True, return_lse=True)

    def check(lengths, capacity):
        call = make_call(backend, lengths, capacity=capacity, page_size=16, rotary_dim=40)
        expected = results_of({**copy_of(call), "causal": True})
        caches = [call.pop("k_cache"), call.pop("v_cache")]
        caches = caches if storage == "apart" else torch.stack(caches)
        assert_same_bits((*step(caches, **call), *caches), expected)

    # The cache's key does not cover the lowering that hipattn adds.
    with torch.inference_mode(), torch._inductor.config.patch(fx_graph_cache=False):
        _, (code,) = run_and_get_code(check, (9, 300, 70, 1, 2), 336)
        with torch.compiler.set_stance("fail_on_recompile"):
            check((400, 0, 1, 2, 3, 4), 448)
    body = code[code.index("def call(") :].partition("return")[0]
    assert "_cache_append_attend" in body
    assert not re.search(r"empty_strided|clone|copy_|_fused", re.sub("#.*", "", body))


def test_a_compiled_decode_loop_with_a_number_for_the_lengths(one_of_each, fresh_compiler):
    compiled = torch.compile(with_kvcache, fullgraph=True, dynamic=True, backend="aot_eager")
    call = make_call(one_of_each, queries=1, new=1, rotary_dim=16)
    eager = copy_of(call)
    for length in (7, 8, 9):
        call["cache_seqlens"] = eager["cache_seqlens"] = length
        with torch.compiler.set_stance("default" if length == 7 else "fail_on_recompile"):
            assert_same_bits(results_of(call, compiled), results_of(eager))


def test_compilation_keeps_autocast_the_path_and_the_refusal_of_gradients(fresh_compiler):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(q, cache):
        with torch.autocast("cpu", BF16), hipattn.kernel_path("scalar"):
            return with_kvcache(q, cache[0], cache[1], q, 2 * q, cache_seqlens=0)

    q, cache = ones(1, 1, 1, 64, dtype=F32).requires_grad_(), 0 * ones(2, 1, 16, 1, 64)
    with pytest.raises(RuntimeError, match='forced path "scalar"'):
        step(q, cache)
    with hipattn.testing.emulate("gfx942"):
        out = step(q, cache)
    assert_same_bits(out, 2 * ones(1, 1, 1, 64))
    assert cache.sum((1, 2, 3, 4)).tolist() == [64, 128]
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.sum().backward()


@pytest.mark.parametrize("page_size", [None, 16])
def test_graph_capture(gpu, page_size):
    """Each replay sees the lengths, pages and tokens of its own step."""
    call = make_call(gpu, (1500, 14), queries=1, new=1, capacity=2048, page_size=page_size, rotary_dim=64)
    results_of(copy_of(call))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = results_of(call)
    for lengths in ([1500, 15], [1501, 16], [0, 2047]):
        call["cache_seqlens"].copy_(int32(lengths, gpu))
        for name in "qkv":
            call[name].normal_()
        if page_size:
            call["block_table"].copy_(call["block_table"].roll(1))
        expected = run_and_check(copy_of(call))
        graph.replay()
        assert_same_bits(results, expected)
