"""vLLM's `Attention`, with our backend selected by name."""

import contextlib
import dataclasses

import pytest
import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import (
    ChunkedLocalAttention,
    CrossAttention,
    EncoderOnlyAttention,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.kv_cache_layout import KVCacheLayout

import hipattn
from tests.ops.attention.helpers import assert_accurate, assert_same_bits
from tests.vllm_backend.layer_helpers import OPTIONS, SCALE, Request, Runner, assert_attends, serve


@pytest.fixture(params=["cpu", "gfx942", "gfx1201"])
def backend(request):
    with contextlib.nullcontext() if request.param == "cpu" else hipattn.testing.emulate(request.param):
        yield


@pytest.mark.parametrize("name", OPTIONS)
def test_options(backend, name):
    given, meaning = OPTIONS[name]
    runner = Runner()
    serve(runner, runner.layer(**given), **meaning)


@pytest.mark.parametrize("layout", KVCacheLayout, ids=lambda layout: layout.name)
def test_every_layout_leaves_other_layers_alone(backend, layout):
    runner = Runner(layout=layout)
    layer = runner.layer()
    serve(runner, layer)
    layer.kv_cache.view(torch.int16).fill_(-1)
    assert runner.memory.eq(-1).all()


@pytest.mark.parametrize("block_size", [1, 24, 128])
def test_block_sizes(backend, block_size):
    runner = Runner(block_size=block_size)
    serve(runner, runner.layer())


@pytest.mark.parametrize(("dtype", "cache_dtype"), [(torch.bfloat16, "bfloat16"), (torch.float32, "auto")])
def test_types(backend, dtype, cache_dtype):
    runner = Runner(dtype=dtype, cache_dtype=cache_dtype)
    serve(runner, runner.layer())


@pytest.mark.parametrize(("size", "value_size"), [(80, 80), (192, 128), (512, 512)])
def test_head_sizes(backend, size, value_size):
    runner = Runner()
    layer = runner.layer(size=size, head_size_v=value_size)
    assert layer.get_attn_backend().supports_head_size_v(size, value_size)
    serve(runner, layer, sizes=(size, value_size))


@pytest.mark.parametrize(
    ("k_scale", "v_scale"), [(0.25, 2.0**-8), ([0.5, 0.125], [2.0, 0.25])], ids=["saturating", "per-head"]
)
def test_fp8(backend, fp8_dtype, k_scale, v_scale):
    runner = Runner(cache_dtype="fp8")
    layer = runner.layer()
    layer._k_scale, layer._v_scale = torch.tensor(k_scale), torch.tensor(v_scale)
    largest = torch.finfo(fp8_dtype).max

    def rounded(values, scale):
        scale = scale.view(-1, 1)
        return ((values / scale).clamp(-largest, largest).to(fp8_dtype).float() * scale).half()

    serve(runner, layer, stored=lambda k, v: (rounded(k, layer._k_scale), rounded(v, layer._v_scale)))


def test_a_bidirectional_decoder_has_its_window_on_both_sides(backend):
    runner = Runner()
    serve(runner, runner.layer(per_layer_sliding_window=9), causal=False, window_left=8, window_right=8)


def test_a_cached_prefix_is_shared(backend):
    runner = Runner()
    layer, first, second = runner.layer(), runner.request(50), runner.request(45)
    runner.step(layer, [(first, 49)])
    second.k[:32], second.v[:32], second.pages[:2], second.done = (
        first.k[:32],
        first.v[:32],
        first.pages[:2],
        32,
    )
    for out, request in zip(runner.step(layer, [(first, 1), (second, 13)]), (first, second), strict=True):
        assert_attends(out, request)


def test_rejected_drafts_are_forgotten(backend):
    runner = Runner()
    layer, request = runner.layer(), runner.request(36)
    runner.step(layer, [(request, 30)])
    runner.step(layer, [(request, 6)])
    request.done = 31
    request.k[31:], request.v[31:] = -request.k[31:], -request.v[31:]
    assert_attends(*runner.step(layer, [(request, 2)]), request)


def test_pages_that_left_the_window_are_not_used(backend):
    runner = Runner()
    layer, request = runner.layer(per_layer_sliding_window=20), runner.request(70)
    runner.step(layer, [(request, 67)])
    request.pages[:3] = [0, 0, 0]
    assert_attends(*runner.step(layer, [(request, 3)]), request, window_left=19)


def test_a_layer_reads_the_cache_of_another(backend):
    runner = Runner()
    owner, request = runner.layer(), runner.request(40)
    reader = runner.layer(kv_sharing_target_layer_name=owner.layer_name)
    reader.kv_cache = owner.kv_cache
    runner.step(owner, [(request, 40)])
    other_keys = dataclasses.replace(request, k=-request.k, v=-request.v, done=0)
    assert_attends(*runner.step(reader, [(other_keys, 40)]), request)


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
@pytest.mark.parametrize("window", [None, 9])
def test_encoder(backend, window, cache_dtype):
    runner = Runner(cache_dtype=cache_dtype)
    layer = runner.layer(EncoderOnlyAttention, per_layer_sliding_window=window)
    layer.kv_cache = torch.tensor([])
    work = [(runner.request(tokens), tokens) for tokens in (37, 1, 70)]
    reach = window - 1 if window else -1
    for out, (request, _) in zip(runner.step(layer, work, spare_tokens=2), work, strict=True):
        assert_attends(out, request, causal=False, window_left=reach, window_right=reach)


def test_cross_attention(backend):
    runner = Runner()
    layer, encoded = runner.layer(CrossAttention), runner.request(45)
    for done, new, keys in ((0, 3, (encoded.k, encoded.v)), (3, 1, (None, None))):
        encoded.done = done
        lengths = torch.tensor([45], dtype=torch.int32)
        batch = runner.batch([(encoded, new)]).replace(
            encoder_seq_lens=lengths, encoder_seq_lens_cpu=lengths.numpy()
        )
        q = encoded.q[done : done + new]
        metadata = {layer.layer_name: runner.builder_of(layer).build(0, batch)}
        with set_forward_context(metadata, runner.config, slot_mapping={}), torch.inference_mode():
            out = layer(q, *keys).view(q.shape)
        assert_accurate(out[None], q[None], encoded.k[None], encoded.v[None], None, SCALE)


def test_chunked_local_attention(backend):
    runner = Runner()
    layer, request = runner.layer(ChunkedLocalAttention, attention_chunk_size=32), runner.request(50)
    runner.step(layer, [(request, 20)])
    (out,) = runner.step(layer, [(request, 30)])
    assert_attends(out[:12], dataclasses.replace(request, done=32))
    assert_attends(out[12:], Request(request.q[32:], request.k[32:], request.v[32:], done=18))


def test_metadata_made_for_a_capture_serves_any_later_batch(backend):
    """A replayed graph runs no builder: it keeps the host's numbers, and sees new contents in the buffers."""
    runner = Runner()
    layer, requests, tokens = runner.layer(), 4, 48
    builder = runner.builder_of(layer)
    assert builder.get_cudagraph_support(runner.config, runner.spec_of(layer)) == AttentionCGSupport.ALWAYS
    buffers = runner.batch([(runner.request(1), 1) for _ in range(requests)], spare_tokens=tokens - requests)
    metadata = builder.build_for_cudagraph_capture(buffers)

    a, b = runner.request(90), runner.request(12)
    for work in ([(a, 48)], [(b, 10), (a, 37)], [(a, 1), (b, 1)]):
        lengths = [new for _, new in work]
        batch = runner.batch(work, requests - len(work), tokens - sum(lengths))
        for name in ("query_start_loc", "seq_lens", "block_table_tensor", "slot_mapping"):
            getattr(buffers, name).copy_(getattr(batch, name))
        builder.update_draft_decode_metadata(metadata)
        out = runner.call(layer, work, metadata, buffers.slot_mapping, tokens)
        *outs, padding = out.split([*lengths, tokens - sum(lengths)])
        assert not padding.any()
        for rows, (request, _) in zip(outs, work, strict=True):
            assert_attends(rows, request)


@pytest.mark.parametrize("target", ["gfx942", "gfx1201"])
@pytest.mark.parametrize(
    ("cache", "options"),
    [
        ({}, {}),
        ({"cache_dtype": "fp8"}, {}),
        ({"block_size": 64, "dtype": torch.bfloat16}, {"size": 128}),
        ({}, {"size": 256}),
        ({}, OPTIONS["softcap"][0] | OPTIONS["alibi"][0]),
    ],
    ids=["plain", "fp8", "large-pages", "256", "softcap-and-alibi"],
)
def test_batch_invariance(target, cache, options, monkeypatch):
    """Where vLLM cuts a prompt depends on the rest of the batch, so the cuts must not change a bit either."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    runner = Runner(**cache)
    layer = runner.layer(**options)
    request, other = (runner.request(tokens, layer.head_size, layer.head_size) for tokens in (201, 150))
    with hipattn.testing.emulate(target):
        alone = [runner.step(layer, [(request, new)])[0] for new in (200, 1)]
        for chunks in ([200, 1], [64, 100, 37], [7, 190, 1, 1, 2]):
            request.done = other.done = 0
            in_company = [runner.step(layer, [(other, 30), (request, new)])[1] for new in chunks]
            assert_same_bits(torch.cat(in_company), torch.cat(alone))
