"""Functions with the signatures and limits of flash-attn 2.8.3's and aiter's, computed in plain torch."""

from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import ModuleType, SimpleNamespace

import torch


def attention(q, k, v, scale, causal=False, window=(-1, -1), cap=0.0, slopes=None, dropout=0.0, bias=None):
    """Of one sequence, `[S, H, D]`."""
    assert q.dtype in (torch.float16, torch.bfloat16), "only fp16 and bf16"
    k, v = (x.float().repeat_interleave(q.size(1) // k.size(1), 1) for x in (k, v))
    scores = torch.einsum("shd,nhd->hsn", q.float(), k) * (scale or q.size(2) ** -0.5)
    if cap:
        scores = cap * (scores / cap).tanh()
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    if slopes is not None:
        scores = scores - slopes[:, None, None] * ahead.abs()
    if bias is not None:
        assert bias.shape == ahead.shape and slopes is None
        scores = scores + bias
    left, right = window[0], 0 if causal else window[1]
    hidden = ((left >= 0) & (ahead < -left)) | ((right >= 0) & (ahead > right))
    weights = torch.dropout(scores.masked_fill(hidden, -1e9).softmax(2) * ~hidden, dropout, True)
    return torch.einsum("hsn,nhd->shd", weights, v).to(q.dtype)


def batched(q, k, v, *options):
    return torch.stack([attention(*each, *options) for each in zip(q, k, v, strict=True)])


def ragged(q, k, v, *options):
    return torch.cat([attention(*each, *options) for each in zip(q, k, v, strict=True)])


def split(x, starts, longest):
    assert (starts.dtype, starts[-1], starts.diff().max()) == (torch.int32, len(x), longest)
    return [x[start:end] for start, end in pairwise(starts)]


def read_pages(cache, table, lengths, descale=None):
    assert table.dtype == lengths.dtype == torch.int32
    cache = cache.float() * (1 if descale is None else descale.item())
    return [cache[pages].flatten(0, 1)[:length] for pages, length in zip(table, lengths, strict=True)]


def module(name, **members):
    made = ModuleType(name)
    vars(made).update(members, __spec__=ModuleSpec(name, None))
    return {name: made}


# fmt: off
def flash_attn():
    def read(cache, table, lengths):
        assert cache.size(1) % 256 == 0, "pages must be a multiple of 256"
        return read_pages(cache, table, lengths)

    def flash_attn_func(
        q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
        alibi_slopes=None, deterministic=False, return_attn_probs=False,
    ):
        return batched(q, k, v, softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p)

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
        causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False,
        return_attn_probs=False, block_table=None,
    ):
        if block_table is not None:
            k, v = (torch.cat(read(x, block_table, cu_seqlens_k.diff())) for x in (k, v))
        k, v = (split(x, cu_seqlens_k, max_seqlen_k) for x in (k, v))
        q = split(q, cu_seqlens_q, max_seqlen_q)
        return ragged(q, k, v, softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p)

    def flash_attn_with_kvcache(
        q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
        cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False,
        window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0,
        return_softmax_lse=False,
    ):
        assert k_cache.stride(-1) == v_cache.stride(-1) == 1 and not q.requires_grad
        if block_table is None:
            own = torch.arange(len(q), dtype=torch.int32)[:, None]
            k, v = (read_pages(x, own, cache_seqlens) for x in (k_cache, v_cache))
        else:
            k, v = (read(x, block_table, cache_seqlens) for x in (k_cache, v_cache))
        return batched(q, k, v, softmax_scale, causal, window_size, softcap, alibi_slopes)

    functions = flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
    return module("flash_attn", **{each.__name__: each for each in functions})


def aiter(fp8=torch.float8_e4m3fnuz):
    def returned(out, return_lse):
        assert return_lse or not out.requires_grad
        return (out, None) if return_lse else out

    def flash_attn_func(
        q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1, 0), bias=None,
        alibi_slopes=None, deterministic=True, return_lse=False, return_attn_probs=False, how_v3_bf16_cvt=1,
        cu_seqlens_q=None, cu_seqlens_kv=None, sink_ptr=None, num_splits=0,
    ):
        out = batched(q, k, v, softmax_scale, causal, window_size, 0, alibi_slopes, dropout_p, bias)
        return returned(out, return_lse)

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, min_seqlen_q=0, dropout_p=0.0,
        softmax_scale=None, logits_soft_cap=0.0, causal=False, window_size=(-1, -1, 0), bias=None,
        alibi_slopes=None, deterministic=False, return_lse=False, return_attn_probs=False, how_v3_bf16_cvt=1,
        block_table=None, out=None, cu_seqlens_q_padded=None, cu_seqlens_k_padded=None, sink_ptr=None,
    ):
        k, v = (split(x, cu_seqlens_k, max_seqlen_k) for x in (k, v))
        options = softmax_scale, causal, window_size, logits_soft_cap, alibi_slopes, dropout_p
        return returned(ragged(split(q, cu_seqlens_q, max_seqlen_q), k, v, *options), return_lse)

    def paged_attention_v1(
        out, workspace_buffer, query, key_cache, value_cache, scale, block_tables, cu_query_lens,
        context_lens, max_context_len, alibi_slopes, kv_cache_dtype, kv_cache_layout, logits_soft_cap,
        k_scale, v_scale, fp8_out_scale=None, partition_size=256, mtp=1, sliding_window=0,
    ):
        assert key_cache.dtype == value_cache.dtype == {"auto": query.dtype, "fp8": fp8}[kv_cache_dtype]
        assert (kv_cache_layout, max_context_len) == ("NHD", context_lens.max())
        partials = -(-max_context_len // partition_size)
        assert workspace_buffer.nbytes >= partials * (query.nbytes + 8 * query[..., 0].numel())
        k = read_pages(key_cache, block_tables, context_lens, k_scale)
        v = read_pages(value_cache, block_tables, context_lens, v_scale)
        q = split(query, cu_query_lens, 1)
        return out.copy_(ragged(q, k, v, scale, False, (-1, -1), logits_soft_cap, alibi_slopes))

    def unified_attention(
        q, k, v, out, cu_seqlens_q, max_seqlen_q, seqused_k, max_seqlen_k, softmax_scale, causal, window_size,
        block_table, softcap, q_descale, k_descale, v_descale, q_scales=None, alibi_slopes=None,
        output_scale=None, qq_bias=None, sinks=None, shuffled_kv_cache=False, skip_reduce=False,
    ):
        assert k.dtype in (q.dtype, fp8) and max_seqlen_k == seqused_k.max()
        k = read_pages(k, block_table, seqused_k, k_descale)
        v = read_pages(v, block_table, seqused_k, v_descale)
        q = split(q, cu_seqlens_q, max_seqlen_q)
        out.copy_(ragged(q, k, v, softmax_scale, causal, window_size, softcap))

    def mla_decode_fwd(
        q, kv_buffer, o, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, max_seqlen_q, page_size=1,
        nhead_kv=1, sm_scale=None, logit_cap=0.0, num_kv_splits=None, num_kv_splits_indptr=None,
        work_meta_data=None, work_indptr=None, work_info_set=None, reduce_indptr=None, reduce_final_map=None,
        reduce_partial_map=None, q_scale=None, kv_scale=None, intra_batch_mode=False, return_logits=False,
        return_lse=False, g_kv_indptr=None, cp_world_size=1, cp_rank=0, causal=True,
    ):
        assert kv_buffer.shape[1:] == (page_size, nhead_kv, q.size(2)) and kv_indices.dtype == torch.int32
        assert kv_last_page_lens.tolist() == [page_size] * (len(qo_indptr) - 1)
        k = [kv_buffer[pages, 0] for pages in split(kv_indices, kv_indptr, kv_indptr.diff().max())]
        v = [each[..., : o.size(2)] for each in k]
        o.copy_(ragged(split(q, qo_indptr, max_seqlen_q), k, v, sm_scale, causal))

    functions = flash_attn_func, flash_attn_varlen_func, paged_attention_v1
    return (
        module("aiter", dtypes=SimpleNamespace(fp8=fp8), **{each.__name__: each for each in functions})
        | module("aiter.mla", mla_decode_fwd=mla_decode_fwd)
        | module("aiter.ops.triton.attention.unified_attention", unified_attention=unified_attention)
    )
# fmt: on
