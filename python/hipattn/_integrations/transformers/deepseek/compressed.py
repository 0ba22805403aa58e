"""The attention of DeepSeek V4: one softmax over a window of tokens, compressed keys and a sink."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb, compress_kv

from hipattn._integrations.transformers.deepseek.layer import SparseLayer, read_counts
from hipattn._integrations.transformers.deepseek.window import read_window
from hipattn._ops.indexer.api import indexer_topk
from hipattn._ops.sparse.op import sparse_attention


class CompressedAttention(SparseLayer):
    def attend(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: dict[str, tuple[Tensor, Tensor]],
        position_ids: Tensor,
        attention_mask: dict[str, Tensor],
        cache: Any = None,
        **unused: Any,
    ) -> tuple[Tensor, None]:
        tokens, compressor = hidden_states.size(1), self.compressor
        window = read_window(attention_mask.get("sliding_attention"), tokens)
        cos, sin = position_embeddings[self.rope_layer_type]
        low_rank_q = self.q_a_norm(self.q_a_proj(hidden_states))
        q = _rotated(self.q_b_norm(self.q_b_proj(low_rank_q).unflatten(2, (-1, self.head_dim))), cos, sin)
        k = _rotated(self.kv_norm(self.kv_proj(hidden_states))[:, :, None], cos, sin)
        if cache is not None:
            by_head = k.transpose(1, 2)
            k = cache.update(by_head, by_head, self.layer_idx)[0].transpose(1, 2)

        if compressor is None:
            out = self._attend_to(q, k.to(q.dtype), window)
        else:
            mask: Any = attention_mask.get("compression")
            groups = read_counts(mask, tokens).seen // compressor.compress_rate
            compressed = _compress(
                compressor, "compressor", compressor.overlap_groups, hidden_states, mask, cache
            )
            # The compressed keys go first, so that a group's number is its key's.
            k = torch.cat([compressed[:, :, None], k], 1).to(q.dtype)
            window = torch.where(window < 0, -1, window + compressed.size(1))
            if compressor.indexer is None:
                out = self._attend_to_all_groups(q, k, window, groups, mask.size(1) - 1)
            else:
                chosen = _select(
                    compressor.indexer, hidden_states, low_rank_q, position_ids, mask, groups, cache
                )
                out = self._attend_to(q, k, torch.cat([window, chosen], 2))
        # The values are the keys, so they carry a rotation, of which only the relative part is wanted.
        out = _rotated(out, cos, -sin).reshape(q.size(0), tokens, self.config.o_groups, -1)
        return self.o_b_proj(self.o_a_proj(out).flatten(2)), None

    def _attend_to(self: Any, q: Tensor, k: Tensor, indices: Tensor) -> Tensor:
        return sparse_attention(q, k, k, indices, scale=self.scaling, sinks=self.sinks)

    def _attend_to_all_groups(
        self: Any, q: Tensor, k: Tensor, window: Tensor, groups: Tensor, length: int
    ) -> Tensor:
        """These lists lengthen with the row, which has at most `length` tokens.

        So the queries go in pieces, each of which lists no more than an indexed layer does in all, and the
        backward pass makes a piece's lists again.
        """
        tokens, rate = q.size(1), self.compressor.compress_rate
        pieces = -(-(window.size(2) + length // rate) // (window.size(2) + self.config.index_topk))
        if pieces <= 1 or tokens == 1:
            whole: Tensor = self._attend_to_first_groups(q, k, window, groups, length // rate)
            return whole
        outs, end = [], length - tokens
        for queries, *lists in zip(*(x.chunk(pieces, 1) for x in (q, window, groups)), strict=True):
            end += queries.size(1)
            piece = (queries, k, *lists, end // rate)
            outs.append(
                checkpoint(
                    self._attend_to_first_groups, *piece, use_reentrant=False, preserve_rng_state=False
                )
                if torch.is_grad_enabled()
                else self._attend_to_first_groups(*piece)
            )
        return torch.cat(outs, 1)

    def _attend_to_first_groups(
        self, q: Tensor, k: Tensor, window: Tensor, groups: Tensor, most: int
    ) -> Tensor:
        every = torch.arange(most, dtype=torch.int32, device=q.device)
        return self._attend_to(
            q, k, torch.cat([window, torch.where(every < groups[..., None], every, -1)], 2)
        )


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`[B, S, H, D]`."""
    rotated: Tensor = apply_rotary_pos_emb(x, cos, sin, unsqueeze_dim=2)
    return rotated


def _compress(module: Any, name: str, overlap: int, hidden: Tensor, mask: Tensor, cache: Any) -> Tensor:
    """The keys `[B, groups, D]` of a compressor or an indexer, after those that the cache holds by `name`."""
    tail = None if cache is None else cache.get_compression_tail(module.layer_idx, name)
    projected = module.kv_proj(hidden), module.gate_proj(hidden)
    pooled, positions, tail, groups = compress_kv(*projected, module.position_bias, mask, tail, overlap)
    keys: Tensor = module.kv_norm(pooled)[:, :, None]
    keys = _rotated(keys, *module.rotary_emb(keys, positions, "compress"))[:, :, 0]
    if cache is not None:
        place = module.layer_idx, mask, hidden.size(1), module.compress_rate, name
        keys = cache.update_compressed_states(keys, *place, tail, groups)
    return keys


@torch.no_grad()
def _select(
    indexer: Any,
    hidden: Tensor,
    low_rank_q: Tensor,
    positions: Tensor,
    mask: Tensor,
    groups: Tensor,
    cache: Any,
) -> Tensor:
    """The best of each token's first `groups` groups."""
    k, scorer = _compress(indexer, "indexer", 1, hidden, mask, cache), indexer.scorer
    q = indexer.q_b_proj(low_rank_q).unflatten(2, (indexer.num_heads, -1))
    q = _rotated(q, *indexer.rotary_emb(hidden, positions, "compress"))
    topk, scale = min(indexer.index_topk, k.size(1)), scorer.softmax_scale * scorer.weights_scaling
    return indexer_topk(
        q, k.to(q.dtype), scorer.weights_proj(hidden).float(), topk, scale=scale, k_end=groups
    )
