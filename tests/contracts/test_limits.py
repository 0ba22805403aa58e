"""The largest sizes, and calls that are refused whole. docs/reference/rules.md has the table."""

import contextlib

import pytest
import torch

import hipattn
from hipattn._ops.kv_cache import reference as cache_reference
from hipattn.testing import emulate
from tests.ops.attention.helpers import assert_accurate, assert_same_bits, int32, make_qkv, run_and_check
from tests.ops.kv_cache.helpers import copy_of, make_call, results_of, with_kvcache

F16, I32 = torch.float16, torch.int32
MOST = 2**31 - 2**16


def vast(*size, dtype=F16):
    """One element, on the default device."""
    return torch.ones(1, dtype=dtype).expand(size)


def attend(batch=1, queries=1, heads=1, keys=1, key_heads=1, size=1, grad=False):
    q, k = vast(batch, queries, heads, size), vast(batch, keys, key_heads, size)
    return hipattn.flash_attn_func(q.requires_grad_(grad), k, k, dropout_p=0.5)


def attend_packed(sequences=1, keys=1):
    q, k, offsets = vast(1, 1, 1), vast(keys, 1, 1), vast(sequences + 1, dtype=I32)
    return hipattn.flash_attn_varlen_func(q, k, k, offsets, offsets, 1, 1)


def attend_in_slices(batch):
    return hipattn.scaled_dot_product_attention(*[vast(*batch, 1, 1, 1)] * 3)


def decode(rows=1, length=16, table=None):
    cache, block_table = vast(rows, length, 1, 0), table and vast(1, table, dtype=I32)
    return with_kvcache(vast(1, 1, 1, 0), cache, cache, block_table=block_table)


def append(batch, tokens):
    q, new, caches = vast(batch, 1, 1, 0), vast(batch, tokens, 1, 0), [vast(batch, tokens, 1, 0)] * 2
    return with_kvcache(q, *caches, new, new, cache_seqlens=vast(batch, dtype=I32))


def convolve(batch=1, channels=1, height=1, width=1, channels_out=1):
    return hipattn.conv1x1(vast(batch, channels, height, width), vast(channels_out, channels))


def select(batch=1, tokens=1, heads=1, keys=1, topk=1, **options):
    inputs = vast(batch, tokens, heads, 1), vast(batch, keys, 1), vast(batch, tokens, heads)
    return hipattn.indexer_topk(*inputs, topk, **options)


def select_paged(pages=1, page_size=1, table=1, **options):
    lengths = vast(1, table, dtype=I32), vast(1, dtype=I32)
    return hipattn.paged_indexer_topk(
        vast(1, 1, 1, 1), vast(pages, page_size, 1), vast(1, 1, 1), *lengths, 1, **options
    )


def attend_listed(tokens=1, heads=1, keys=1, topk=1):
    k = vast(1, keys, 1, 1)
    return hipattn.sparse_attention(vast(1, tokens, heads, 1), k, k, vast(1, tokens, topk, dtype=I32))


def decode_latent(pages=1, page_size=1, table=1):
    sequences = vast(1, table, dtype=I32), vast(1, dtype=I32)
    return hipattn.flash_mla_with_kvcache(
        vast(1, 1, 1, 1), vast(pages, page_size, 1, 1), *sequences, 1, None
    )[0]


# Each takes a count that may be at most MOST.
LIMITS = [
    ("the query length", lambda n: attend(queries=n)),
    ("the query length times the query heads", lambda n: attend(queries=-(-n // 4), heads=4)),
    ("the key length", lambda n: attend(keys=n)),
    ("the batch size times the heads", lambda n: attend(batch=-(-n // 4), heads=4)),
    ("for a backward pass", lambda n: attend(batch=4, queries=-(-n // 4), grad=True)),
    ("the batch size", lambda n: attend_in_slices((4, -(-n // 4)))),
    ("the batch size", lambda n: attend_packed(sequences=n)),
    ("the key length", lambda n: attend_packed(keys=n)),
    ("the key length", lambda n: decode(length=n)),
    ("the first size of k", lambda n: decode(rows=n, table=1)),
    ("the number of keys that block_table reaches", lambda n: decode(table=-(-n // 16))),
    ("the number of rows to append", lambda n: append(4, -(-n // 4))),
    ("x's number of channels", lambda n: convolve(channels=n)),
    ("output channels", lambda n: convolve(channels_out=n)),
    ("x's number of pixels", lambda n: convolve(batch=2, height=2, width=-(-n // 4))),
    ("the batch size", lambda n: select(batch=n)),
    ("the number of tokens", lambda n: select(tokens=n)),
    ("the number of heads", lambda n: select(heads=n)),
    ("the number of keys", lambda n: select(keys=n)),
    ("topk", lambda n: select(topk=n)),
    ("the number of pages", lambda n: select_paged(pages=n)),
    ("the number of keys", lambda n: select_paged(page_size=4, table=-(-n // 4))),
    ("the number of keys", lambda n: select_paged(max_keys=n)),
    ("the number of query rows", lambda n: attend_listed(tokens=-(-n // 4), heads=4)),
    ("the number of keys", lambda n: attend_listed(keys=n)),
    ("the number of the cache's slots", lambda n: decode_latent(pages=-(-n // 4), page_size=4)),
    ("that a row of block_table covers", lambda n: decode_latent(page_size=4, table=-(-n // 4))),
]
each_limit = pytest.mark.parametrize(("cause", "call"), LIMITS, ids=[cause for cause, _ in LIMITS])


@each_limit
def test_a_size_at_its_limit_is_accepted(cause, call):
    with torch.device("meta"):
        assert call(MOST).is_meta


@each_limit
@pytest.mark.parametrize("count", [MOST + 1, 2**44], ids=["just", "far"])
def test_a_size_past_its_limit_is_named_before_anything_is_allocated_or_drawn(
    one_of_each, cause, call, count
):
    generator = torch.cuda if one_of_each.is_gpu else torch
    state = generator.get_rng_state()
    if count > MOST + 1:
        cause = ""  # a factor of the product is named first
    with (
        one_of_each.device,
        pytest.raises(ValueError, match=rf"{cause}.* is \d+, but at most {MOST} is supported"),
    ):
        call(count)
    assert torch.equal(generator.get_rng_state(), state)


def test_a_list_may_have_half_as_many_entries():
    with torch.device("meta"):
        assert attend_listed(topk=MOST // 2).is_meta
        with pytest.raises(ValueError, match=f"topk is {MOST // 2 + 1}, but at most {MOST // 2} is"):
            attend_listed(topk=MOST // 2 + 1)


def test_a_product_of_sizes_does_not_wrap(one_of_each):
    with one_of_each.device, pytest.raises(ValueError, match="keys that block_table reaches"):
        decode(length=2**30, table=2**34)


@pytest.mark.parametrize("backend", ["gfx942"], indirect=True)
def test_a_compiled_graph_is_held_to_the_limits_by_its_plan(backend, fresh_compiler):
    compiled = torch.compile(hipattn.flash_attn_func, fullgraph=True, dynamic=True, backend="aot_eager")
    q, k = vast(1, 2, 1, 64), vast(1, 9, 1, 64)
    compiled(q, k, k)
    k = vast(1, MOST + 1, 1, 64)
    with pytest.raises(ValueError, match="the key length"):
        compiled(q, k, k)


def test_an_exported_length_is_not_bounded(fresh_compiler):
    class Model(torch.nn.Module):
        def forward(self, x):
            x = hipattn.conv1x1(hipattn.flash_attn_func(x, x, x).transpose(1, 3), torch.ones(8, 8)).transpose(
                1, 3
            )
            return hipattn.indexer_scores(x, x[:, :, 0], x[..., 0])

    shapes = ({1: torch.export.Dim("length")},)
    program = torch.export.export(Model(), (torch.randn(2, 5, 2, 8),), dynamic_shapes=shapes)
    assert [bounds.upper > 2**62 for bounds in program.range_constraints.values()] == [True]


@pytest.mark.parametrize("sign", [1, -1])
def test_the_farthest_position(one_of_each, sign):
    with one_of_each.device:
        assert select(causal=True, pos0=sign * 2**62).item() == (0 if sign > 0 else -1)
        for pos0 in (2**62 + 1, 2**63 - 1):
            with pytest.raises(ValueError, match=r"pos0 must lie within 2\^62 of 0"):
                select(causal=True, pos0=sign * pos0)


@pytest.mark.parametrize("backend", ["cpu", "gfx942"], indirect=True)
def test_a_dynamic_position_is_checked_when_the_graph_runs(backend, fresh_compiler):
    compiled = torch.compile(hipattn.indexer_scores, fullgraph=True, dynamic=True, backend="aot_eager")
    inputs = vast(1, 1, 1), vast(1, 1), vast(1, 1)
    assert compiled(*inputs, causal=True, pos0=5).item() == 1
    with pytest.raises(ValueError, match="pos0 must lie within"):
        compiled(*inputs, causal=True, pos0=2**63 - 1)


def test_the_last_positions_of_the_longest_cache(one_of_each):
    """Nothing may cost time or memory in proportion to the capacity."""
    call = make_call(one_of_each, (13,), capacity=16, page_size=16)
    expected = results_of(copy_of(call) | {"num_splits": 1})
    call["block_table"] = call["block_table"].expand(1, MOST // 16)
    call.update(cache_seqlens=MOST - 3, cache_leftpad=int32([MOST - 16], one_of_each), num_splits=1)
    assert_same_bits(results_of(call), expected)


@pytest.mark.parametrize("backend", ["gfx942", "gpu"], indirect=True)
def test_the_last_of_the_most_keys(backend):
    """With equal scores, the slope gives the weights, and the log-sum-exp counts the keys that were seen."""
    q, k, v = make_qkv(backend, 5, 1, batch=1, heads=1)
    options = {"causal": True, "window_left": 99, "alibi_slopes": backend.randn(1).abs() / 64}
    short, long = ([x.expand(1, keys, 1, 64) for x in (k, v)] for keys in (200, MOST))
    out, lse = torch.ops.hipattn.flash_attn(q, *long, **options)
    assert_accurate(out, q, *short, **options)
    torch.testing.assert_close(lse, run_and_check(q, *short, **options)[1])


TOO_LARGE = [
    lambda: attend(batch=2**14, queries=2**24, size=512),
    lambda: convolve(width=2**30, channels_out=2**17),
    lambda: select(tokens=2**23, topk=2**23),
]


@pytest.mark.parametrize("call", TOO_LARGE)
def test_an_allocation_failure_is_torchs(one_of_each, call):
    error, words = (
        (torch.OutOfMemoryError, "out of memory") if one_of_each.is_gpu else (RuntimeError, "allocate")
    )
    with one_of_each.device, pytest.raises(error, match=words):
        call()
    run_and_check(*make_qkv(one_of_each))


@contextlib.contextmanager
def unchanged_caches(call):
    before = copy_of(call)
    yield
    for name in ("k_cache", "v_cache"):
        assert_same_bits(call[name], before[name])


def test_an_output_that_cannot_be_allocated_leaves_the_cache(one_of_each):
    call = make_call(one_of_each, (5,) * 2**10, queries=1, capacity=8, heads=1, key_heads=1, size=512)
    with unchanged_caches(call), pytest.raises(RuntimeError, match="allocate"):
        with_kvcache(**{**call, "q": call["q"].expand(-1, 2**28, -1, -1)})


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_a_failure_after_the_append_undoes_it(backend, monkeypatch):
    def run_out(*arguments):
        raise MemoryError

    monkeypatch.setattr(cache_reference, "attend", run_out)
    call = make_call(backend, (5, 6), cache_batch_idx=[1, 1])  # the second append overwrites the first
    with unchanged_caches(call), pytest.raises(MemoryError):
        with_kvcache(**call)


@pytest.mark.parametrize("backend", ["gfx942"], indirect=True)
def test_a_kernel_that_cannot_start_leaves_the_cache(backend, monkeypatch, tmp_path):
    compiler = tmp_path / "compiler"
    compiler.write_text('#!/bin/sh\ncase "$*" in *AttentionForward*) exit 1;; esac\nexec g++ "$@"\n')
    compiler.chmod(0o700)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("HIPATTN_CACHE_DIR", str(tmp_path))
    call = make_call(backend)
    with (
        emulate("gfx942"),
        unchanged_caches(call),
        pytest.raises(RuntimeError, match=r"AttentionForward.*compile"),
    ):
        with_kvcache(**call)


def test_one_tensor_cannot_be_written_as_both_caches(one_of_each):
    call = make_call(one_of_each)
    call["v_cache"] = call["k_cache"].detach()
    with unchanged_caches(call), pytest.raises(ValueError, match="can't be the same memory"):
        with_kvcache(**call)


def test_an_append_to_a_lazy_clone_leaves_the_original(one_of_each):
    call = make_call(one_of_each)
    expected = results_of(copy_of(call))
    with unchanged_caches(call):
        clones = {name: torch._lazy_clone(call[name]) for name in ("k_cache", "v_cache")}
        assert_same_bits(results_of({**call, **clones}), expected)
