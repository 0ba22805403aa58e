"""Odd shapes and extreme values, on every op that they apply to, forward and backward."""

import itertools

import pytest
import torch

import hipattn
from tests.contracts.properties import Mask
from tests.contracts.properties.samples import ALL, ATTENTION, sample, with_values
from tests.ops.indexer.helpers import FN, FNUZ, assert_same, int32, pack

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32

every_attention = pytest.mark.parametrize("op", ATTENTION)
on_gfx90a = pytest.mark.parametrize("backend", ["gfx90a", "gpu", "gpu-portable"], indirect=True)


@every_attention
def test_single_query_with_grouped_heads(one_of_each, op):
    sample(op, one_of_each, batch=3, queries=1, new=1, key_heads=2, group=4, size=128, value_size=128).check()


@every_attention
@pytest.mark.parametrize("sizes", [(1, 1), (7, 7), (46, 46), (8, 16), (192, 128), (384, 512)], ids=str)
def test_odd_unequal_and_large_head_sizes(one_of_each, op, sizes):
    size, value_size = sizes
    sample(op, one_of_each, keys=35, size=size, value_size=value_size, rotary_pairs=size // 2).check()


@pytest.mark.parametrize("op", [op for op in ALL if op not in ATTENTION])
@pytest.mark.parametrize("size", [1, 7, 46])
def test_odd_sizes_of_the_other_ops(one_of_each, op, size):
    sample(op, one_of_each, size=size, channels=size).check()


@every_attention
def test_masks_align_with_the_last_key(one_of_each, op):
    """Or in SDPA, with the first. The last shape has rows that see no key."""
    whole = {"padded": "", "new": None, "rotary_pairs": None, "lengths": "none", "has_left_padding": False}
    if op != "sdpa":
        sample(op, one_of_each, **whole, queries=1, keys=256, window=(128, 0)).check()
    for queries, keys in ((2, 5), (5, 2)):
        sample(op, one_of_each, **whole, queries=queries, keys=keys, causal=True).check()


@every_attention
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_sharp_softmaxes(one_of_each, op, dtype):
    for length in (2, 17):
        sample(op, one_of_each, dtype=dtype, spread=4, queries=length, new=length, keys=length).check()


@every_attention
@pytest.mark.parametrize(
    ("dtype", "spread"), [(BF16, 2**15), (F32, 2**15), (BF16, 2**50), (F16, 2**9)], ids=str
)
def test_logits_of_1e9_and_scores_past_float16(one_of_each, op, dtype, spread):
    """16-bit torch ops can't tell such logits apart, and so would allow any error."""
    options = {"incoming": ("out",), "rotary_pairs": None, "baseline_in_float32": True}
    sample(op, one_of_each, dtype=dtype, spread=spread, **options).check()


@pytest.mark.parametrize("op", ["attention", "varlen"])
def test_a_saturated_softmax_passes_on_all_of_the_gradient_of_lse(one_of_each, op):
    def shrink(tensors):
        tensors["grad_lse"] /= 1024

    with_values(sample(op, one_of_each, dtype=F32, spread=2**15), shrink).check()


@pytest.mark.parametrize("op", ["indexer", "paged-indexer"])
@pytest.mark.parametrize(("dtype", "spread"), [(BF16, 2**15), (F16, 2**9)], ids=str)
def test_indexer_scores_of_1e9_and_past_float16(one_of_each, op, dtype, spread):
    sample(op, one_of_each, dtype=dtype, spread=spread).check()


@pytest.mark.core
def test_convolution_sums_that_pass_65504_and_return(backend):
    def cancel(tensors):
        """Along the channels, the filters and the images in turn, the second half undoes the first."""
        for name in ("x", "weight", "grad_out"):
            tensors[name].fill_(256)
        tensors["x"][1] *= -1
        tensors["weight"][:, 36:] *= -1
        tensors["weight"][20:] *= -1
        tensors["grad_out"][..., 4:] *= -1

    case = with_values(sample("conv1x1", backend, filters=40), cancel)
    tensors = case.draw_values().tensors
    results = case.run(tensors)
    assert_same(results.pop("out"), tensors["bias"][:, None, None].expand(2, 40, 5, 8))
    assert not any(gradient.any() for gradient in results.values())


@pytest.mark.parametrize("op", ["attention", "sdpa"])
@pytest.mark.parametrize(
    ("dtype", "hiding"), [(F16, "min"), (BF16, "min"), (F32, "min"), (F32, "-1e9")], ids=str
)
def test_masks_of_large_finite_values(one_of_each, op, dtype, hiding):
    sample(op, one_of_each, mask=Mask(dtype, hiding=hiding), incoming=("out",)).check()


@pytest.mark.parametrize("op", ["attention", "varlen", "kv-cache"])
def test_sinks_of_large_finite_values(one_of_each, op):
    def spread_out(tensors):
        tensors["sinks"].copy_(torch.tensor([1e9, -1e9, 3e38, -3e38]))

    with_values(sample(op, one_of_each, incoming=("out",)), spread_out).check()


@on_gfx90a
@pytest.mark.parametrize("op", ["attention", "varlen", "paged-varlen", "kv-cache", "paged-kv-cache"])
def test_small_probabilities_are_not_flushed(backend, op):
    """One key in 8,192 is 11 logits above the rest, whose weights are subnormal but sum to 0.12."""

    def one_key_leads(tensors):
        suffix = "_cache" if "cache" in op else ""
        tensors["q"].zero_()[..., 0] = 1
        keys, values = tensors[f"k{suffix}"].zero_(), tensors[f"v{suffix}"].fill_(1)
        first = (tensors["block_table"][0, 0], 0) if "paged" in op else 0 if op == "varlen" else (0, 0)
        keys[first], values[first] = 11, 0

    sizes = {
        "batch": 1,
        "queries": 1,
        "keys": 8192,
        "key_heads": 1,
        "compute_units": 1,
        "splits": 1,
        "scale": 1.0,
    }
    no_options = {"mask": None, "padded": "", "slopes": 0, "sinks": None, "margins": (0, 0), "spare_rows": 0}
    whole = {"new": None, "rotary_pairs": None, "lengths": "none", "has_left_padding": False}
    with_values(sample(op, backend, **sizes, **no_options, **whole), one_key_leads).check()


@pytest.mark.parametrize(("q_type", "k_type"), list(itertools.product((FN, FNUZ), repeat=2)), ids=str)
def test_all_256_bytes_in_a_paged_cache(backend, q_type, k_type):
    """Key b holds the byte b. Two heads of opposite signs make its score its value."""
    keys = torch.zeros(256, 128, dtype=torch.uint8, device=backend.device)
    keys[:, 5] = torch.arange(256, device=backend.device)
    expected, pages = keys[:, 5].contiguous().view(k_type).float(), keys.view(4, 64, 128).view(k_type)
    signs = torch.tensor([[[1.0, -1.0]]], device=backend.device)
    q = signs[..., None].expand(1, 1, 2, 128).to(q_type)
    for cache in (pages, pack(pages, torch.ones(4, 64, device=backend.device)).view(k_type)):
        table, lengths = int32([[0, 1, 2, 3]], backend), int32([256], backend)
        assert_same(hipattn.paged_indexer_scores(q, cache, signs, table, lengths)[0, 0], expected)
