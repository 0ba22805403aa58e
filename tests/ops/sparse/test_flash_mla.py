"""The results of `flash_mla_with_kvcache` and `flash_mla_sparse_fwd`."""

from dataclasses import replace

import pytest
import torch

import hipattn
from tests.contracts.properties import Extra, Layout, MlaDecode, MlaPrefill
from tests.contracts.properties.samples import with_layout, with_values
from tests.ops.indexer.helpers import assert_same
from tests.ops.sparse import records
from tests.ops.sparse.helpers import BF16, F32, LATENT, every_type, tensors_of
from tests.ops.sparse.records import FN, FNUZ, V4, V32

pytestmark = pytest.mark.two_targets

every_record = pytest.mark.parametrize("record", [V32, V4])


def dense(backend, **fields):
    sizes = {"batch": 3, "keys": 100, "has_table": True, "group": 3, "size": 40, "value_size": 24}
    return MlaDecode(target=backend.name, **{**sizes, **fields})


def listed(backend, **fields):
    sizes = {"batch": 2, "tokens": 2, "keys": 60, "topk": 37, "page_size": 6, "sinks": F32, **LATENT}
    return dense(backend, **{**sizes, "has_table": False, **fields})


def prefill(backend, **fields):
    sizes = {"batch": 5, "keys": 60, "group": 3, "topk": 37, "size": 40, "value_size": 24, "sinks": F32}
    return MlaPrefill(target=backend.name, **{**sizes, **fields})


@pytest.mark.core
@every_type
@pytest.mark.parametrize(("tokens", "group"), [(1, 16), (3, 23)])
def test_dense_decode(backend, dtype, tokens, group):
    sizes = {"tokens": tokens, "group": group, "keys": 150, "lengths": (150, 2, 65), "page_size": 64}
    dense(backend, dtype=dtype, **sizes, **LATENT, causal=True).check()


@pytest.mark.parametrize("page_size", [1, 3, 16, 33, 1000])
def test_any_page_size(one_of_each, page_size):
    dense(one_of_each, page_size=page_size, lengths=(100, 33, 0), key_heads=2, tokens=2, sinks=F32).check()


@pytest.mark.parametrize("causal", [False, True])
def test_several_tokens_of_which_some_precede_every_key(one_of_each, causal):
    dense(one_of_each, tokens=40, keys=140, lengths=(140, 39, 1), causal=causal).check()


@pytest.mark.core
@pytest.mark.parametrize("lengths", [(900, 0, 3, 130), (1,) * 66 + (900, 70)], ids=["few", "many"])
def test_skewed_lengths_are_split(kernel_backend, lengths):
    case = dense(kernel_backend, batch=len(lengths), keys=900, lengths=lengths, tokens=2, causal=True)
    assert hipattn.explain(case.run, tensors_of(case)).tiles["key_splits"] > 1
    case.check()


@pytest.mark.parametrize("keys", [48, 320])
@pytest.mark.parametrize(
    ("name", "value"),
    [("cache_seqlens", -1), ("cache_seqlens", 321), ("block_table", -1), ("block_table", 61)],
)
def test_a_bad_length_or_page_spoils_only_its_sequence(one_of_each, keys, name, value):
    def spoil(tensors):
        tensors[name][(1, -1)[: tensors[name].dim()]] = value

    case = with_values(dense(one_of_each, keys=keys, lengths=(keys,) * 3, tokens=2, causal=True), spoil)
    assert case.run(tensors_of(case))["out"].isnan().flatten(1).all(1).tolist() == [False, True, False]
    case.check()


@pytest.mark.core
@every_record
@pytest.mark.parametrize("codes", [FN, FNUZ], ids=str)
@pytest.mark.parametrize("group", [5, 40])
def test_records(backend, record, codes, group):
    listed(backend, record=record, codes=codes, group=group, batch=1).check()


def test_scales_that_are_no_powers_of_two(backend):
    listed(backend, record=V32, has_any_scales=True).check()


@every_record
def test_records_by_a_block_table(one_of_each, record):
    listed(one_of_each, record=record, has_table=True, lengths=(60, 7), causal=True).check()


@every_record
@pytest.mark.parametrize("codes", [FN, FNUZ], ids=str)
def test_each_finite_code_is_read_exactly(backend, record, codes):
    """A token with one key gives that key."""
    keys = torch.randn(3, records.HEAD_SIZES[record], device=backend.device)
    rows = records.quantised((keys * keys.new_tensor([[1e-3], [1], [1e20]])).bfloat16(), codes)
    every = torch.arange(256, device=backend.device).to(torch.uint8)
    rows[:, 100:356] = every.masked_fill(every.view(codes).float().isnan(), 0)
    case = listed(backend, record=record, batch=1, tokens=3)
    q = torch.zeros_like(tensors_of(case)["q"])
    indices = torch.arange(3, dtype=torch.int32, device=backend.device).view(1, 3, 1)
    out = case.run({"q": q, "k": records.as_pages(rows, 3).view(codes), "indices": indices})["out"]
    assert_same(out[0, :, 0].double(), records.dequantised(rows, codes)[:, :512])


@pytest.mark.parametrize(
    ("record", "codes", "extra_codes"),
    [(V4, FNUZ, FN), (V4, FN, FNUZ), (V32, FN, FNUZ), (None, FN, FN)],
    ids=str,
)
@pytest.mark.parametrize("topk", [9, 150])
def test_an_extra_cache_with_its_own_format_page_size_and_lengths(
    one_of_each, record, codes, extra_codes, topk
):
    extra = Extra(keys=40, topk=topk, page_size=4, codes=extra_codes)
    listed(one_of_each, record=record, codes=codes, extra=extra, has_lengths=True, tokens=1, batch=3).check()


@pytest.mark.parametrize("name", ["indices", "extra_indices"])
def test_a_slot_past_its_own_cache_spoils_its_token(one_of_each, name):
    def spoil(tensors):
        tensors[name][1, 0, 3] = 60 if name == "indices" else 8

    case = with_values(listed(one_of_each, record=V4, extra=Extra(8, 5, 4)), spoil)
    assert case.run(tensors_of(case))["lse"].isnan().all(1).tolist() == [[False, False], [True, False]]
    case.check()


@every_record
@pytest.mark.parametrize(
    "layout",
    [
        Layout(gaps=(0, 0, 0, 528)),
        Layout(gaps=(0, 0, 16)),
        Layout(offset=1, side="start"),
        Layout(order=(-3,)),
    ],
    ids=["padded pages", "padded rows", "odd address", "transposed"],
)
def test_records_of_any_strides_give_the_same_bits(one_of_each, record, layout):
    case = listed(one_of_each, record=record, batch=1, extra=Extra(9, 7, 3, FNUZ), repeats_dense=True)
    with_layout(case, layout, ["k", "extra_k"]).check()


@pytest.mark.parametrize("stored", [torch.uint8, torch.int8, FN], ids=str)
@pytest.mark.parametrize("codes", [(FNUZ, FN), (FN, FNUZ)], ids=str)
def test_a_flag_tells_each_caches_format(one_of_each, stored, codes):
    case = listed(one_of_each, record=V4, batch=1, codes=codes[0], extra=Extra(9, 7, 3, codes[1]), sinks=None)
    tensors = tensors_of(case)
    out, lse = hipattn.flash_mla_with_kvcache(
        *(tensors["q"], tensors["k"].view(stored), None, None, 512, *hipattn.get_mla_metadata(1, x=2)),
        is_fp8_kvcache=True,
        indices=tensors["indices"],
        extra_k_cache=tensors["extra_k"].view(stored),
        extra_indices_in_kvcache=tensors["extra_indices"],
        k_cache_is_fnuz=codes[0] == FNUZ,
        extra_k_cache_is_fnuz=codes[1] == FNUZ,
    )
    assert_same({"out": out, "lse": lse}, case.run(tensors))


def test_indices_make_the_table_and_its_lengths_idle(one_of_each):
    case = listed(one_of_each, record=V32, batch=1)
    tensors, idle = tensors_of(case), torch.full((1, 1), -1, dtype=torch.int32, device=one_of_each.device)
    assert_same(case.run({**tensors, "block_table": idle, "cache_seqlens": idle[0]}), case.run(tensors))


@pytest.mark.core
@every_type
def test_sparse_prefill(backend, dtype):
    prefill(backend, dtype=dtype, **LATENT, batch=3, group=64, has_lengths=True).check()


@pytest.mark.parametrize("topk", [37, 300])
def test_prefill_skips_indices_past_the_keys_and_clamps_lengths(one_of_each, topk):
    def stray(tensors):
        tensors["indices"][:, 0, 1], tensors["indices"][:, 0, 4] = 60, 2**31 - 1
        tensors["lengths"].copy_(torch.tensor([-1, 0, 5, topk, 2**31 - 1]))

    case = with_values(prefill(one_of_each, topk=topk, has_lengths=True), stray)
    tensors = tensors_of(case)
    results = case.run(tensors)
    assert all(error.share <= 1 for error in case.errors(tensors, results).values())
    assert not results["out"][:2].any()
    assert (results["lse"][:2] == torch.inf).all()
    assert (results["max_logits"][:2] == -torch.inf).all()


@pytest.mark.parametrize("topk", [37, 300])
@pytest.mark.parametrize("make", [prefill, listed])
def test_infinite_sinks_change_only_the_output(one_of_each, make, topk):
    case = make(one_of_each, topk=topk, group=2, size=40, value_size=24, sinks=None)
    tensors = tensors_of(case)
    tensors["indices"][0] = -1
    expected = case.run(tensors)
    expected["out"][:, :, 1] = 0
    sinks = torch.tensor([-torch.inf, torch.inf], device=one_of_each.device)
    assert_same(case.run({**tensors, "sinks": sinks}), expected)


@pytest.mark.parametrize("make", [prefill, dense, listed])
def test_huge_logits(one_of_each, make):
    make(one_of_each, dtype=BF16, spread=2**15, baseline_in_float32=True, keys=200).check()


@every_record
@pytest.mark.parametrize("group", [16, 128])
def test_a_models_sizes(gpu, record, group):
    sizes = {"batch": 9, "keys": 5000, "group": group, "page_size": 64, "repeats_dense": True}
    case = listed(gpu, record=record, topk=2048, has_lengths=True, **sizes)
    case.check()
    replace(case, topk=128, extra=Extra(3000, 1024, 2, FNUZ)).check()
    replace(case, record=None, size=records.HEAD_SIZES[record], has_table=True, causal=True).check()


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_transposed_queries_give_the_reference_the_same_bits(backend):
    case = prefill(backend, batch=6, group=2, size=65, topk=32, repeats_dense=True, dtype=F32)
    with_layout(case, Layout(order=(-3, -2, -1, -4)), ["q"]).check()


def test_prefill_refuses_several_key_heads():
    q, kv = torch.zeros(2, 3, 2, 576, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=r"kv must be \[keys, 1, head size\], but has shape \[3, 2, 576\]"):
        hipattn.flash_mla_sparse_fwd(q, kv, torch.zeros(3, 1, 4, dtype=torch.int32), 1.0)
