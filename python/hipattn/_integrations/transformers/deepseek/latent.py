"""The attention of DeepSeek V3.2 and GLM-5, on the one latent key that all heads share."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.deepseek_v32.modeling_deepseek_v32 import (
    apply_rotary_pos_emb_interleave,
    prepare_indexer_keys,
)

from hipattn._integrations.transformers.deepseek.layer import SparseLayer, read_counts, refuse
from hipattn._integrations.transformers.deepseek.up_projection import matrix_of
from hipattn._integrations.transformers.packing import has_several_samples
from hipattn._ops.indexer.api import indexer_topk
from hipattn._ops.sparse.op import sparse_attention

Angles = tuple[Tensor, Tensor]


class LatentAttention(SparseLayer):
    """A subclass gives `rotate_for_indexer`, and `passes_list_on` if later layers may share its list."""

    def attend(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: Angles,
        attention_mask: Tensor,
        cache: Any = None,
        position_ids: Tensor | None = None,
        prev_topk_indices: Tensor | None = None,
        hipattn_starts: Tensor | None = None,
        **unused: Any,
    ) -> tuple[Tensor | None, ...]:
        heads, rank, plain = self.num_heads, self.kv_lora_rank, self.qk_nope_head_dim
        up = matrix_of(self.kv_b_proj, heads * (plain + self.v_head_dim), hidden_states.dtype)
        key_up, value_up = torch.split(up.view(heads, -1, rank), [plain, self.v_head_dim], 1)

        low_rank_q = self.q_a_layernorm(self.q_a_proj(hidden_states))
        q = self.q_b_proj(low_rank_q).unflatten(2, (heads, -1))
        k = self.kv_a_proj_with_mqa(hidden_states)[:, :, None]
        q_rotary, k_rotary = apply_rotary_pos_emb_interleave(
            q[..., plain:], k[..., rank:], *position_embeddings, unsqueeze_dim=2
        )
        parts = [self.kv_a_layernorm(k[..., :rank]).transpose(1, 2), k_rotary.transpose(1, 2)]
        if cache is not None:
            parts = cache.update(*parts, self.layer_idx)
            if hipattn_starts is not None:
                cache.hipattn_is_packed = has_several_samples(hipattn_starts)
        q = torch.einsum("bshd,hdr->bshr", q[..., :plain], key_up)
        q = torch.cat([q, q_rotary.to(q.dtype)], 3)
        # Autocast would convert k and v apart, and v would be no view of k.
        k = torch.cat(parts, 3).transpose(1, 2).to(q.dtype)

        if self.indexer is not None:
            operands = self._indexer_operands(hidden_states, low_rank_q, position_embeddings)
            indices = self._select(*operands, attention_mask, k.size(1), cache, hipattn_starts)
        elif prev_topk_indices is not None:
            indices = prev_topk_indices
        else:
            raise ValueError(f"layer {self.layer_idx} has no indexer, and no earlier layer gave it a list")
        latent = sparse_attention(q, k, k[..., :rank], indices, scale=self.scaling)
        out = self.o_proj(torch.einsum("bshr,hdr->bshd", latent, value_up).flatten(2))
        return (out, None, indices) if self.passes_list_on else (out, None)

    @torch.no_grad()
    def _indexer_operands(
        self: Any, hidden: Tensor, low_rank_q: Tensor, angles: Angles
    ) -> tuple[Tensor, Tensor, Tensor]:
        indexer, size = self.indexer, self.qk_rope_head_dim
        q = indexer.wq_b(low_rank_q).unflatten(2, (indexer.n_heads, -1))
        k = indexer.k_norm(indexer.wk(hidden))[:, :, None]
        rotated = self.rotate_for_indexer(q[..., :size], k[..., :size], *angles, unsqueeze_dim=2)
        q, k = (torch.cat([first, x[..., size:]], 3) for first, x in zip(rotated, (q, k), strict=True))
        return q, k[:, :, 0], indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype)).float()

    def _select(
        self: Any,
        q: Tensor,
        k: Tensor,
        weights: Tensor,
        mask: Tensor,
        keys: int,
        cache: Any,
        starts: Tensor | None,
    ) -> Tensor:
        """Each token's list, of places among the `keys` latent keys."""
        counts = read_counts(mask, q.size(1))
        if mask.size(1) != keys + 1:
            refuse(f"a mask that was made for {mask.size(1) - 1} keys, where the layer has {keys}")
        k = prepare_indexer_keys(k, mask)
        if cache is not None:
            k = cache.update_compressed_states(k, self.layer_idx, mask, q.size(1))
        first = None
        if starts is not None:  # A row's first sample goes on from what its cache holds.
            later_starts = torch.nn.functional.pad(starts[:, 1:], (1, 0)).to(k.device)
            first = (counts.before * later_starts).cummax(1).values
        topk, scale = min(self.indexer.index_topk, keys), self.indexer.softmax_scale * q.size(2) ** -0.5
        ranks = indexer_topk(q, k.to(q.dtype), weights, topk, scale=scale, k_start=first, k_end=counts.seen)
        return _places_of(ranks, mask)


def _places_of(ranks: Tensor, mask: Tensor) -> Tensor:
    """The indexer's keys leave padding out, and the latent keys don't. A rank of -1 stays -1."""
    counts = mask.int()
    columns = torch.searchsorted(counts, ranks.flatten(1), right=True, out_int32=True)
    # A static cache's counts begin with one negative number for each slot that is still empty.
    return columns.add_(counts[:, :1] - 1).view(ranks.shape)
