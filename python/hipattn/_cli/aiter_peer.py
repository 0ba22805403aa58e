"""AMD's aiter as a peer. Each function sets a call up, and returns what is timed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hipattn._cli import packages, packing
from hipattn._cli.gathering import Gathering
from hipattn._cli.paged_step import PagedStep
from hipattn._cli.scoring import Scoring
from hipattn._cli.workloads import Attention, Sparse

_PARTITION = 256  # keys, of which its decode kernel keeps a partial result
_MLA_SIZES = 576, 512


def dense(shape: Attention, scoring: Scoring, device: torch.device) -> packing.Attend:
    package = packages.aiter()
    shape = packing.with_causal_flag(shape)
    options: dict[str, Any] = {
        "dropout_p": shape.dropout,
        "causal": shape.causal,
        "window_size": (*shape.window, 0),  # and no sink
        "alibi_slopes": scoring.slopes,
        "deterministic": False,  # Its default is the slower backward pass.
        "return_lse": shape.backward,  # which that pass requires
    }

    def call(function: Callable[..., Any], *arguments: Any, **more: Any) -> Tensor:
        result = function(*arguments, **options, **more)
        return result[0] if shape.backward else result  # type: ignore[no-any-return]

    if shape.softcap and shape.backward:
        raise NotImplementedError("its backward pass has no softcap")
    if not shape.softcap and (not shape.mask or shape.mask.kind == "shared-bias"):
        return partial(call, package.flash_attn_func, bias=scoring.mask if shape.mask else None)
    varlen = partial(call, package.flash_attn_varlen_func, logits_soft_cap=shape.softcap)
    return packing.packed(varlen, shape, device)


def paged_decode(step: PagedStep) -> Callable[[], Tensor]:
    package, shape, q = packages.aiter(), step.shape, step.q
    if max(shape.queries) > 1 or _PARTITION % shape.page_size:
        raise NotImplementedError(f"it takes one query a sequence, and pages that divide {_PARTITION}")
    caches, descales = _in_own_fp8(step)
    k_scale, v_scale = descales or [q.new_ones(1, dtype=torch.float32)] * 2
    partitions = len(q) * shape.heads * -(-max(shape.keys) // _PARTITION)
    # Each has an output, a sum and a maximum.
    workspace = q.new_empty(partitions * (shape.size * q.element_size() + 8), dtype=torch.uint8)
    return partial(
        package.paged_attention_v1,
        torch.empty_like(q),
        workspace,
        q,
        *caches,
        scale=shape.size**-0.5,
        block_tables=step.table,
        cu_query_lens=step.query_starts,
        context_lens=step.lengths,
        max_context_len=max(shape.keys),
        alibi_slopes=None,
        kv_cache_dtype="fp8" if descales else "auto",
        kv_cache_layout="NHD",
        logits_soft_cap=0.0,
        k_scale=k_scale,
        v_scale=v_scale,
        partition_size=_PARTITION,
    )


def paged_in_triton(step: PagedStep) -> Callable[[], Tensor]:
    module, shape = packages.aiter(".ops.triton.attention.unified_attention"), step.shape
    caches, descales = _in_own_fp8(step)
    out = torch.empty_like(step.q)

    def attend() -> Tensor:
        module.unified_attention(
            step.q,
            *caches,
            out,
            cu_seqlens_q=step.query_starts,
            max_seqlen_q=max(shape.queries),
            seqused_k=step.lengths,
            max_seqlen_k=max(shape.keys),
            softmax_scale=shape.size**-0.5,
            causal=True,
            window_size=(-1, -1),
            block_table=step.table,
            softcap=0,
            q_descale=None,
            k_descale=descales[0] if descales else None,
            v_descale=descales[1] if descales else None,
        )
        return out

    return attend


def _in_own_fp8(step: PagedStep) -> tuple[list[Tensor], list[Tensor]]:
    """The caches and their descales. gfx942's fp8 holds exactly half of each value of the row's."""
    if not step.descales:
        return step.caches, []
    dtype = packages.aiter().dtypes.fp8
    factor = 2 if dtype == torch.float8_e4m3fnuz else 1
    caches = [(cache.to(step.q.dtype) / factor).to(dtype) for cache in step.caches]
    return caches, [descale[0, :1] * factor for descale in step.descales.values()]


def mla(shape: Sparse, inputs: Gathering) -> Callable[[], Tensor]:
    """Each token is a sequence, whose list of keys is its pages of one token."""
    module = packages.aiter(".mla")
    if shape.backward or shape.has_records or (shape.size, shape.value_size) != _MLA_SIZES:
        raise NotImplementedError("mla_decode_fwd is a forward pass on plain keys of 576 columns")
    q, pages = inputs.q.flatten(0, 1), inputs.cache.view(-1, 1, 1, shape.size)
    out = q.new_empty(*inputs.q.shape[:3], shape.value_size)
    starts = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    lists = starts * inputs.slots.size(2), inputs.slots.flatten().int(), torch.ones_like(starts[1:])

    def attend() -> Tensor:
        module.mla_decode_fwd(q, pages, out.flatten(0, 1), starts, *lists, 1, sm_scale=shape.size**-0.5)
        return out

    return attend
