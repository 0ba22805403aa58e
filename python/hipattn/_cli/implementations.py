"""For each workload: random data, hipattn's call, and its peers' ways to compute the same."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import hipattn
from hipattn._cli import aiter_peer, calls, flash_attn_peer, flex_peer, packages, sdpa_peer, sparse_step
from hipattn._cli.masks import Mask
from hipattn._cli.paged_step import PagedStep
from hipattn._cli.scoring import Scoring
from hipattn._cli.workloads import Attention, Conv, Indexer, Paged, Sparse, Workload

_SDPA_BACK_ENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
# torch's unfused attention, timed only where no fused back end runs, as on RDNA2.
LAST_RESORT = "math"
SLOW_TO_COMPILE = "flex"
PEERS = [
    *_SDPA_BACK_ENDS,
    "varlen",
    SLOW_TO_COMPILE,
    LAST_RESORT,
    "conv2d",
    "gemm",
    "triton",
    "eager",
    "bf16",
    "topk",
    *packages.MODULES,
]
_MOST_UNFUSED_SCORES = 1 << 30
_EAGER_INDEXER_PRODUCTS = 1 << 29  # held at once


class Implementations(NamedTuple):
    ours: calls.Call
    peers: dict[str, Callable[[], calls.Outputs]]
    """Each pays for any copy that it needs."""


def implementations_for(workload: Workload, device: torch.device) -> Implementations:
    randn = calls.Random(device)
    if isinstance(workload, Attention):
        return _attention(workload, randn)
    if isinstance(workload, Paged):
        return _paged(workload, randn)
    if isinstance(workload, Sparse):
        return _sparse(workload, randn)
    return _conv(workload, randn) if isinstance(workload, Conv) else _indexer(workload, randn)


@contextmanager
def peer_settings() -> Iterator[None]:
    """Convolutions search for their fastest algorithm, and keep fp32 accuracy as hipattn does."""
    if torch.version.hip:
        # Without it, torch hides its fused attention on several Radeon targets.
        os.environ.setdefault("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "1")
    # On ROCm, these flags are MIOpen's.
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        yield


def _attention(shape: Attention, randn: calls.Random) -> Implementations:
    def operand(length: int, heads: int) -> Tensor:
        sizes = {"b": shape.batch, "s": length, "h": heads, "d": shape.size}
        stored = randn(*(sizes[dim] for dim in shape.layout), dtype=shape.dtype)
        return stored.permute([shape.layout.index(dim) for dim in "bshd"])

    q = operand(shape.queries, shape.heads)
    k, v = (operand(shape.keys, shape.key_heads) for _ in "kv")
    scoring = _scoring(shape, randn, q.device)
    grad = operand(shape.queries, shape.heads) if shape.backward else None

    @cache
    def prepared(prepare: Callable[..., Callable[..., Tensor]]) -> Callable[..., Tensor]:
        """A peer makes its mask in its first call, which is not timed."""
        return prepare(q.transpose(1, 2), k.transpose(1, 2), scoring)

    def passes(attend: Callable[..., Tensor]) -> calls.Outputs:
        return [attend(q, k, v)] if grad is None else calls.with_gradients(attend, [q, k, v], grad)

    def peer(prepare: Callable[..., Callable[..., Tensor]]) -> calls.Outputs:
        def attend(*operands: Tensor) -> Tensor:
            dense = (_head_innermost(x.transpose(1, 2)) for x in operands)
            return prepared(prepare)(*dense).transpose(1, 2)

        return passes(attend)

    def sdpa(back_end: SDPBackend) -> calls.Outputs:
        with sdpa_kernel(back_end):
            return peer(sdpa_peer.prepare)

    if grad is None:
        ours = calls.attention(q, k, v, scoring)
    else:
        ours = calls.attention_gradients(q, k, v, grad, scoring, shape.wanted)
    peers: dict[str, Callable[[], calls.Outputs]] = {
        name: partial(sdpa, back_end) for name, back_end in _SDPA_BACK_ENDS.items()
    }
    peers[SLOW_TO_COMPILE] = partial(peer, flex_peer.prepare)
    if shape.batch * shape.heads * shape.queries * shape.keys <= _MOST_UNFUSED_SCORES:
        peers[LAST_RESORT] = partial(sdpa, SDPBackend.MATH)
    for name, dense in {"flash-attn": flash_attn_peer.dense, "aiter": aiter_peer.dense}.items():
        peers[name] = _set_up_once(
            partial(dense, shape, scoring, q.device),
            lambda attend: passes(lambda *operands: attend(*map(_head_innermost, operands))),
        )
    return Implementations(ours, peers)


def _head_innermost(x: Tensor) -> Tensor:
    """As every fused peer needs it."""
    return x if x.stride(3) == 1 else x.contiguous()


def _set_up_once(
    set_up: Callable[[], Callable[..., Tensor]], use: Callable[[Callable[..., Tensor]], calls.Outputs]
) -> Callable[[], calls.Outputs]:
    """A package is imported and set up in its first call, which is not timed."""
    once = cache(set_up)
    return lambda: use(once())


def _scoring(shape: Attention, randn: calls.Random, device: torch.device) -> Scoring:
    mask = _mask(shape.mask, shape, randn, device) if shape.mask else None
    is_sparse = shape.mask and shape.mask.kind == "blocks"
    mask, blocks = (None, mask) if is_sparse else (mask, None)
    slopes = torch.logspace(-8 / shape.heads, -8, shape.heads, base=2).to(device) if shape.alibi else None
    return Scoring(mask, shape.causal, shape.window, shape.softcap, slopes, shape.dropout, blocks)


def _mask(mask: Mask, shape: Attention, randn: calls.Random, device: torch.device) -> Tensor:
    size = mask.shape(shape.batch, shape.heads, shape.queries, shape.keys)
    if mask.is_additive:
        return randn(*size, dtype=shape.dtype)
    if mask.is_random:
        return randn.chances(*size) < mask.amount
    first, end = (bound.to(device) for bound in mask.bounds(shape.batch, shape.queries, shape.keys))
    keys = torch.arange(shape.keys, device=device)
    return (first <= keys) & (keys < end)


def _paged(shape: Paged, randn: calls.Random) -> Implementations:
    step = PagedStep(shape, randn)

    def sdpa(back_end: SDPBackend) -> calls.Outputs:
        with sdpa_kernel(back_end):
            return step.sdpa_for_each_sequence()

    # Not cudnn, which builds a plan for each length, nor efficient, which takes no grouped heads.
    peers: dict[str, Callable[[], calls.Outputs]] = {
        "flash": partial(sdpa, SDPBackend.FLASH_ATTENTION),
        "varlen": step.packed_flash,
        LAST_RESORT: partial(sdpa, SDPBackend.MATH),
    }
    if shape.cache_dtype != torch.bfloat16:
        peers["bf16"] = step.ours_on_wide_cache()
    for name, paged in {
        "flash-attn": flash_attn_peer.paged,
        "aiter": aiter_peer.paged_decode,
        "aiter-triton": aiter_peer.paged_in_triton,
    }.items():
        peers[name] = _set_up_once(partial(paged, step), lambda attend: step.split(attend()))
    return Implementations(step.ours(), peers)


def _sparse(shape: Sparse, randn: calls.Random) -> Implementations:
    inputs, ours, grad = sparse_step.inputs_and_ours(shape, randn)
    mla = _set_up_once(partial(aiter_peer.mla, shape, inputs), lambda attend: [attend()])
    return Implementations(ours, {"eager": partial(sparse_step.eager, inputs, grad), "aiter": mla})


def _image(shape: Conv, randn: calls.Random) -> Tensor:
    batch, channels, height, width = shape.batch, shape.channels, shape.height, shape.width
    draw = partial(randn, dtype=shape.dtype)
    layouts: dict[str, Callable[[], Tensor]] = {
        "nchw": lambda: draw(batch, channels, height, width),
        "nhwc": lambda: draw(batch, height, width, channels).permute(0, 3, 1, 2),
        "channel-slice": lambda: draw(batch, 3 * channels, height, width)[:, channels : 2 * channels],
        "crop": lambda: draw(batch, channels, height + 2, width + 2)[:, :, 1:-1, 1:-1],
        "hw-transposed": lambda: draw(batch, channels, width, height).mT,
    }
    return layouts[shape.layout]()


def _conv(shape: Conv, randn: calls.Random) -> Implementations:
    x = _image(shape, randn)
    weight = randn(shape.filters, shape.channels, 1, 1, dtype=shape.dtype, std=shape.channels**-0.5)
    bias = randn(shape.filters, dtype=shape.dtype)

    def gemm() -> calls.Outputs:
        pixels, matrix = x[:, :, :: shape.stride, :: shape.stride], weight.flatten(1)
        batch, _, height, width = pixels.shape
        if shape.layout == "nhwc":
            out = F.linear(pixels.permute(0, 2, 3, 1).flatten(0, 2), matrix, bias)
            return [out.view(batch, height, width, -1).permute(0, 3, 1, 2)]
        out = torch.baddbmm(bias[:, None], matrix.expand(batch, -1, -1), pixels.flatten(2))
        return [out.view(batch, -1, height, width)]

    peers = {"conv2d": lambda: [F.conv2d(x, weight, bias, shape.stride)], "gemm": gemm}
    return Implementations(calls.conv1x1(x, weight, bias, shape.stride), peers)


def _indexer(shape: Indexer, randn: calls.Random) -> Implementations:
    if shape.dtype == torch.float8_e4m3fn:
        return _fp8_indexer(shape, randn)
    q = randn(shape.batch, shape.tokens, shape.heads, shape.size, dtype=shape.dtype)
    k = randn(shape.batch, shape.keys, shape.size, dtype=shape.dtype)
    weights = randn(shape.batch, shape.tokens, shape.heads, dtype=torch.float32)
    if shape.topk:
        return _topk(shape, q, k, weights)
    step = max(_EAGER_INDEXER_PRODUCTS // (shape.batch * shape.heads * shape.keys), 1)

    def eager() -> calls.Outputs:
        scores = weights.new_empty(shape.batch, shape.tokens, shape.keys)
        for first in range(0, shape.tokens, step):
            chunk = slice(first, first + step)
            scores[:, chunk] = torch.einsum(
                "bth,bthn->btn",
                weights[:, chunk].to(q.dtype),
                torch.einsum("bthd,bnd->bthn", q[:, chunk], k).relu_(),
            )
        if shape.causal:
            ends = (shape.pos0 + 1 + torch.arange(shape.tokens, device=q.device)) // shape.ratio
            scores.masked_fill_(torch.arange(shape.keys, device=q.device) >= ends[:, None], -torch.inf)
        return [scores]

    def fused() -> calls.Outputs:
        from hipattn._cli import triton_indexer  # Not every torch comes with Triton.

        return [triton_indexer.scores(q, k, weights, **_causal(shape))]

    ours = calls.indexer_scores(q, k, weights, round_to_half=shape.dtype == torch.float32, **_causal(shape))
    return Implementations(ours, {"eager": eager, "triton": fused} if q.is_cuda else {"eager": eager})


def _topk(shape: Indexer, q: Tensor, k: Tensor, weights: Tensor) -> Implementations:
    """The peer selects from hipattn's scores."""

    def peer() -> calls.Outputs:
        return [hipattn.indexer_scores(q, k, weights).topk(shape.topk, sorted=shape.sorted).indices]

    return Implementations(calls.indexer_topk(q, k, weights, shape.topk, shape.sorted), {"topk": peer})


def _causal(shape: Indexer) -> dict[str, Any]:
    return {"causal": shape.causal, "pos0": shape.pos0, "ratio": shape.ratio}


def _fp8_indexer(shape: Indexer, randn: calls.Random) -> Implementations:
    """The peer is hipattn itself, on dense bfloat16."""
    q = randn(shape.batch, shape.tokens, shape.heads, shape.size).to(shape.dtype)
    k = randn(shape.batch, shape.keys, shape.size).to(shape.dtype)
    weights = randn(shape.batch, shape.tokens, shape.heads, dtype=torch.float32)
    k_scale = randn(shape.batch, shape.keys, dtype=torch.float32).abs()
    wide = q.bfloat16(), (k.float() * k_scale.unsqueeze(2)).bfloat16(), weights
    ours = calls.indexer_scores(q, k, weights, k_scale=k_scale, **_causal(shape))

    if shape.page_size:
        pages = shape.batch * shape.keys // shape.page_size
        order = randn(pages, dtype=torch.float32).argsort()
        cache = torch.cat([x.view(torch.uint8).view(pages, -1) for x in (k, k_scale)], dim=1)[order]
        table = order.argsort().view(shape.batch, -1).int()
        lengths = table.new_full((shape.batch, shape.tokens), shape.keys)
        paged = q, cache.view(pages, shape.page_size, 1, -1), weights, table, lengths
        ours.run = lambda: [hipattn.paged_indexer_scores(*paged)]
    return Implementations(ours, {"bf16": lambda: [hipattn.indexer_scores(*wide, **_causal(shape))]})
