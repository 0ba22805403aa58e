"""Each of Hopper's attention kernels, with each way of loading its tiles."""

import random

import pytest
import torch

import hipattn
from tests.cli.tuning_helpers import compute_units, kernels_of
from tests.ops.attention.gradient_helpers import check_gradients, differentiate, incoming_for, make_call
from tests.ops.attention.helpers import assert_same_bits, flash_attn, int32, make_qkv, run_and_check
from tests.ops.attention.layout_helpers import LAYOUTS, placed
from tests.ops.attention.mask_helpers import structured

pytestmark = pytest.mark.parametrize("gpu", ["gpu"], indirect=True)

# The kernel, and the head size, rows of a key head, and key heads for each multiprocessor that lead to it.
KERNELS = {
    "four groups": ("HopperAttentionForward<f16, matrix, 64, 4>", 64, 492, 0.9),
    "two groups": ("HopperAttentionForward<f16, matrix, 64, 2>", 64, 348, 0.6),
    "size 128": ("HopperAttentionForward<f16, matrix, 128, 2>", 128, 348, 0.8),
    "size 192": ("HopperAttentionForward<f16, matrix, 192, 2>", 192, 348, 0.4),
    "size 256": ("HopperAttentionForward<f16, matrix, 256, 2>", 256, 348, 0.4),
    "size 32": ("HopperAttentionForward<f16, matrix, 32, 2>", 32, 348, 0.6),
    "size 32, four groups": ("HopperAttentionForward<f16, matrix, 32, 4>", 32, 492, 0.9),
    "idle groups": ("HopperAttentionForward<f16, matrix, 64, 4>", 64, 1560, 0.425),
    "few rows, 64": ("HopperCompactForward<f16, matrix, 64, 0>", 64, 72, 0.1),
    "few rows, 128": ("HopperCompactForward<f16, matrix, 128, 0>", 128, 12, 0.1),
}


@pytest.fixture
def hopper(gpu):
    if "sm_90" not in hipattn._C.TARGETS or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper, and a build for it")
    return gpu


@pytest.fixture(params=KERNELS)
def call_with(request, hopper):
    kernel, size, rows, share = KERNELS[request.param]
    key_heads = int(share * torch.cuda.get_device_properties(0).multi_processor_count) // 2

    def make(keys=531, *, group=1, narrower=0, fewer_queries=0, options=None, **sizes):
        sizes = {"size": size - narrower, "value_size": size - narrower} | sizes
        queries = rows // group - fewer_queries
        call = make_call(hopper, queries, keys, heads=group * key_heads, key_heads=key_heads, **sizes)
        call |= options or {}
        assert hipattn.explain(flash_attn, **call).kernel == kernel
        return call

    return make


@pytest.mark.parametrize(("narrower", "group", "keys"), [(0, 1, 536), (5, 1, 531), (6, 4, 77), (8, 3, 257)])
def test_any_layout_gives_the_same_bits(call_with, narrower, group, keys):
    call = call_with(keys, group=group, narrower=narrower)
    incoming = incoming_for(call)
    expected = check_gradients(call, incoming)
    for move in LAYOUTS.values():
        moved = {name: move(x, index) for index, (name, x) in enumerate(call.items())}
        assert_same_bits(differentiate(flash_attn, moved, [move(incoming[0], 0)]), expected)
    for name in "qkv":
        mixed = {**call, name: LAYOUTS["length innermost"](call[name], 0)}
        assert_same_bits(differentiate(flash_attn, mixed, incoming), expected)


def along_positions(x, pitch):
    """A copy whose lines of positions lie `pitch` apart, with NaN between them."""
    _, _, heads, size = x.shape
    return placed(x, (heads * size * pitch, 1, size * pitch, pitch))


# The copy engine takes lines that are aligned to chunks. The others start inside words.
PITCHES = {"aligned": lambda length: length // 8 * 8 + 8, "odd": lambda length: length // 2 * 2 + 3}


@pytest.mark.parametrize("pitch", PITCHES.values(), ids=PITCHES)
@pytest.mark.parametrize("padded", [False, True])
def test_operands_that_run_along_their_positions(gpu, call_with, pitch, padded):
    dense = call_with(fewer_queries=1, narrower=5)
    lengths = {}
    if padded:
        queries = dense["q"].size(1)
        lengths = {"seqlens_q": int32([queries, queries // 2], gpu), "seqlens_k": int32([37, 300], gpu)}
    expected = run_and_check(**dense, **lengths)
    moved = {name: along_positions(x, pitch(x.size(1))) for name, x in dense.items()}
    if padded:
        moved["q"][1, queries // 2 :] = moved["k"][0, 37:] = moved["v"][1, 300:] = torch.nan
    assert_same_bits(flash_attn(**moved, **lengths), expected)


@pytest.mark.parametrize("pitch", PITCHES.values(), ids=PITCHES)
@pytest.mark.parametrize("size", [32, 64, 128])
def test_packed_sequences_that_run_along_their_positions(gpu, size, pitch):
    """Sequences start on a chunk, on a word and inside one."""
    offsets = int32([0, 1000, 2002, 3003, 3999], gpu)
    dense = make_qkv(gpu, 3999, 3999, batch=1, heads=8, key_heads=8, size=size)
    moved = [along_positions(x, pitch(3999)) for x in dense]
    expected, actual = (
        hipattn.flash_attn_varlen_func(*(x[0] for x in qkv), offsets, offsets, 1002, 1002)
        for qkv in (dense, moved)
    )
    assert_same_bits(actual, expected)


@pytest.mark.parametrize("group", [1, 4])
def test_broadcast_inputs(call_with, group):
    call = call_with(group=group)
    incoming = incoming_for(call)
    for dim in range(3):
        spread = {name: x.narrow(dim, 0, 1).expand_as(x) for name, x in call.items()}
        dense = {name: x.contiguous() for name, x in spread.items()}
        assert_same_bits(
            differentiate(flash_attn, spread, incoming), differentiate(flash_attn, dense, incoming)
        )


@pytest.mark.parametrize("narrower", [0, 5])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_left": 70, "window_right": 33}], ids=str)
def test_windows_and_padding(gpu, call_with, narrower, options):
    call = call_with(group=2, narrower=narrower, options=options)
    queries = call["q"].size(1)
    call |= {"seqlens_q": int32([queries, queries // 2 + 1], gpu), "seqlens_k": int32([37, 300], gpu)}
    call["sinks"] = gpu.randn(call["q"].size(2))
    incoming = incoming_for(call, with_lse=True)
    expected = check_gradients(call, incoming)
    for x in (call["q"], incoming[0]):
        x[1, queries // 2 + 1 :] = torch.nan
    for x in (call["k"], call["v"]):
        x[0, 37:] = x[1, 300:] = torch.nan
    assert_same_bits(differentiate(flash_attn, call, incoming), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("option", ["softcap", "dropout_p", "alibi_slopes", "mask", "bias"])
def test_score_mods_where_the_waves_of_a_group_see_different_tiles(hopper, option, size, dtype):
    """The window's edges lie between those of the tiles, and the last group has waves without rows."""
    heads, queries, keys = compute_units(hopper) // 2, 530, 600
    options = {
        "softcap": {"softcap": 20.0},
        "dropout_p": {"dropout_p": 0.2},
        "alibi_slopes": {"alibi_slopes": hopper.randn(heads).abs() / 10},
        "mask": {"mask": structured("documents", (1, heads, queries, keys), random.Random(0)).cuda()},
        "bias": {"mask": hopper.randn(1, 1, queries, keys, dtype=dtype)},
    }[option] | {"window_left": 203, "window_right": 37}
    call = make_call(hopper, queries, keys, batch=1, heads=heads, size=size, dtype=dtype) | options
    incoming = incoming_for(call)
    kernels = kernels_of(differentiate, flash_attn, call, incoming)
    assert sum(kernel.startswith("HopperAttentionBackward") for kernel in kernels) == 2
    check_gradients(call, incoming)


@pytest.mark.parametrize("narrow", ["size", "value_size"])
def test_one_of_the_head_sizes_is_tiny(call_with, narrow):
    for size in (1, 8):
        check_gradients(call_with(150, **{narrow: size}))


@pytest.mark.parametrize("layout", ["heads first", "length innermost", "odd rows"])
def test_a_cache_with_left_padding_and_an_index(gpu, call_with, layout):
    """One sequence ends with the cache, so the copy engine may take its last tile."""
    q, k, v = call_with(536, group=2).values()
    starts, ends = [37, 64], [536, 301]

    def cached(x):
        cache = torch.full_like(x, torch.nan)
        for index, (start, end) in enumerate(zip(starts, ends, strict=True)):
            cache[1 - index, start:end] = x[index, : end - start]
        return LAYOUTS[layout](cache, 0)

    places = {"cache_seqlens": ends, "cache_leftpad": starts, "cache_batch_idx": [1, 0]}
    places = {name: int32(values, gpu) for name, values in places.items()}
    out = hipattn.flash_attn_with_kvcache(q, cached(k), cached(v), causal=True, **places)
    lengths = places["cache_seqlens"] - places["cache_leftpad"]
    assert_same_bits(out, run_and_check(q, k, v, causal=True, seqlens_k=lengths)[0])


@pytest.mark.parametrize("size", [59, 64, 120])
def test_pages_of_any_layout(gpu, size):
    q, k, v = make_qkv(gpu, 3, 480, heads=8, key_heads=2, size=size)
    lengths = int32([480, 131], gpu)
    expected, _ = run_and_check(q, k, v, seqlens_k=lengths)
    order = torch.randperm(20, device=gpu.device)
    table = order.argsort().int().view(2, 10)
    for move in LAYOUTS.values():
        pages = [move(x.view(20, 48, 2, size)[order], 0) for x in (k, v)]
        assert_same_bits(
            hipattn.flash_attn_with_kvcache(q, *pages, cache_seqlens=lengths, block_table=table), expected
        )
