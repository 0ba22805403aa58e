"""The indexer at full size, and in graphs."""

import pytest
import torch

import hipattn
from tests.ops.indexer.helpers import (
    BF16,
    F16,
    F32,
    FN,
    FNUZ,
    assert_same,
    assert_scores,
    expected_scores,
    int32,
    make_inputs,
    pack,
    paginate,
    run_and_check,
    usual_share,
    visible_keys,
)


@pytest.fixture(params=[False, True], ids=["default", "fast-accum"])
def use_fast_accum(request):
    """With it, fp8 takes Hopper's own kernel there."""
    if request.param and request.node.callspec.params.get("dtype", FN) != FN:
        pytest.skip("only fp8 has such units")
    return request.param


@pytest.mark.parametrize("path", ["matrix", "scalar", "rocwmma"])
def test_every_kernel(gpu, path, use_fast_accum):
    if "no rocWMMA" in hipattn.explain(hipattn.indexer_scores, *make_inputs(gpu)).passed_over.get(path, ""):
        pytest.skip("this build has no rocWMMA kernel for the GPU")
    for dtype in (F16, BF16, F32, FN, FNUZ):
        for head_size in (64, 128, 131, 256):
            inputs = make_inputs(gpu, 70, 700, 40, head_size, dtype=dtype)
            with hipattn.kernel_path(path):
                share = 2e-3 if dtype == F32 else usual_share(inputs[0], use_fast_accum)
                run_and_check(
                    *inputs,
                    share=share,
                    causal=True,
                    pos0=500,
                    round_to_half=True,
                    use_fast_accum=use_fast_accum,
                )


@pytest.mark.parametrize("dtype", [F16, BF16, F32, FN], ids=str)
@pytest.mark.parametrize(("heads", "head_size"), [(64, 128), (130, 72), (33, 59)])
def test_small_integers_give_exact_scores(gpu, dtype, heads, head_size, use_fast_accum):
    q, k, weights = (x.round() for x in make_inputs(gpu, 70, 1500, heads, head_size, dtype=F32))
    options = {"round_to_half": True, "use_fast_accum": use_fast_accum}
    run_and_check(q.to(dtype), k.to(dtype), weights, share=0, causal=True, pos0=1460, **options)


def test_a_chunk_at_128k_is_right_and_repeats(gpu):
    q, k, weights = make_inputs(gpu, 2048, 33280, 64, batch=1)
    options = {"causal": True, "ratio": 4}
    scores = hipattn.indexer_scores(q, k, weights, pos0=131072, **options)
    assert_same(hipattn.indexer_scores(q, k, weights, pos0=131072, **options), scores)
    for first in (0, 1003, 2032):
        rows = slice(first, first + 16)
        assert_scores(
            scores[:, rows], expected_scores(q[:, rows], k, weights[:, rows], pos0=131072 + first, **options)
        )


@pytest.mark.parametrize("dtype", [BF16, FN], ids=str)
def test_outputs_past_2_gib(gpu, dtype, use_fast_accum):
    q, k, weights = make_inputs(gpu, 513, 2**20, 2, 16, batch=1, dtype=dtype)
    scores = hipattn.indexer_scores(q, k, weights, use_fast_accum=use_fast_accum)
    expected = expected_scores(q[:, ::128], k, weights[:, ::128])
    assert_scores(scores[:, ::128], expected, usual_share(q, use_fast_accum) if dtype == FN else 1e-5)


@pytest.mark.parametrize("paged", [False, True])
def test_keys_past_4_gib(gpu, paged, use_fast_accum):
    keys, tail = 2**25 + 1024, 2048
    q, last, weights = make_inputs(gpu, 1, tail, 64, batch=1, dtype=FN)
    k = torch.empty(1, keys, 128, dtype=FN, device=gpu.device)
    k[:, -tail:] = last
    if paged:
        table = int32(range((keys - tail) // 64, keys // 64), gpu)[None]
        scores = hipattn.paged_indexer_scores(
            q, k.view(-1, 64, 128), weights, table, int32([tail], gpu), use_fast_accum=use_fast_accum
        )
    else:
        scores = hipattn.indexer_scores(q, k, weights, use_fast_accum=use_fast_accum)[..., -tail:]
    assert_scores(scores, expected_scores(q, last, weights), usual_share(q, use_fast_accum))


def test_top_2048_of_131072_keys_for_8192_tokens_takes_under_512_mb(gpu):
    q, k, weights = (x[0] for x in make_inputs(gpu, 8192, 131072, 64, batch=1, dtype=FN))
    options = {"causal": True, "k_scale": gpu.randn(131072).abs()}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    lists = hipattn.indexer_topk(q, k, weights, 2048, pos0=122880, **options)
    assert torch.cuda.max_memory_allocated() - before - lists.nbytes < 512e6
    assert_same(hipattn.indexer_topk(q, k, weights, 2048, pos0=122880, **options), lists)
    for first in (0, 4090, 8176):
        rows = slice(first, first + 16)
        scores = hipattn.indexer_scores(q[rows], k, weights[rows], pos0=122880 + first, **options)
        assert_same(lists[rows], scores.argsort(dim=1, descending=True, stable=True)[:, :2048].int())


def test_a_replayed_graph_sees_new_lengths(gpu, use_fast_accum):
    q, k, weights = make_inputs(gpu, 1, 16384, 64, batch=32, dtype=FN)
    k_scale = gpu.randn(32, 16384)
    *pages, table = paginate(k, k_scale, 64)
    inputs = q, pack(*pages), weights, table, int32([5] * 32, gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scores = hipattn.paged_indexer_scores(*inputs, use_fast_accum=use_fast_accum)
        lists = hipattn.paged_indexer_topk(*inputs, 512, use_fast_accum=use_fast_accum)
    lengths = inputs[-1].random_(16385)
    graph.replay()
    expected = expected_scores(q, k, weights, k_scale=k_scale, k_end=lengths[:, None])
    assert_scores(scores, expected, usual_share(q, use_fast_accum))
    assert_same(
        lists,
        hipattn.indexer_topk(
            q, k, weights, 512, k_scale=k_scale, k_end=lengths[:, None], use_fast_accum=use_fast_accum
        ),
    )


def _amid_nan(tensor, offset, spare):
    """The same values, in rows that start `offset` bytes into longer ones of NaN."""
    first, width = offset // tensor.itemsize, tensor.size(-1)
    wide = torch.full((*tensor.shape[:-1], 128 + spare // tensor.itemsize), torch.nan, device=tensor.device)
    return wide.to(tensor.dtype)[..., first : first + width].copy_(tensor)


@pytest.mark.parametrize("dtype", [F16, BF16, F32, FN], ids=str)
@pytest.mark.parametrize("head_size", [128, 120, 116, 64, 56, 50])
def test_rows_of_any_alignment_give_the_same_bits(gpu, dtype, head_size, use_fast_accum):
    q, k, weights = make_inputs(gpu, 37, 901, 70, head_size, dtype=dtype)
    options = {"k_scale": gpu.randn(2, 901), "round_to_half": True, "use_fast_accum": use_fast_accum}
    expected = run_and_check(
        q, k, weights, 2e-3 if dtype == F32 else usual_share(q, use_fast_accum), **options
    )
    for offset, spare in [(16, 32), (8, 16), (0, 8), (4, 16), (0, 4), (2, 16), (1, 3)]:
        moved = (_amid_nan(x, offset, spare) for x in (q, k))
        assert_same(hipattn.indexer_scores(*moved, weights, **options), expected)


@pytest.mark.parametrize("dtype", [BF16, F32, FN], ids=str)
@pytest.mark.parametrize(
    ("batch", "tokens", "keys"),
    [(1, 1700, 1801), (3, 611, 700), (1, 1601, 25_000), (1, 45, 40_001), (137, 2, 3000)],
)
def test_a_score_has_the_same_bits_however_the_work_is_shared(
    gpu, dtype, batch, tokens, keys, use_fast_accum
):
    q, k, weights = make_inputs(gpu, tokens, keys, 40, batch=batch, dtype=dtype)
    options = {"k_scale": gpu.randn(batch, keys), "round_to_half": True, "use_fast_accum": use_fast_accum}
    every = hipattn.indexer_scores(q, k, weights, **options)
    share = 2e-3 if dtype == F32 else usual_share(q, use_fast_accum)
    for token in (0, tokens // 2, tokens - 1):
        rows = slice(token, token + 1)
        assert_same(every[:, rows], run_and_check(q[:, rows], k, weights[:, rows], share, **options))

    anywhere = int32(torch.randint(0, keys, (2, batch, tokens)), gpu)
    position = int32(range(tokens), gpu).expand(batch, -1)
    for sight in [
        {"causal": True},
        {"causal": True, "pos0": keys - tokens},
        {"k_start": anywhere[0], "k_end": anywhere[1]},
        {"k_start": position // 300 * 300 + 7, "k_end": position + 8},
    ]:
        expected = every.masked_fill(~visible_keys(q, k, **sight), -torch.inf)
        torch.empty_like(every).fill_(torch.nan)  # The result takes this memory next.
        assert_same(hipattn.indexer_scores(q, k, weights, **options, **sight), expected)


@pytest.mark.parametrize("weight_type", [F16, BF16, FN], ids=str)
@pytest.mark.parametrize("heads", [0, 1, 64, 65])
def test_fp8_with_narrow_weights_for_any_heads(gpu, weight_type, heads, use_fast_accum):
    q, k, weights = make_inputs(gpu, 5, 300, heads, dtype=FN)
    run_and_check(
        q, k, weights.to(weight_type), usual_share(q, use_fast_accum), use_fast_accum=use_fast_accum
    )


@pytest.mark.parametrize("page_size", [1, 24, 64])
@pytest.mark.parametrize("head_size", [128, 120])
def test_packed_pages_give_the_bits_of_dense_keys(gpu, page_size, head_size, use_fast_accum):
    q, k, weights = make_inputs(gpu, 2, 9600, 64, head_size, batch=11, dtype=FN)
    k_scale, lengths = gpu.randn(11, 9600), int32(torch.randint(0, 9601, (11, 2)), gpu)
    *pages, table = paginate(k, k_scale, page_size)
    assert_same(
        hipattn.paged_indexer_scores(q, pack(*pages), weights, table, lengths, use_fast_accum=use_fast_accum),
        hipattn.indexer_scores(q, k, weights, k_scale=k_scale, k_end=lengths, use_fast_accum=use_fast_accum),
    )
