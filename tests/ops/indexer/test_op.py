"""The indexer as a torch op: errors, fake tensors, compilation, autocast and gradients."""

import itertools
import re

import pytest
import torch

import hipattn
from tests import PROJECT
from tests.ops.indexer.helpers import BF16, F16, F32, FN, assert_same, int32, make_inputs, pack, paginate

op = torch.ops.hipattn.indexer_scores


def zeros(*size, dtype=BF16, device="cpu"):
    return torch.zeros(size, dtype=dtype, device=device)


def test_the_op_takes_its_options_by_position(one_of_each):
    inputs = make_inputs(one_of_each)
    options = {
        "scale": 0.5,
        "causal": True,
        "pos0": 90,
        "ratio": 2,
        "k_start": int32([[1, 2, 3]] * 2, one_of_each),
    }
    assert_same(op(*inputs, *options.values()), hipattn.indexer_scores(*inputs, **options))


@pytest.mark.core
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": zeros(2, 3, 4, 8, dtype=torch.int8)}, "q must be float16, .* but is int8"),
        ({"q": zeros(3, 8)}, r"q must be \[batch, tokens, heads, head size\], but has shape \[3, 8\]"),
        ({"q": zeros(2, 3, 4, 257)}, "head size 257, but at most 256"),
        ({"k": zeros(2, 5, 8, dtype=F16)}, "k must be bfloat16, but is float16"),
        ({"k": zeros(2, 5, 8, dtype=FN)}, "k must be bfloat16, but is float8_e4m3fn"),
        ({"k": zeros(1, 5, 8)}, r"k must have shape .* = \[2, 5, 8\], but has \[1, 5, 8\]"),
        ({"k": zeros(5, 8)}, r"k must be \[batch, keys, head size\]"),
        ({"k": zeros(2, 5, 8, device="meta")}, "k must be on q's device"),
        ({"weights": zeros(2, 3, 5)}, r"weights must have shape .* = \[2, 3, 4\]"),
        ({"weights": zeros(2, 3, 4, dtype=torch.float64)}, "weights must be float32, .* but is float64"),
        ({"k_scale": zeros(2, 5)}, "k_scale must be float32, but is bfloat16"),
        ({"k_start": zeros(2, 3, dtype=torch.int64)}, "k_start must be int32, but is int64"),
        ({"k_end": zeros(2, dtype=torch.int32)}, r"k_end must have shape \[batch, tokens\]"),
        ({"ratio": 0, "causal": True}, "ratio must be at least 1, but is 0"),
        ({"scale": float("nan")}, "scale must be finite"),
        ({"topk": -1}, "topk must not be negative, but is -1"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {"q": zeros(2, 3, 4, 8), "k": zeros(2, 5, 8), "weights": zeros(2, 3, 4), **change}
    with pytest.raises(ValueError, match=message):
        (hipattn.indexer_topk if "topk" in change else hipattn.indexer_scores)(**arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": zeros(2, 3, 4, 8)}, "q must be fp8 to go with a packed k_cache"),
        ({"k_cache": zeros(6, 4, 1, 12)}, "k_cache must be uint8, .* but is bfloat16"),
        (
            {"k_cache": zeros(6, 4, 1, 8, dtype=FN)},
            r"k_cache must be \[pages, page size, 1, head size \+ 4\]",
        ),
        ({"k_cache": zeros(6, 4, 2, 12, dtype=FN)}, r"with the head size 8, but has shape \[6, 4, 2, 12\]"),
        ({"k_cache": zeros(6, 4, 12, dtype=torch.uint8)}, "a uint8 k_cache must be packed"),
        ({"k_cache": zeros(6, 4, 9, dtype=FN)}, r"k_cache must have shape .* = \[6, 4, 8\]"),
        ({"k_scale": zeros(6, 4, dtype=F32)}, "k_scale must be None"),
        ({"block_table": zeros(3, 2, dtype=torch.int32)}, "block_table must have shape"),
        ({"seqlens_k": zeros(2, 1, dtype=torch.int32)}, r"seqlens_k must have shape \[batch, tokens\]"),
        ({"seqlens_k": zeros(2, dtype=torch.int64)}, "seqlens_k must be int32"),
        ({"max_keys": -1}, "max_keys must not be negative"),
    ],
)
def test_bad_paged_arguments_are_named(change, message):
    arguments = {
        "q": zeros(2, 3, 4, 8, dtype=FN),
        "k_cache": zeros(6, 4, 1, 12, dtype=torch.uint8),
        "weights": zeros(2, 3, 4),
        "block_table": zeros(2, 3, dtype=torch.int32),
        "seqlens_k": zeros(2, dtype=torch.int32),
    }
    with pytest.raises(ValueError, match=message):
        hipattn.paged_indexer_scores(**{**arguments, **change})


@pytest.mark.parametrize(
    ("target", "dtype", "path", "reason"),
    [
        ("gfx1030", BF16, "matrix", "no matrix units"),
        ("gfx1201", F32, "matrix", "round_to_half"),
        ("gfx942", BF16, "rocwmma", "no rocWMMA kernel"),
    ],
)
def test_a_forced_path_that_cannot_be_taken_says_why(target, dtype, path, reason):
    inputs = zeros(1, 2, 8, dtype=dtype), zeros(3, 8, dtype=dtype), zeros(1, 2)
    with hipattn.testing.emulate(target):
        assert reason in hipattn.explain(hipattn.indexer_scores, *inputs).passed_over[path]
        with hipattn.kernel_path(path), pytest.raises(RuntimeError, match=reason):
            hipattn.indexer_topk(*inputs, 2)


def test_explain_names_the_op_alike_on_every_back_end(one_of_each):
    inputs = make_inputs(one_of_each)
    assert hipattn.explain(hipattn.indexer_scores, *inputs).op == "indexer_scores"
    assert hipattn.explain(hipattn.indexer_topk, *inputs, 2).op == "indexer_topk"


@pytest.mark.parametrize("name", ["k", "weights", "k_start", "k_end", "k_scale"])
def test_a_batch_dimension_that_q_lacks_is_reported_as_given(name):
    bound = zeros(3, dtype=torch.int32)
    arguments = {"k": zeros(5, 8), "weights": zeros(3, 4), "k_scale": zeros(5, dtype=F32)}
    arguments.update(k_start=bound, k_end=bound)
    arguments[name] = arguments[name][None]
    shape = re.escape(str(list(arguments[name].shape)))
    with pytest.raises(ValueError, match=f"^{name} must be .* q has no batch dimension, .* shape {shape}"):
        hipattn.indexer_scores(zeros(3, 4, 8), **arguments)


def test_autocast_does_not_reach_inside_the_private_op(one_of_each):
    """An exported graph calls it directly."""
    inputs = make_inputs(one_of_each, dtype=F32)
    options = (
        1.0,
        False,
        0,
        1,
        None,
        None,
        None,
        False,
        False,
        None,
        None,
        0,
        None,
        None,
        True,
        False,
        "auto",
    )
    with torch.autocast(one_of_each.device.type, BF16):
        scores = torch.ops.hipattn._indexer_scores(*inputs, *options)
    assert_same(scores, hipattn.indexer_scores(*inputs))


def test_opcheck(one_of_each):
    q, k, weights = make_inputs(one_of_each)
    options = {"causal": True, "pos0": 60, "k_end": int32([[9, 70, 0]] * 2, one_of_each)}
    torch.library.opcheck(op.default, (q.transpose(0, 1).contiguous().transpose(0, 1), k, weights), options)
    dense = (q, k, weights, 1.0, True, 60, 1, None, None, None, False, False, None, None, 0, None)
    torch.library.opcheck(torch.ops.hipattn._indexer_scores.default, (*dense, 5, False, False, "auto"))
    for name in ("indexer_scores", "_indexer_scores", "_paged_indexer"):
        assert torch.Tag.needs_fixed_stride_order in getattr(torch.ops.hipattn, name).default.tags


def score_and_select(q, k, weights, pos0):
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    scores = hipattn.indexer_scores(q, k, weights, causal=True, pos0=pos0, ratio=4)
    lists = hipattn.indexer_topk(q[0], k[0], weights[0], 8, sorted=False, causal=True, pos0=pos0, ratio=4)
    return scores * 2, lists


@pytest.mark.usefixtures("fresh_compiler")
def test_compiles_once_for_every_pos0(one_of_each):
    compiled = torch.compile(score_and_select, fullgraph=True, dynamic=True)
    with torch.inference_mode(), torch._dynamo.config.patch(error_on_recompile=True):
        for tokens, keys, pos0 in [(3, 70, 100), (9, 41, 17), (4, 33, 0)]:
            inputs = make_inputs(one_of_each, tokens, keys)
            assert_same(compiled(*inputs, pos0), score_and_select(*inputs, pos0))


@pytest.mark.usefixtures("fresh_compiler")
def test_compiles_once_for_a_topk_that_follows_the_keys(one_of_each):
    def select(q, k, weights):
        return hipattn.indexer_topk(q, k, weights, min(2048, k.size(1)))

    compiled = torch.compile(select, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for keys in (70, 41):
            inputs = make_inputs(one_of_each, 3, keys)
            assert_same(compiled(*inputs), select(*inputs))


@pytest.mark.usefixtures("fresh_compiler")
def test_paged_decode_compiles(one_of_each):
    compiled = torch.compile(hipattn.paged_indexer_scores, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, keys in [(3, 48), (4, 96)]:
            q, k, weights = make_inputs(one_of_each, 2, keys, batch=batch, dtype=FN)
            *pages, table = paginate(k, one_of_each.randn(batch, keys), 8)
            inputs = q, pack(*pages), weights, table, int32([keys - 5] * batch, one_of_each)
            assert_same(compiled(*inputs), hipattn.paged_indexer_scores(*inputs))


def test_autocast_lowers_q_and_k_but_not_the_weights_or_fp8(one_of_each):
    q, k, weights = make_inputs(one_of_each, dtype=F32)
    fp8 = q.to(FN), k.to(FN), weights
    with torch.autocast(one_of_each.device.type, BF16):
        lowered, plan = hipattn.indexer_scores(q, k, weights), hipattn.explain(hipattn.indexer_scores, *fp8)
    assert_same(lowered, hipattn.indexer_scores(q.bfloat16(), k.bfloat16(), weights))
    assert plan == hipattn.explain(hipattn.indexer_scores, *fp8)


@pytest.mark.parametrize(("page", "count"), [("guide/deepseek.md", 3), ("reference/indexer.md", 1)])
def test_the_examples_in_the_manual_run(page, count):
    blocks = re.findall(r"```python\n(.*?)```", (PROJECT / "docs" / page).read_text(), re.DOTALL)
    examples = list(itertools.dropwhile(lambda block: not block.startswith("import"), blocks))
    assert len(examples) == count
    exec("\n".join(examples), {})
