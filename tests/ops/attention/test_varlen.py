"""`flash_attn_varlen_func`, and the forms with q, k and v in one tensor."""

import itertools
import math

import pytest
import torch

import hipattn
from hipattn import flash_attn_varlen_func
from hipattn._testing import accuracy
from hipattn._testing.guard_pages import guarded
from hipattn.testing import emulated_targets
from tests.ops.attention.gradient_helpers import check_gradients, differentiate, incoming_for
from tests.ops.attention.helpers import assert_same_bits, int32

F16 = torch.float16


def starts(lengths, backend):
    return int32([0, *itertools.accumulate(lengths)], backend)


def make_packed(backend, lengths_q, lengths_k, size=64, value_size=64, dtype=F16):
    return {
        "q": backend.randn(sum(lengths_q), 4, size, dtype=dtype),
        "k": backend.randn(sum(lengths_k), 2, size, dtype=dtype),
        "v": backend.randn(sum(lengths_k), 2, value_size, dtype=dtype),
        "cu_seqlens_q": starts(lengths_q, backend),
        "cu_seqlens_k": starts(lengths_k, backend),
    }


def varlen(**call):
    return flash_attn_varlen_func(**call, max_seqlen_q=1, max_seqlen_k=1, return_lse=True)


def by_sequence(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    softmax_scale=None,
    window_size=(-1, -1),
    alibi_slopes=None,
    **options,
):
    """The reference, on one sequence at a time."""
    results = []
    bounds = (itertools.pairwise(offsets.tolist()) for offsets in (cu_seqlens_q, cu_seqlens_k))
    for index, (queries, keys) in enumerate(zip(*bounds, strict=True)):
        operands = q[None, slice(*queries)], k[None, slice(*keys)], v[None, slice(*keys)]
        own = {"window_left": window_size[0], "window_right": window_size[1], "first_sequence": index}
        if alibi_slopes is not None:
            own["alibi_slopes"] = alibi_slopes if alibi_slopes.dim() == 1 else alibi_slopes[index]
        results.append(accuracy.attention(*operands, scale=softmax_scale, **own, **options))
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs, 1)[0], torch.cat(lses, 2)[0]


def check_varlen(call):
    return check_gradients(call, incoming_for(call, with_lse=True), function=varlen, reference=by_sequence)


@pytest.mark.core
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("lengths_q", "lengths_k"),
    [
        ([70], [150]),
        ([0, 0, 33, 1, 0, 64, 5, 130, 0], [4, 0, 65, 129, 7, 64, 0, 9, 0]),
        ([1] * 12, list(range(12))),
        ([3, 4], [0, 0]),
        ([0, 0], [3, 4]),
    ],
    ids=["one", "ragged", "decode", "no keys", "no queries"],
)
def test_lengths(backend, lengths_q, lengths_k, causal):
    check_varlen({**make_packed(backend, lengths_q, lengths_k), "causal": causal})


@pytest.mark.parametrize(("size", "value_size"), [(128, 128), (59, 7), (192, 128), (512, 512)])
@pytest.mark.parametrize("causal", [False, True])
def test_enough_work_to_fill_the_device(gpu, size, value_size, causal):
    lengths = [2500, 0, 1, 1700, 128, 3000]
    check_varlen({**make_packed(gpu, lengths, lengths, size, value_size, torch.bfloat16), "causal": causal})


@pytest.mark.parametrize("backend", ["gfx1151"], indirect=True)
def test_the_kernel_with_taller_tiles(backend):
    """This target has so few compute units that a small call fills them."""
    call = {**make_packed(backend, [900, 0, 333], [100, 5, 150]), "window_size": (70, 900)}
    few = make_packed(backend, [9], [9])
    assert hipattn.explain(varlen, **call).kernel != hipattn.explain(varlen, **few).kernel
    check_varlen(call)


def test_split_kv(one_of_each):
    check_varlen(make_packed(one_of_each, [1, 2], [900, 3]))


def test_a_query_with_no_key_has_zeros(backend):
    result = check_varlen(make_packed(backend, [1, 1], [0, 3]))
    assert not result["out"][0].any()
    assert not result["q"][0].any()
    assert (result["lse"][:, 0] == -math.inf).all()


def test_no_sequences(one_of_each):
    call = make_packed(one_of_each, [], [])
    result = differentiate(varlen, call, incoming_for(call))
    assert [result[name].shape for name in ("out", "lse", "k")] == [(0, 4, 64), (4, 0), (0, 2, 64)]


def all_options(backend, sequences):
    return {
        "dropout_p": 0.3,
        "softmax_scale": 0.2,
        "window_size": (20, 3),
        "softcap": 1.5,
        "alibi_slopes": backend.randn(sequences, 4).abs() / 8,
        "sinks": backend.randn(4),
    }


@pytest.mark.parametrize(
    "name", ["dropout_p", "softmax_scale", "window_size", "softcap", "alibi_slopes", "sinks"]
)
def test_each_option(one_of_each, name):
    check_varlen(
        {**make_packed(one_of_each, [9, 0, 70], [40, 3, 66]), name: all_options(one_of_each, 3)[name]}
    )


def test_all_options_together(backend):
    check_varlen({**make_packed(backend, [9, 0, 70, 4], [40, 3, 66, 0]), **all_options(backend, 4)})


def test_tokens_outside_every_sequence_have_no_effect(backend):
    call = {**make_packed(backend, [9, 70], [40, 66]), "alibi_slopes": backend.randn(4).abs()}
    (grad_out,) = incoming_for(call)

    def padded(tensor, filler):
        return torch.nn.functional.pad(tensor, (0, 0, 0, 0, 5, 70), value=filler)

    inner = differentiate(varlen, call, [grad_out])
    call |= {name: padded(call[name], math.nan) for name in "qkv"}
    call |= {name: call[name] + 5 for name in ("cu_seqlens_q", "cu_seqlens_k")}
    result = differentiate(varlen, call, [padded(grad_out, math.nan)])
    for name in ("out", "q", "k", "v"):
        torch.testing.assert_close(result[name], padded(inner[name], 0), rtol=1e-3, atol=1e-3)
        assert not result[name][:5].any()
        assert not result[name][-70:].any()
    assert (result["lse"][:, -70:] == -math.inf).all()


@pytest.mark.parametrize(
    ("name", "offsets", "spoilt"),
    [
        ("cu_seqlens_q", [-(2**31), 9, 79, 84], [0]),
        ("cu_seqlens_q", [0, 9, 79, 85], [2]),
        ("cu_seqlens_k", [-1, 40, 43, 2**31 - 1], [0, 2]),
        ("cu_seqlens_q", [0, 79, 9, 84], [0, 1, 2]),
        ("cu_seqlens_k", [0, 40, 0, 0], [0, 1, 2]),
    ],
)
def test_bad_offsets_give_nan_and_leave_the_other_sequences_right(one_of_each, name, offsets, spoilt):
    lengths = {"q": [9, 70, 5], "k": [40, 3, 66]}
    call = make_packed(one_of_each, *lengths.values()) | {"causal": True}
    incoming = incoming_for(call)
    expected = differentiate(varlen, call, incoming)
    for result, tensor in expected.items():
        parts = tensor.split(lengths["k" if result in "kv" else "q"], dim=int(result == "lse"))
        for sequence in spoilt:
            parts[sequence].fill_(math.nan)
    results = differentiate(varlen, call | {name: int32(offsets, one_of_each)}, incoming)
    torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)


def test_an_offset_that_falls_is_found_among_many(one_of_each):
    call = make_packed(one_of_each, [1] + [0] * 299, [2] + [0] * 299)
    call["cu_seqlens_q"][-1] = 0
    assert all(result.isnan().all() for result in varlen(**call))


@pytest.mark.parametrize("side", ["end", "start"])
@pytest.mark.parametrize("backend", emulated_targets(), indirect=True)
def test_no_offsets_lead_outside_a_tensor(backend, side):
    """The emulator raises on a memory fault."""
    call = {**make_packed(backend, [40], [70]), **all_options(backend, 3)}
    incoming = [guarded(x, side) for x in incoming_for(call, with_lse=True)]
    choices = torch.tensor([-(2**31), -1, 0, 1, 39, 40, 69, 70, 71, 2**31 - 1], dtype=torch.int32)
    for _ in range(4):
        call |= {name: choices[torch.randint(10, (4,))] for name in ("cu_seqlens_q", "cu_seqlens_k")}
        placed = {name: guarded(x, side) if torch.is_tensor(x) else x for name, x in call.items()}
        with torch.autograd.graph.saved_tensors_hooks(lambda x: guarded(x, side), lambda x: x):
            assert differentiate(varlen, placed, incoming)["k"].shape == call["k"].shape


def paged(call, page_size, backend):
    """The same call, with its keys in shuffled pages that are NaN elsewhere."""
    bounds = list(itertools.pairwise(call["cu_seqlens_k"].tolist()))
    columns = max(end - first for first, end in bounds) // page_size + 1
    table = torch.randperm(len(bounds) * columns, device=backend.device).view(-1, columns)
    result = {**call, "block_table": table.int()}
    for name in "kv":
        rows = call[name].new_full((len(bounds), columns * page_size, *call[name].shape[1:]), math.nan)
        for row, (first, end) in zip(rows, bounds, strict=True):
            row[: end - first] = call[name][first:end]
        result[name] = rows.view(-1, page_size, *rows.shape[2:])[table.flatten().argsort()]
    return result


@pytest.mark.parametrize("page_size", [16, 48])
def test_a_paged_cache(backend, page_size):
    call = make_packed(backend, [9, 0, 70, 1, 2], [40, 3, 96, 200, 0])
    call |= {"causal": True, "alibi_slopes": backend.randn(5, 4).abs() / 8}
    out, lse = varlen(**paged(call, page_size, backend))
    (exact, exact_lse), (baseline, _) = (by_sequence(**call, dtype=dtype) for dtype in (torch.float64, F16))
    assert accuracy.largest_error(out, exact) <= 2 * accuracy.torch_error(baseline, exact)
    torch.testing.assert_close(lse.double(), exact_lse, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("entry", "page", "length"),
    [(0, -1, 40), (2, 6, 40), (1, 2**31 - 1, 40), (0, 0, 49), (0, 0, -1)],
)
def test_a_bad_page_or_length_gives_its_sequence_nan(backend, entry, page, length):
    """Causality hides the last page from the first queries, which must be NaN too."""
    call = paged(make_packed(backend, [5, 39], [32, 40]), 16, backend) | {"causal": True}
    good_out, good_lse = varlen(**call)
    call["block_table"][1, entry] = page
    call["cu_seqlens_k"][2] = 32 + length
    out, lse = varlen(**call)
    assert_same_bits((out[:5], lse[:, :5]), (good_out[:5], good_lse[:, :5]))
    assert out[5:].isnan().all()
    assert lse[:, 5:].isnan().all()


@pytest.mark.parametrize("dropout_p", [0, 0.25])
def test_pages_before_the_window_have_no_effect(backend, dropout_p):
    call = paged(make_packed(backend, [3, 1], [100, 128]), 16, backend)
    call |= {"window_size": (79, 0), "dropout_p": dropout_p}
    torch.manual_seed(1)
    expected = varlen(**call)
    for name in "kv":
        call[name][call["block_table"][0, 1], :2] = math.nan
    call["block_table"][0, 0] = call["block_table"][1, :3] = -1
    torch.manual_seed(1)
    assert_same_bits(varlen(**call), expected)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_paged_cache_refuses_only_the_backward_pass(one_of_each, compiled):
    call = paged(make_packed(one_of_each, [3], [20]), 16, one_of_each)
    expected = varlen(**call)
    function = torch.compile(varlen, backend="aot_eager", fullgraph=True) if compiled else varlen
    for name in "qkv":
        out, lse = function(**{**call, name: call[name].detach().requires_grad_()})
        assert_same_bits((out, lse), expected)
        with pytest.raises(NotImplementedError, match="block_table has no backward pass"):
            out.sum().backward()


def zeros(*size, dtype=torch.int32):
    return torch.zeros(size, dtype=dtype)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (
            {"q": zeros(1, 7, 4, 64, dtype=F16)},
            r"q must be \[tokens, heads, head size\], but has shape \[1, 7,",
        ),
        ({"cu_seqlens_q": zeros(3, dtype=torch.int64)}, "cu_seqlens_q must be int32, but is int64"),
        ({"cu_seqlens_q": zeros(0)}, r"cu_seqlens_q must have shape \[sequences \+ 1\], but has \[0\]"),
        (
            {"cu_seqlens_k": zeros(4)},
            r"cu_seqlens_k must have the shape of cu_seqlens_q, \[3\], but has \[4\]",
        ),
        ({"alibi_slopes": zeros(3, 4, dtype=torch.float32)}, r"alibi_slopes .* \[2, 4\], but has \[3, 4\]"),
        ({"block_table": zeros(3, 1)}, "block_table must have a row for each of the 2 sequences"),
        ({"block_table": zeros(2, 1)}, r"k must be \[pages, page size,"),
        ({"dropout_p": -0.1}, "dropout_p must be from 0 to 1"),
    ],
)
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_bad_arguments_are_named(backend, bad, message):
    with pytest.raises(ValueError, match=message):
        varlen(**make_packed(backend, [3, 4], [5, 6]) | bad)


def test_the_packed_forms_pass_every_argument(one_of_each):
    qkv = one_of_each.randn(2, 9, 3, 4, 64, dtype=F16).requires_grad_()
    tokens, offsets = qkv.flatten(0, 1), starts([9, 9], one_of_each)
    options = {**all_options(one_of_each, 2), "causal": True, "return_lse": True}
    results = []
    for function, *arguments in [
        (hipattn.flash_attn_func, *qkv.unbind(2)),
        (hipattn.flash_attn_qkvpacked_func, qkv),
        (hipattn.flash_attn_kvpacked_func, qkv[:, :, 0], qkv[:, :, 1:]),
        (hipattn.flash_attn_varlen_qkvpacked_func, tokens, offsets, 9),
        (hipattn.flash_attn_varlen_kvpacked_func, tokens[:, 0], tokens[:, 1:], offsets, offsets, 9, 9),
    ]:
        torch.manual_seed(1)
        out, lse = function(*arguments, **options)
        lse = lse if lse.dim() == 3 else lse.view(4, 2, 9).transpose(0, 1)
        results.append((out.view(2, 9, 4, 64), lse, *torch.autograd.grad(out, qkv, out.detach())))
    assert_same_bits(results[1:], results[:1] * 4)


def test_the_packed_forms_refuse_other_shapes():
    with pytest.raises(
        ValueError, match=r"qkv must be \[batch, length, 3, heads, head size\], but has shape"
    ):
        hipattn.flash_attn_qkvpacked_func(torch.ones(2, 5, 2, 4, 8))
    with pytest.raises(ValueError, match=r"kv must be \[tokens, 2, heads, head size\], but has shape"):
        hipattn.flash_attn_varlen_kvpacked_func(
            torch.ones(5, 4, 8), torch.ones(1, 5, 2, 4, 8), None, None, 5, 5
        )


def test_opcheck(one_of_each):
    q, k, v, *offsets = make_packed(one_of_each, [3, 0, 9], [5, 2, 9], value_size=40).values()
    sinks, slopes = one_of_each.randn(4).requires_grad_(), one_of_each.randn(3, 4)
    operands = (x.requires_grad_() for x in (q, k, v))
    options = {"causal": True, "window_left": 5, "softcap": 2.0, "alibi_slopes": slopes, "sinks": sinks}
    op = torch.ops.hipattn._flash_attn_varlen.default
    assert torch.Tag.needs_fixed_stride_order in op.tags
    torch.library.opcheck(op, (*operands, *offsets), options)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", ["gfx942", "gpu"], indirect=True)
def test_compiles_once_and_follows_autocast_and_a_forced_path(backend):
    compiled = torch.compile(varlen, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True), hipattn.kernel_path("scalar"):
        for lengths in ([9, 0, 70, 3], [5, 6, 7, 8, 9, 10]):
            call = make_packed(backend, lengths, lengths[::-1], dtype=torch.float32)
            incoming = incoming_for(call)
            with torch.autocast(backend.device.type, F16):
                assert_same_bits(
                    differentiate(compiled, call, incoming), differentiate(varlen, call, incoming)
                )
                plan = hipattn.explain(differentiate, compiled, call, incoming)
            assert plan.kernel.startswith("AttentionForward<f16, scalar")


def test_a_replayed_graph_sees_new_offsets(gpu):
    call = {**make_packed(gpu, [300, 5, 0], [200, 70, 9]), "causal": True}
    incoming = incoming_for(call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = differentiate(varlen, call, incoming)
    call["cu_seqlens_q"].copy_(starts([1, 4, 300], gpu))
    call["cu_seqlens_k"].copy_(starts([0, 9, 270], gpu))
    graph.replay()
    assert_same_bits(captured, check_gradients(call, incoming, function=varlen, reference=by_sequence))
