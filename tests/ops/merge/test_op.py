"""The merge as a torch op: `out=`, errors, compilation and transforms."""

import re

import pytest
import torch

import hipattn
from hipattn import merge_attention
from tests import PROJECT
from tests.ops.merge.helpers import BF16, F16, F32, F64, assert_merged, assert_same, make_parts

NAMES = ("out_a", "lse_a", "out_b", "lse_b")


def zeros(*size, dtype=BF16, device="cpu"):
    return torch.zeros(size, dtype=dtype, device=device)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"out_a": zeros(2, 5, 3, 8, dtype=torch.int32)}, "out_a must be float16, .* but is int32"),
        ({"out_b": zeros(2, 5, 3, 8, dtype=torch.float8_e4m3fn)}, "out_b must be float16, .* float8_e4m3fn"),
        ({"out_a": zeros(5, 8)}, r"out_a must be \[batch, .* or \[tokens, .* shape \[5, 8\]"),
        ({"out_b": zeros(1, 5, 3, 8)}, r"out_b must have out_a's shape, \[2, 5, 3, 8\], but has \[1, 5"),
        ({"lse_a": zeros(2, 3, 5)}, "lse_a must be float32, but is bfloat16"),
        ({"lse_b": zeros(2, 3, 5, dtype=F64)}, "lse_b must be float32, but is float64"),
        ({"out_b": zeros(2, 5, 3, 8, dtype=F64)}, "lse_b must have out_b's type, float64, but is float32"),
        (
            {"lse_b": zeros(2, 5, 3, dtype=F32)},
            r"lse_b must have shape \[batch, heads, queries\] = \[2, 3, 5\]",
        ),
        ({"out_a": zeros(5, 3, 8), "out_b": zeros(5, 3, 8)}, r"lse_a must have shape \[heads, tokens\]"),
        ({"out": zeros(2, 5, 3, 8, dtype=F16)}, "out must have the result's type, bfloat16, but is float16"),
        ({"out": zeros(2, 5, 3, 9)}, "out must have out_a's shape"),
        ({"out": zeros(2, 5, 3, 8, device="meta")}, "out must be on out_a's device"),
    ],
)
def test_bad_arguments_are_named(change, message):
    parts = dict(zip(NAMES, [zeros(2, 5, 3, 8), zeros(2, 3, 5, dtype=F32)] * 2, strict=True))
    with pytest.raises(ValueError, match=message):
        merge_attention(**{**parts, **change})


def test_too_many_rows_are_refused_before_anything_is_allocated(one_of_each):
    out, lse = one_of_each.randn(1).expand(2**16, 2**15, 2**10), one_of_each.randn(1).expand(2**15, 2**16)
    with pytest.raises(ValueError, match="the number of rows is 2147483648"):
        merge_attention(out, lse, out, lse)


@pytest.mark.core
@pytest.mark.parametrize("shape", [(2, 5, 3, 24), (5, 3, 21)], ids=str)
def test_out_may_be_fresh_or_either_part(backend, shape):
    parts = make_parts(backend, shape)
    expected = merge_attention(*parts)
    for index in (None, 0, 2):
        given = [x.mT.contiguous().mT if place == 2 else x.clone() for place, x in enumerate(parts)]
        out = backend.randn(*shape, 2, dtype=BF16)[..., 1] if index is None else given[index]
        results = merge_attention(*given, out=out)
        assert results[0] is out
        assert_same(results, expected)
        assert_same(*([x for place, x in enumerate(each) if place != index] for each in (given, parts)))


def test_a_float32_sum_takes_narrower_parts_in_place(one_of_each):
    parts = make_parts(one_of_each, dtype=F32, dtype_b=BF16)
    total = parts[0].clone()
    assert_merged(merge_attention(total, *parts[1:], out=total), parts)
    with pytest.raises(ValueError, match="out must have the result's type, float32, but is bfloat16"):
        merge_attention(*parts, out=parts[2])


def test_any_other_overlap_is_refused_and_changes_nothing(one_of_each):
    memory = one_of_each.randn(6, 4, 4)
    parts = dict(zip(NAMES, make_parts(one_of_each, (4, 4, 4), F32), strict=True))
    before, out = memory.clone(), memory[:4]
    for name, shared in [
        ("out_a", memory[1:5]),
        ("out_b", out.transpose(0, 1)),
        ("out_a", memory[:1].expand(4, 4, 4)),
        ("out_b", memory.view(F16)[:4, :, :4]),
        ("lse_a", memory[3]),
        ("lse_b", memory[0]),
    ]:
        with pytest.raises(ValueError, match=f"^{name} shares memory with out, which is written"):
            merge_attention(**{**parts, name: shared}, out=out)
    with pytest.raises(ValueError, match="out is written, so its elements can't share memory"):
        merge_attention(**parts, out=memory[:1].expand(4, 4, 4))
    assert_same(memory, before)


def test_views_that_only_interleave_are_taken(one_of_each):
    out_a, out_b, out = one_of_each.randn(5, 3, 3, 8).unbind(2)
    parts = out_a, one_of_each.randn(3, 5), out_b, one_of_each.randn(3, 5)
    assert_merged(merge_attention(*parts, out=out), parts)


def test_out_leaves_a_lazy_clone_alone(one_of_each):
    parts = make_parts(one_of_each)
    before = parts[0].clone()
    assert_merged(merge_attention(*parts, out=parts[0]._lazy_clone()), parts)
    assert_same(parts[0], before)


@pytest.mark.parametrize("name", [*NAMES, "out"])
def test_out_is_refused_where_a_gradient_is_needed(one_of_each, name):
    parts = make_parts(one_of_each)
    call = dict(zip(NAMES, parts, strict=True), out=torch.zeros_like(parts[0]))
    call[name].requires_grad_()
    with pytest.raises(ValueError, match=f"out= has no gradient, but {name} requires grad"):
        merge_attention(**call)
    assert not call["out"].any()
    with torch.no_grad():
        assert_merged(merge_attention(**call), parts)


def test_autograd_notices_that_a_saved_tensor_was_written(one_of_each):
    parts, factor = make_parts(one_of_each), one_of_each.randn(1).requires_grad_()
    loss = (parts[0] * factor).sum()
    merge_attention(*parts, out=parts[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_opcheck(one_of_each):
    parts = make_parts(one_of_each)
    torch.library.opcheck(torch.ops.hipattn._merge_parts_into.default, (*parts, parts[0].clone(), "auto"))
    torch.library.opcheck(
        torch.ops.hipattn._merge_parts.default, (*(x.requires_grad_() for x in parts), "auto")
    )


def write_three_ways(sums, lse_a, out_b, lse_b):
    """Into a slice of an input, into a part that is such a slice, and into a part that the graph made."""
    _, first = merge_attention(sums[0], lse_a, out_b, lse_b, out=sums[2])
    part = sums[1]
    _, second = merge_attention(part, first, out_b, lse_b, out=part)
    doubled = out_b * 2
    return merge_attention(sums[2], second, doubled, lse_b, out=doubled)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("dynamic", [False, True])
def test_out_compiles(one_of_each, dynamic):
    compiled = torch.compile(write_three_ways, fullgraph=True, dynamic=dynamic)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (5, 7 if dynamic else 5):
            _, *rest = make_parts(one_of_each, (tokens, 4, 8))
            sums = one_of_each.randn(3, tokens, 4, 8, dtype=BF16)
            copy = sums.clone()
            assert_same(compiled(sums, *rest), write_three_ways(copy, *rest))
            assert_same(sums, copy)


@pytest.mark.usefixtures("fresh_compiler")
def test_it_trains_in_a_compiled_graph(one_of_each):
    leaves = [x.requires_grad_() for x in make_parts(one_of_each, dtype=F32)]
    incoming = make_parts(one_of_each, dtype=F32)[:2]
    compiled = torch.compile(merge_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(
        *(torch.autograd.grad(each(*leaves), leaves, incoming) for each in (compiled, merge_attention))
    )


def test_a_replayed_graph_merges_in_place_again(gpu):
    total, *rest = make_parts(gpu)
    expected = merge_attention(merge_attention(total, *rest)[0], *rest)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = merge_attention(total, *rest, out=total)
    graph.replay()
    graph.replay()
    assert_same(results, expected)


def test_vmap_of_grad_gives_each_entry_its_gradient(one_of_each):
    def loss(*parts):
        return sum(x.square().sum() for x in merge_attention(*parts))

    parts = make_parts(one_of_each, dtype=F32)
    gradient = torch.func.grad(loss, argnums=(0, 1, 2, 3))
    torch.testing.assert_close(torch.vmap(gradient)(*parts), gradient(*parts))


@pytest.mark.parametrize("backend", ["gfx942", "gfx1030", "gpu"], indirect=True)
@pytest.mark.parametrize("path", ["auto", "portable", "matrix", "scalar", "rocwmma"])
def test_every_path_runs_the_one_kernel(backend, path):
    parts = make_parts(backend)
    before = parts[0].clone()
    with hipattn.kernel_path(path):
        plan = hipattn.explain(merge_attention, *parts, out=parts[0])
    assert (plan.op, plan.path, plan.kernel) == (
        "merge_attention",
        "scalar",
        "MergeParts<bf16, scalar, 0, 0>",
    )
    assert (len(plan.launches), plan.workspace_bytes) == (1, 0)
    assert_same(parts[0], before)


def test_the_example_in_the_manual_runs():
    (example,) = re.findall(
        r"```python\n(import .*?)```", (PROJECT / "docs/reference/merge.md").read_text(), re.DOTALL
    )
    names = {}
    exec(example, names)
    torch.testing.assert_close(names["out"], hipattn.flash_attn_func(*(names[name] for name in "qkv")))
