"""The steps of an inference engine: packed queries over pages, with work dealt by the real lengths."""

import math

import pytest
import torch

import hipattn
from hipattn._testing.guard_pages import guarded
from tests.ops.attention.helpers import assert_same_bits, int32
from tests.ops.kv_cache.step_helpers import FP8, alone, assert_right, check_step, make_step, rows_of, run_step

# Decode, speculation, an empty sequence and two chunks of prefill. The longest of each kind is split.
MIXED = (1, 3, 0, 1, 70, 8, 9, 1), (700, 41, 9, 1, 610, 300, 17, 0)
each_cache = pytest.mark.parametrize("stored", [None, *FP8], ids=["16-bit", "e4m3fn", "e4m3fnuz"])
two_caches = pytest.mark.parametrize("stored", [None, FP8[0]], ids=["16-bit", "e4m3fn"])


def _kernels(step):
    return [launch.kernel for launch in hipattn.explain(run_step, step).launches]


@pytest.mark.core
@each_cache
def test_decode_and_prefill_in_one_call(backend, stored):
    step = make_step(backend, *MIXED, stored=stored, padding=3)
    out, lse = check_step(step)
    assert (out[-3:] == 0).all()
    assert (lse[:, -3:] == -math.inf).all()


@pytest.mark.parametrize("backend", ["gfx942", "gfx1151", "gpu", "gpu-portable"], indirect=True)
@pytest.mark.parametrize(("size", "stored"), [(128, None), (256, None), (128, FP8[1]), (256, FP8[0])])
def test_wide_heads(backend, size, stored):
    step = make_step(backend, (1, 1, 9), (530, 33, 200), size=size, dtype=torch.bfloat16, stored=stored)
    check_step(step)


@pytest.mark.exhaustive
@each_cache
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "sizes", [(32, 32), (80, 96), (128, 128), (192, 128), (256, 256), (59, 7), (320, 320)]
)
def test_every_head_size(kernel_backend, stored, dtype, sizes):
    shape = {"size": sizes[0], "value_size": sizes[1], "dtype": dtype, "stored": stored}
    check_step(make_step(kernel_backend, (1, 35, 4), (530, 520, 33), heads=2, key_heads=1, **shape))


def test_float32(one_of_each):
    check_step(make_step(one_of_each, *MIXED, dtype=torch.float32))


@two_caches
@pytest.mark.parametrize("page_size", [1, 3, 24, 784])
def test_any_page_size(one_of_each, page_size, stored):
    check_step(make_step(one_of_each, *MIXED, page_size=page_size, stored=stored))


@two_caches
@pytest.mark.parametrize("sizes", [(48, 16), (40, 24), (5, 3), (0, 8)])
def test_heads_narrower_than_the_tile(one_of_each, sizes, stored):
    check_step(make_step(one_of_each, *MIXED, size=sizes[0], value_size=sizes[1], stored=stored))


@two_caches
@pytest.mark.parametrize("option", ["not causal", "window", "softcap", "alibi", "sinks", "splits"])
def test_options(one_of_each, option, stored):
    options = {
        "not causal": {"causal": False},
        "window": {"window_size": (290, 0)},
        "softcap": {"softcap": 2.0, "softmax_scale": 0.5},
        "alibi": {"alibi_slopes": one_of_each.randn(4).abs() / 64},
        "sinks": {"sinks": 3 * one_of_each.randn(4)},
        "splits": {"num_splits": 2},
    }
    check_step(make_step(one_of_each, *MIXED, stored=stored, **options[option]))


def test_more_sequences_than_the_list_has_threads(one_of_each):
    keys = [1 + 7 * index % 40 for index in range(300)]
    check_step(make_step(one_of_each, [1] * 299 + [0], [*keys[:-2], 600, 3], heads=1, key_heads=1))


def test_a_long_chunk_among_empty_sequences(one_of_each):
    """There are no more queries than sequences, as in plain decode."""
    check_step(make_step(one_of_each, [0] * 39 + [40], [0] * 39 + [300]))


def test_lengths_as_offsets_give_the_same_bits(one_of_each):
    step = make_step(one_of_each, *MIXED)
    offsets = torch.cat([int32([0], one_of_each), step["seqused_k"].cumsum(0).int()])
    assert_same_bits(run_step(step | {"seqused_k": None, "cu_seqlens_k": offsets}), run_step(step))


def test_autocast_converts_q_and_never_the_pages(one_of_each):
    step = make_step(one_of_each, (1, 2), (9, 30))
    with torch.autocast(one_of_each.device.type, torch.bfloat16):
        results = run_step(step | {"q": step["q"].float()})
    assert_same_bits(results, run_step(step))


def test_s_aux_names_the_sinks(one_of_each):
    step, sinks = make_step(one_of_each, (1, 2), (9, 30)), one_of_each.randn(4)
    assert_same_bits(run_step(step | {"s_aux": sinks}), check_step(step | {"sinks": sinks}))
    with pytest.raises(ValueError, match="sinks and s_aux are both given"):
        run_step(step | {"s_aux": sinks, "sinks": sinks})


def _laid_out(cache, order, offset=0, gap=0):
    """The same values, with the dimensions in this order in memory, and rows `gap` elements apart."""
    bits = cache.view(torch.uint8 if cache.element_size() == 1 else torch.int16).permute(order)
    memory = bits.new_full((*bits.shape[:-1], offset + bits.size(-1) + gap), -1)
    view = memory[..., offset : offset + bits.size(-1)].copy_(bits)
    return view.permute(*map(order.index, range(4))).view(cache.dtype)


@two_caches
@pytest.mark.parametrize(
    "layout",
    [((0, 2, 1, 3), 64, 0), ((2, 0, 1, 3), 0, 16), ((0, 2, 3, 1), 0, 0), ((0, 1, 2, 3), 1, 2)],
    ids=["side by side", "heads first", "transposed", "unaligned"],
)
def test_any_strides_give_the_same_bits(kernel_backend, layout, stored):
    step = make_step(kernel_backend, *MIXED, stored=stored)
    strided = {name: _laid_out(step[name], *layout) for name in "kv"}
    strided["q"] = torch.stack([step["q"]] * 2, -1)[..., 0]
    assert_same_bits(run_step(step | strided), run_step(step))


@two_caches
@pytest.mark.parametrize("backend", hipattn.testing.emulated_targets(), indirect=True)
def test_nothing_outside_the_tensors_is_read(backend, stored):
    step = make_step(backend, *MIXED, size=48, page_size=5, stored=stored)
    step["block_table"] -= 1  # so that the first and the last page are used
    step |= {name: step[name][1:-1] for name in "kv"}
    expected = check_step(step)
    guards = {name: guarded(value) for name, value in step.items() if torch.is_tensor(value)}
    assert_same_bits(run_step(step | guards), expected)


@two_caches
@pytest.mark.parametrize("size", [64, pytest.param(256, marks=pytest.mark.exhaustive)])
def test_one_split_makes_a_sequence_independent_of_its_batch(kernel_backend, stored, size):
    step = make_step(kernel_backend, *MIXED, stored=stored, size=size, num_splits=1)
    out, lse = check_step(step)
    for sequence in range(len(MIXED[0])):
        rows = rows_of(step, sequence)
        assert_same_bits(run_step(alone(step, sequence)), (out[rows], lse[:, rows]))


@pytest.mark.parametrize("queries", [1, 70])
def test_one_split_does_so_without_pages_too(kernel_backend, queries):
    batch = 140 if kernel_backend.is_gpu else 2  # on a GPU, enough to change the usual choice of tiles
    q = kernel_backend.randn(batch, queries, 4, 64, dtype=torch.float16)
    k, v = kernel_backend.randn(2, batch, 300, 2, 64, dtype=torch.float16)
    lengths = int32([300 - index for index in range(batch)], kernel_backend)

    def cached(count):
        tensors = q[:count], k[:count], v[:count]
        return hipattn.flash_attn_with_kvcache(*tensors, cache_seqlens=lengths[:count], num_splits=1)[0]

    def packed(count):
        steps = int32(range(count + 1), kernel_backend)
        tensors = (x[:count].flatten(0, 1) for x in (q, k, v))
        return hipattn.flash_attn_varlen_func(*tensors, steps * queries, steps * 300, num_splits=1)[:queries]

    assert_same_bits(cached(batch), cached(1))
    assert_same_bits(packed(batch), packed(1))


def test_only_long_sequences_are_split(kernel_backend):
    """A split changes the order of the sums, and so the last bits."""
    step = make_step(kernel_backend, (1, 1, 1), (1500, 100, 120), heads=16, key_heads=1)
    dealt, capped = check_step(step)[0], run_step(step | {"num_splits": 2})[0]
    assert not torch.equal(dealt[0], capped[0])
    assert_same_bits(dealt[1:], capped[1:])


@pytest.mark.parametrize("backend", ["gfx942", "gfx1151", "gpu"], indirect=True)
def test_each_kind_of_row_gets_its_own_tiles(backend):
    mixed, decode = (_kernels(make_step(backend, *lengths)) for lengths in (MIXED, ((1, 1), (700, 9))))
    tall, short = (f"AttentionForward<f16, matrix, 64, {variant}>" for variant in (4, 6))
    assert mixed[1:3] == [tall, short]
    assert decode[1:-1] == [short]


@pytest.mark.parametrize("spoilt", [0, 4], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    "fault", ["page", "negative page", "length", "negative length", "scale", "zero scale"]
)
def test_bad_numbers_give_their_own_sequence_nan(one_of_each, fault, spoilt):
    step = make_step(one_of_each, *MIXED, stored=FP8[0])
    name, index, value = {
        "page": ("block_table", (spoilt, 37), len(step["k"])),
        "negative page": ("block_table", (spoilt, 0), -1),
        "length": ("seqused_k", spoilt, 2**31 - 1),
        "negative length": ("seqused_k", spoilt, -1),
        "scale": ("v_descale", spoilt, math.inf),
        "zero scale": ("k_descale", spoilt, 0),
    }[fault]
    step[name][index] = value
    out, lse = run_step(step)
    assert out[rows_of(step, spoilt)].isnan().all()
    assert lse[:, rows_of(step, spoilt)].isnan().all()
    assert_right(step, out, lse, set(range(len(MIXED[0]))) - {spoilt})


def test_pages_before_the_window_may_be_freed(one_of_each):
    step = make_step(one_of_each, (1, 70), (700, 610), window_size=(100, 0))
    expected = check_step(step)
    step["block_table"][0, : 599 // 16] = step["block_table"][1, : 440 // 16] = -1
    assert_same_bits(run_step(step), expected)


def test_an_infinite_last_value_is_not_repeated_past_the_end(one_of_each):
    step = make_step(one_of_each, (1,), (5,), page_size=1)
    step["v"][step["block_table"][0, 4], 0, :, 0] = math.inf
    assert (run_step(step)[0][..., 0] == math.inf).all()


@pytest.mark.parametrize("backend", ["gfx90a", "gpu"], indirect=True)
@pytest.mark.parametrize("tiny", ["q", "k", "v"])
def test_subnormal_halves_count_in_decode(backend, tiny):
    step = make_step(backend, (1, 2), (70, 9), softmax_scale=1 if tiny == "v" else 2.0**13)
    step[tiny] *= 2.0**-16
    check_step(step)


@two_caches
def test_a_replayed_graph_follows_the_lengths(gpu, stored):
    step = make_step(gpu, [5] * 8, [9000] * 8, size=128, heads=4, key_heads=1, stored=stored, padding=300)
    step["out"] = torch.empty_like(step["q"])
    run_step(step)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = run_step(step)
    for starts, keys in [
        (range(9), [9000] + [50] * 7),
        ([0, 1, 2, 302, 302, 305, 306, 339, 340], [8000] * 8),
    ]:
        step["cu_seqlens_q"].copy_(torch.tensor(starts))
        step["seqused_k"].copy_(torch.tensor(keys))
        graph.replay()
        assert out is step["out"]
        assert_right(step, out, lse)
        assert_same_bits(run_step(step | {"out": None}), (out, lse))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seqused_k": None}, "cu_seqlens_q needs cu_seqlens_k, or seqused_k with block_table"),
        ({"cu_seqlens_k": torch.zeros(3).int()}, "seqused_k and cu_seqlens_k are both given"),
        ({"seqused_k": torch.zeros(3).int()}, r"seqused_k must have shape \[sequences\] = \[2\]"),
        ({"seqused_k": torch.zeros(2).long()}, "seqused_k must be int32"),
        (
            {"block_table": None, "k": torch.zeros(9, 2, 64), "v": torch.zeros(9, 2, 64)},
            "seqused_k needs block_table",
        ),
        ({"k": torch.zeros(5, 0, 2, 64).half()}, "k's page size must be at least 1"),
        ({"v": torch.zeros(5, 8, 2, 64).half()}, "v must have the pages, page size and heads of k"),
        ({"k": torch.zeros(5, 16, 2, 64).to(torch.float8_e5m2)}, "or be float8_e4m3fn or float8_e4m3fnuz"),
        ({"k": torch.zeros(5, 16, 2, 64).to(FP8[0])}, "v must have k's type"),
        ({"k_descale": torch.ones(())}, "k_descale is for an fp8 cache, but k is float16"),
        ({"num_splits": 129}, "num_splits must be from 1 to 128"),
    ],
)
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_refusals(backend, changes, message):
    with pytest.raises(ValueError, match=message):
        run_step(make_step(backend, (1, 2), (9, 30)) | changes)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_the_lengths_must_be_a_tensor(backend):
    with pytest.raises(TypeError, match="seqused_k must be an int32 tensor, but is a int"):
        run_step(make_step(backend, (1, 2), (9, 30)) | {"seqused_k": 3})
