"""`append_kv_cache`."""

import pytest
import torch

import hipattn
from hipattn._testing.guard_pages import guarded
from tests.ops.attention.helpers import assert_same_bits

SLOTS = [14, -1, 0, 7, 15, -2, 3, 2**31 - 1]  # the cache has 15


def _make_append(backend, *, dtype=torch.float16, slot_type=torch.int64, sizes=(64, 20)):
    """The last two tokens have no slot."""
    append = {"slot_mapping": torch.tensor(SLOTS, dtype=slot_type, device=backend.device)}
    for name, size in zip("kv", sizes, strict=True):
        append[name] = backend.randn(10, 2, size, dtype=dtype)
        append[f"{name}_cache"] = backend.randn(5, 3, 2, size, dtype=dtype)
    return append


def _expected(append):
    caches = append["k_cache"].clone(), append["v_cache"].clone()
    for token, slot in enumerate(SLOTS):
        for cache, name in zip(caches, "kv", strict=True):
            if 0 <= slot < 15:
                cache[divmod(slot, 3)] = append[name][token].detach()
    return caches


def _check(append, function=hipattn.append_kv_cache):
    expected = _expected(append)
    assert function(**append) is None
    assert_same_bits((append["k_cache"], append["v_cache"]), expected)


@pytest.mark.core
@pytest.mark.parametrize("slot_type", [torch.int32, torch.int64])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_tokens_go_to_their_slots(backend, dtype, slot_type):
    append = _make_append(backend, dtype=dtype, slot_type=slot_type)
    _check({name: guarded(tensor) for name, tensor in append.items()})


def test_a_slot_past_32_bits_is_not_cut(one_of_each):
    append = _make_append(one_of_each)
    append["slot_mapping"][-1] = 2**32 + 1
    _check(append)


def test_any_strides(one_of_each):
    append = _make_append(one_of_each, sizes=(24, 24))
    side_by_side = one_of_each.randn(5, 2, 3, 48, dtype=torch.float16).transpose(1, 2)
    append["k_cache"], append["v_cache"] = side_by_side.chunk(2, -1)
    append["k"] = append["k"].mT.contiguous().mT
    append["slot_mapping"] = append["slot_mapping"].repeat_interleave(2)[::2]
    _check(append)


def test_a_bad_descale_stores_nan(one_of_each):
    append = _make_append(one_of_each)
    for name in ("k_cache", "v_cache"):
        append[name] = append[name].to(torch.float8_e4m3fn)
    hipattn.append_kv_cache(**append, k_descale=torch.tensor([1.0, 0.0], device=one_of_each.device))
    assert append["k_cache"][0, 0].cpu().float().isnan().any(1).tolist() == [False, True]


def test_the_cache_gets_a_new_version_and_no_history(one_of_each):
    append = _make_append(one_of_each)
    append["k"].requires_grad_()
    version = append["k_cache"]._version
    _check(append)
    assert append["k_cache"]._version > version
    assert not append["k_cache"].requires_grad


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(one_of_each, fresh_compiler, dynamic):
    append = _make_append(one_of_each, sizes=(16, 16))
    both = torch.stack([append["k_cache"], append["v_cache"]])
    expected = _expected(append)

    @torch.compile(fullgraph=True, dynamic=dynamic)
    def step(k, v, both, slots):
        hipattn.append_kv_cache(k, v, both[0], both[1], slots)

    step(append["k"], append["v"], both, append["slot_mapping"])
    assert_same_bits(both.unbind(), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"slot_mapping": a["slot_mapping"].float()}, "slot_mapping must be int32 or int64"),
        (lambda a: {"slot_mapping": a["slot_mapping"].repeat(2)}, "for at most k's 10 tokens"),
        (lambda a: {"v": a["v"][:9]}, r"v must have shape \[tokens, cache heads, head size\]"),
        (lambda a: {"k": a["k"].bfloat16()}, "k_cache must have k's type"),
        (lambda a: {"v_cache": a["v_cache"][:, :2]}, "v_cache must have the pages, page size and heads"),
        (lambda a: {"v_cache": a["v_cache"][:1].expand(5, -1, -1, -1)}, "v_cache is written"),
        (lambda a: {"k": a["k_cache"].flatten(0, 1)[:10]}, "k shares memory with k_cache"),
        (lambda a: {"v_descale": a["k"].new_ones(()).float()}, "v_descale is for an fp8 cache"),
    ],
)
def test_refusals_leave_the_caches_alone(one_of_each, change, message):
    append = _make_append(one_of_each)
    before = append["k_cache"].clone(), append["v_cache"].clone()
    with pytest.raises(ValueError, match=message):
        hipattn.append_kv_cache(**append | change(append))
    assert_same_bits((append["k_cache"], append["v_cache"]), before)
