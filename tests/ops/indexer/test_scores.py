"""The indexer's scores against float64."""

import itertools

import pytest
import torch

import hipattn
from hipattn._testing.guard_pages import guarded, guarded_empty
from tests.cli.tuning_helpers import shrink
from tests.ops.indexer.helpers import (
    BF16,
    F16,
    F32,
    F64,
    FN,
    FNUZ,
    assert_same,
    assert_scores,
    expected_scores,
    int32,
    make_inputs,
    run_and_check,
)

# One of each way to hold keys, and the GPU.
families = pytest.mark.parametrize(
    "backend", ["cpu", "gfx942", "gfx1151", "gfx1030", "gpu", "gpu-portable"], indirect=True
)


def test_the_models_sizes(backend):
    run_and_check(*make_inputs(backend, 5, 300, 64), causal=True, pos0=1023, ratio=4, scale=0.125)


@families
@pytest.mark.parametrize("head_size", [0, 1, 59, 64, 72, 129, 200, 256])
def test_any_head_size(backend, head_size):
    run_and_check(*make_inputs(backend, heads=33, head_size=head_size, dtype=F16))


@pytest.mark.core
@families
def test_tails(backend):
    for tokens, keys, heads in [(1, 1, 1), (33, 17, 3), (2, 255, 31), (1, 257, 65), (3, 513, 130), (2, 9, 0)]:
        run_and_check(*make_inputs(backend, tokens, keys, heads))


@pytest.mark.parametrize("backend", ["cpu", "gfx942", "gfx1201", "gpu", "gpu-portable"], indirect=True)
@pytest.mark.parametrize("head_size", [100, 256])
def test_fp32_keeps_its_accuracy(backend, head_size):
    run_and_check(*make_inputs(backend, head_size=head_size, dtype=F32), share=1e-6)


@families
@pytest.mark.parametrize("head_size", [68, 128])
def test_round_to_half(backend, head_size):
    q, k, weights = make_inputs(backend, heads=40, head_size=head_size, dtype=F32)
    run_and_check(q, k, weights, share=2e-3, round_to_half=True)
    run_and_check(q.half().float(), k.half().float(), weights, round_to_half=True)


@pytest.mark.parametrize("one_of_each", ["cpu"], indirect=True)
def test_fp64_on_the_cpu(one_of_each):
    q, k, weights = make_inputs(one_of_each, dtype=F64)
    run_and_check(q / 3, k / 3, weights.double() / 3, share=1e-14)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_narrow_weights(one_of_each, dtype):
    q, k, weights = make_inputs(one_of_each, heads=40)
    run_and_check(q, k, weights.to(dtype))


@pytest.mark.parametrize("backend", ["gfx942", "gpu"], indirect=True)
def test_every_path_agrees(backend):
    inputs = make_inputs(backend, 4, 150, 40, 104)
    has_rocwmma = (
        hipattn.explain(hipattn.indexer_scores, *inputs).passed_over["rocwmma"].endswith("when forced")
    )
    for path in ["matrix", "scalar"] + ["rocwmma"] * has_rocwmma:
        with hipattn.kernel_path(path):
            assert hipattn.explain(hipattn.indexer_scores, *inputs).path == path
            run_and_check(*inputs, causal=True, pos0=130)


@pytest.mark.parametrize(
    ("pos0", "ratio"), [(0, 1), (0, 4), (-20, 3), (240, 1), (1000, 4), (2**40, 1), (2**40, 2**32)]
)
def test_causal(one_of_each, pos0, ratio):
    run_and_check(*make_inputs(one_of_each, 40, 300, 2), causal=True, pos0=pos0, ratio=ratio)


def test_pos0_and_ratio_need_causal(one_of_each):
    inputs = make_inputs(one_of_each)
    assert_same(hipattn.indexer_scores(*inputs, pos0=5, ratio=4), run_and_check(*inputs))


@families
@pytest.mark.parametrize("causal", [False, True])
def test_ranges(backend, causal):
    inputs = make_inputs(backend, 37, 800, 2)
    k_start, k_end = int32(torch.randint(-100, 900, (2, 2, 37)), backend)
    k_start[0, :4], k_end[0, :4] = int32(
        [[-(2**31), 256, 2**31 - 1, 255], [2**31 - 1, 512, -(2**31), 257]], backend
    )
    run_and_check(*inputs, k_start=k_start, k_end=k_end, causal=causal, pos0=600)
    run_and_check(*inputs, k_start=k_start)
    run_and_check(*inputs, k_end=k_end)


@families
@pytest.mark.parametrize(("tokens", "heads"), [(1, 64), (1, 20), (1, 70), (2, 64)])
def test_decode_over_many_tiles_of_keys(backend, tokens, heads):
    inputs = make_inputs(backend, tokens, 4200, heads, batch=40 if backend.is_gpu else 2)
    bounds = int32(torch.randint(0, 4200, (2, len(inputs[0]), tokens)), backend).sort(0).values
    run_and_check(*inputs, k_start=bounds[0] // 4, k_end=bounds[1])


@pytest.mark.parametrize("backend", ["gfx942", "gfx1151"], indirect=True)
def test_the_last_tokens_keep_their_bits_in_smaller_workgroups(backend, monkeypatch):
    inputs = make_inputs(backend, 251, 200, 33, batch=1)
    expected = run_and_check(*inputs, causal=True, pos0=90)
    shrink(backend, monkeypatch)
    plan = hipattn.explain(hipattn.indexer_scores, *inputs, causal=True, pos0=90)
    assert plan.launches[0].blocks > -(-251 // plan.tiles["tokens"]) * plan.tiles["key_splits"]
    assert_same(hipattn.indexer_scores(*inputs, causal=True, pos0=90), expected)


def test_a_nan_reaches_the_scores_that_it_feeds_and_no_others(backend):
    q, k, weights = make_inputs(backend, 4, 40, 3, 96)
    k_scale = backend.randn(2, 40)
    q[0, 1, 2, 95] = k[0, 7, 0] = weights[1, 0, 1] = k_scale[1, 3] = torch.nan
    k[1, 8, 50] = -torch.nan
    k[:, 33:37], k[:, 37:], k_scale[:, 35:] = torch.nan, torch.inf, torch.nan
    scores = run_and_check(q, k, weights, k_scale=k_scale, causal=True, pos0=29)
    assert scores[0, 0].isnan().nonzero().tolist() == [[7]]
    assert scores[0, 1, :31].isnan().all()


@pytest.mark.core
@pytest.mark.parametrize(("q_type", "k_type"), [(FN, FN), (FN, FNUZ), (FNUZ, FN), (FNUZ, FNUZ)], ids=str)
def test_all_256_bytes_in_each_pair_of_fp8_formats(backend, q_type, k_type):
    """Row b holds the byte b once. Two heads of opposite signs make the score the exact product."""
    rows = torch.zeros(256, 128, dtype=torch.uint8, device=backend.device)
    rows[range(256), [5 * b % 128 for b in range(256)]] = torch.arange(256, device=backend.device).byte()
    one = torch.ones(1, 128, device=backend.device)
    signs = torch.cat([one, -one])

    keys = run_and_check(signs[None].to(q_type), rows.view(k_type), signs[None, :, 0], share=0)
    assert_same(keys[0], rows.view(k_type).float().sum(1))
    queries = run_and_check(rows.view(q_type)[:, None], signs.to(k_type), one[:, :1].expand(256, 1), share=0)
    assert_same(queries[:, 0] - queries[:, 1], rows.view(q_type).float().sum(1))


@pytest.mark.parametrize("dtype", [FN, FNUZ], ids=str)
def test_fp8_with_scales(backend, dtype):
    for heads, head_size in [(64, 128), (3, 80), (33, 7)]:
        q, k, weights = make_inputs(backend, 3, 300, heads, head_size, dtype=dtype)
        run_and_check(q, k, weights, share=2e-4, k_scale=backend.randn(2, 300), causal=True, pos0=255)
    run_and_check(q, k, weights.to(dtype), share=2e-4)


@pytest.mark.parametrize(("size", "partner"), [(30, 1), (30, 127), (400, 1)])
@pytest.mark.parametrize("dtype", [FN, FNUZ], ids=str)
def test_fp8_keeps_its_limit_where_large_products_cancel(one_of_each, dtype, size, partner):
    q, k, weights = make_inputs(one_of_each, 3, 300, 64, dtype=F32)
    size = min(size, torch.finfo(dtype).max)
    q[..., 0] = q[..., partner] = k[..., 0] = size
    k[..., partner] = -size
    run_and_check(q.to(dtype), k.to(dtype), weights, share=2e-3)


@families
@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_an_infinity_gives_the_formulas_value_or_nan(backend, dtype):
    q, k, weights = make_inputs(backend, 4, 40, 40, dtype=dtype)
    k_scale = backend.randn(2, 40)
    q[0, 1, 2, 3] = k[0, 7, 0] = weights[1, 0, 1] = k_scale[1, 3] = torch.inf
    q[0, 2, 0, 0] = k[1, 8, 50] = -torch.inf
    if dtype == F32:  # Past float16's range.
        q[1, 2, 0, 0], k[1, 9, 1] = 1e5, -1e5
        q[1, ..., 2], k[1, 10, 2] = q[1, ..., 2].abs(), 1e5
        weights[1, 3] = weights[1, 3].abs()
    is_fed = torch.zeros(2, 4, 40, dtype=torch.bool, device=backend.device)
    is_fed[0, 1:3] = is_fed[0, :, 7] = is_fed[1, 0] = is_fed[1, :, 3] = is_fed[1, :, 8] = True
    is_fed[1, 2] |= dtype == F32
    is_fed[1, :, 9:11] |= dtype == F32
    for q_part, weights_part in [(q, weights), (q[:, :, :32], weights[:, :, :32])]:
        scores = hipattn.indexer_scores(q_part, k, weights_part, k_scale=k_scale, round_to_half=True)
        expected = expected_scores(q_part, k, weights_part, k_scale=k_scale)
        assert_scores(scores[~is_fed], expected[~is_fed], 2e-3)
        is_number = is_fed & ~scores.isnan()
        assert_scores(scores[is_number], expected[is_number], 2e-3)


def test_fp8_with_the_largest_head_size(one_of_each):
    run_and_check(*make_inputs(one_of_each, head_size=256, dtype=FN), share=2e-4)


def _layouts(tensor):
    """The same values with other strides."""
    yield tensor.transpose(-1, -2).contiguous().transpose(-1, -2)
    yield tensor.transpose(0, 1).contiguous().transpose(0, 1)
    for start, step, spare in [(1, 1, 16), (0, 1, 16), (0, 2, 0), (0, 1, 3), (0, 1, 4)]:
        width = tensor.size(-1) * step
        wide = torch.full(
            (*tensor.shape[:-1], width + spare), torch.nan if tensor.dtype != torch.int32 else 0
        )
        view = wide.to(tensor)[..., start : start + width : step]
        yield view.copy_(tensor)


@families
@pytest.mark.parametrize("dtype", [BF16, F32, FN, FNUZ], ids=str)
def test_any_strides_give_the_same_bits(backend, dtype):
    def scores(q, k, weights, k_scale, k_end):
        return hipattn.indexer_scores(q, k, weights, k_scale=k_scale, k_end=k_end, round_to_half=True)

    dense = (
        *make_inputs(backend, heads=34, dtype=dtype),
        backend.randn(2, 70),
        int32([[70, 3, 50]] * 2, backend),
    )
    expected = scores(*dense)
    for tensors in zip(*map(_layouts, dense), strict=True):
        assert_same(scores(*tensors), expected)
    for dim in (0, 1, -1):
        expanded = [x.narrow(dim, 0, 1).expand_as(x) for x in dense]
        assert_same(scores(*expanded), scores(*(x.contiguous() for x in expanded)))


@pytest.mark.parametrize("backend", hipattn.testing.emulated_targets(), indirect=True)
@pytest.mark.parametrize("side", ["end", "start"])
def test_touches_nothing_outside_its_tensors(backend, side):
    for dtype, head_size in itertools.product([BF16, FN, FNUZ], [128, 80, 77]):
        q, k, weights = make_inputs(backend, 3, 41, 5, head_size, dtype=dtype)
        options = {"k_scale": backend.randn(2, 41), "k_end": int32([[99, 3, 41]] * 2, backend)}
        options = {name: guarded(tensor, side) for name, tensor in options.items()}
        run_and_check(*(guarded(x, side) for x in (q, k, weights)), share=2e-4, **options)


@pytest.mark.parametrize("backend", ["cpu", "gfx942", "gfx1030"], indirect=True)
def test_offsets_past_32_bits(backend):
    q, k, weights = make_inputs(backend, 2, 3, 2)
    expected = run_and_check(q, k, weights)
    far = 2**31
    for q_stride, k_stride in [((far, 256, 128, 1), (far, 128, 1)), ((128, far, 2 * far, 1), (128, far, 1))]:
        apart = [
            guarded_empty(x.shape, stride, x.dtype).copy_(x)
            for x, stride in ((q, q_stride), (k, k_stride), (weights, q_stride[:3]))
        ]
        assert_same(hipattn.indexer_scores(*apart), expected)


@pytest.mark.parametrize(("batch", "tokens"), [(1, 70_000), (70_000, 1)])
def test_more_than_65536_rows(one_of_each, batch, tokens):
    """Most rows see no key, which keeps the emulator quick. 33 heads take Hopper's own kernel."""
    k_end = int32(torch.arange(70_000).view(batch, tokens) % 997 == 0, one_of_each) * 2
    k_end[-1, -1] = 2
    for heads in (1, 33)[: 1 + one_of_each.is_gpu]:
        run_and_check(*make_inputs(one_of_each, tokens, 2, heads, 8, batch=batch, dtype=F16), k_end=k_end)


@pytest.mark.parametrize(("batch", "tokens", "keys"), [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
def test_empty_calls_launch_nothing(one_of_each, batch, tokens, keys):
    inputs = make_inputs(one_of_each, tokens, keys, batch=batch)
    assert hipattn.indexer_scores(*inputs, causal=True).shape == (batch, tokens, keys)
    assert hipattn.explain(hipattn.indexer_scores, *inputs).launches == ()


def test_the_batch_dimension_is_optional(one_of_each):
    q, k, weights = make_inputs(one_of_each)
    options = {"k_scale": one_of_each.randn(2, 70), "k_start": int32([[0, 9, 30]] * 2, one_of_each)}
    second = {name: tensor[1] for name, tensor in options.items()}
    scores = hipattn.indexer_scores(q[1], k[1], weights[1], **second)
    assert_scores(scores, expected_scores(q, k, weights, **options)[1])
    assert hipattn.indexer_topk(q[1], k[1], weights[1], 4, **second).shape == (3, 4)


@pytest.mark.parametrize("one_of_each", ["cpu"], indirect=True)
def test_the_cpu_works_in_blocks(one_of_each, monkeypatch):
    monkeypatch.setattr("hipattn._ops.indexer.reference._CHUNK_ELEMENTS", 3000)
    for tokens in (1, 5):
        inputs = make_inputs(one_of_each, tokens, batch=3)
        k_start = int32(torch.randint(0, 40, (3, tokens)), one_of_each)
        run_and_check(*inputs, causal=True, pos0=60, k_start=k_start, k_scale=one_of_each.randn(3, 70))
