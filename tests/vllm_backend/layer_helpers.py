"""Drives vLLM's attention layers as its model runner does, and judges them against float64."""

from dataclasses import dataclass, field
from itertools import accumulate, count

import torch
from vllm.config import AttentionConfig, CacheConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheTensor,
    compute_layout_strides,
    create_kv_cache_views,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from tests.ops.attention.helpers import assert_accurate

HEADS, KEY_HEADS, SIZE, SCALE = 4, 2, 64, 0.1
POSITIONS = 512  # of the cache, and the most that a request may have

SLOPES = [0.5, 0.25, 0.125, 0.0625]
SINKS = torch.tensor([-1.0, 0.5, 2.0, 4.0])

# vLLM's arguments, and what they mean to `flash_attn`
OPTIONS = {
    "plain": ({}, {}),
    "window": ({"per_layer_sliding_window": 20}, {"window_left": 19}),
    "window-of-1": ({"per_layer_sliding_window": 1}, {"window_left": 0}),
    "softcap": ({"logits_soft_cap": 1.5}, {"softcap": 1.5}),
    "alibi": ({"alibi_slopes": SLOPES}, {"alibi_slopes": torch.tensor(SLOPES)}),
    "sinks-and-window": (
        {"sinks": torch.nn.Parameter(SINKS.half()), "per_layer_sliding_window": 20},
        {"sinks": SINKS, "window_left": 19},
    ),
}


@dataclass
class Request:
    """Every token that it will have. A step takes the next few."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    pages: list = field(default_factory=list)
    done: int = 0


class Runner:
    def __init__(
        self,
        backend="HIPATTN",
        dtype=torch.float16,
        cache_dtype="auto",
        block_size=16,
        layout=KVCacheLayout.LBNHC,
    ):
        self.dtype, self.block_size, self.layout = dtype, block_size, layout
        self.config = VllmConfig(
            attention_config=AttentionConfig(backend=backend),
            cache_config=CacheConfig(block_size=block_size, cache_dtype=cache_dtype),
        )
        self.page_count = POSITIONS // block_size
        self.free_pages = (1 + torch.randperm(self.page_count - 1)).tolist()  # Page 0 is vLLM's null block.
        self.names = (f"layers.{index}.attn" for index in count())

    def layer(self, kind=Attention, size=SIZE, **options):
        with set_current_vllm_config(self.config), set_default_torch_dtype(self.dtype):
            layer = kind(
                HEADS,
                size,
                SCALE,
                num_kv_heads=KEY_HEADS,
                cache_config=self.config.cache_config,
                prefix=next(self.names),
                **options,
            )
        layer.kv_cache = self.cache_of(layer)
        return layer

    def spec_of(self, layer):
        return AttentionSpec(
            block_size=self.block_size,
            num_kv_heads=KEY_HEADS,
            head_size=layer.head_size,
            head_size_v=layer.head_size_v,
            dtype=torch.uint8 if layer.kv_cache_dtype == "fp8" else self.dtype,
        )

    def cache_of(self, layer):
        """The second of three layers in one allocation. What is never written is NaN."""
        spec = self.spec_of(layer)
        size = 3 * self.page_count * spec.page_size_bytes
        layer_stride, block_stride, *_ = compute_layout_strides(spec, self.page_count, 3, self.layout)
        placement = KVCacheTensor(size, ["a", "b", "c"], layer_stride, block_stride)
        is_fnuz = getattr(layer.impl, "fp8_dtype", None) == torch.float8_e4m3fnuz
        self.memory = torch.full([size], -128 if is_fnuz else -1, dtype=torch.int8)
        return create_kv_cache_views(self.memory, spec, self.page_count, self.layout, placement)[1]

    def request(self, tokens, size=SIZE, value_size=SIZE):
        shapes = (HEADS, size), (KEY_HEADS, size), (KEY_HEADS, value_size)
        pages = [self.free_pages.pop() for _ in range(0, tokens, self.block_size)]
        return Request(*(torch.randn(tokens, *shape).to(self.dtype) for shape in shapes), pages)

    def batch(self, work, spare_requests=0, spare_tokens=0, causal=True):
        """`work` pairs requests with their numbers of new tokens. The spares are padding, as for a graph."""
        requests = len(work) + spare_requests
        lengths = [new for _, new in work] + [0] * spare_requests
        ends = [request.done + new for request, new in work] + [0] * spare_requests
        table = torch.zeros(requests, self.page_count, dtype=torch.int32)
        slots = []
        for row, (request, new) in zip(table, work, strict=False):
            row[: len(request.pages)] = torch.tensor(request.pages)
            for position in range(request.done, request.done + new):
                page, offset = divmod(position, self.block_size)
                slots.append(request.pages[page] * self.block_size + offset)
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        return CommonAttentionMetadata(
            query_start_loc=offsets,
            query_start_loc_cpu=offsets.clone(),
            seq_lens=torch.tensor(ends, dtype=torch.int32),
            seq_lens_cpu_upper_bound=torch.tensor(ends, dtype=torch.int32),
            num_reqs=requests,
            num_actual_tokens=len(slots) + spare_tokens,
            max_query_len=max(lengths),
            max_seq_len=max(ends),
            block_table_tensor=table,
            slot_mapping=torch.tensor(slots + [-1] * spare_tokens),
            causal=causal,
        )

    def builder_of(self, layer):
        builder = layer.get_attn_backend().get_builder_cls()
        return builder(self.spec_of(layer), [layer.layer_name], self.config, torch.device("cpu"))

    def call(self, layer, work, metadata, slot_mapping, tokens):
        """q, k and v are views of one projection, as in a model. Its padding is NaN."""
        rows = [
            torch.cat(
                [each[request.done :][:new].flatten(1) for each in (request.q, request.k, request.v)], 1
            )
            for request, new in work
        ]
        qkv = torch.cat(rows)
        qkv = torch.cat([qkv, qkv.new_full((tokens - len(qkv), qkv.size(1)), torch.nan)])
        widths = HEADS * layer.head_size, KEY_HEADS * layer.head_size, KEY_HEADS * layer.head_size_v
        name = layer.layer_name
        context = set_forward_context({name: metadata}, self.config, slot_mapping={name: slot_mapping})
        with context, torch.inference_mode():
            out = layer(*qkv.split(widths, 1)).view(tokens, HEADS, -1)
        for request, new in work:
            request.done += new
        return out

    def step(self, layer, work, spare_tokens=0, **options):
        """Each request's rows of the result."""
        batch = self.batch(work, **options)
        metadata = self.builder_of(layer).build(0, batch)
        out = self.call(layer, work, metadata, batch.slot_mapping, batch.num_actual_tokens + spare_tokens)
        return out[: batch.num_actual_tokens].split([new for _, new in work])


def assert_attends(out, request, causal=True, stored=lambda k, v: (k, v), **options):
    """`out` is the attention of the request's latest tokens to all that it has had."""
    k, v = stored(request.k[: request.done], request.v[: request.done])
    q = request.q[request.done - len(out) : request.done]
    assert_accurate(out[None], q[None], k[None], v[None], None, SCALE, causal, **options)


def serve(runner, layer, sizes=(SIZE, SIZE), causal=True, **expected):
    """Chunks of prompts, decodes and drafts to verify, in shared batches that are padded."""
    a, b, c = (runner.request(tokens, *sizes) for tokens in (90, 30, 40))
    for work in ([(a, 50), (b, 23)], [(b, 1), (a, 35), (c, 33)], [(a, 4), (b, 1), (c, 1)], [(c, 1), (a, 1)]):
        outs = runner.step(layer, work, spare_tokens=3, causal=causal)
        for out, (request, _) in zip(outs, work, strict=True):
            assert_attends(out, request, causal, **expected)
