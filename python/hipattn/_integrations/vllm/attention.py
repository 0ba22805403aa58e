"""One layer's attention, and its writes to the KV cache."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl, AttentionLayer, AttentionType

from hipattn._integrations.vllm.metadata import HipattnMetadata
from hipattn._ops.attention.flash_api import flash_attn_varlen_func
from hipattn._ops.kv_cache.op import append_kv_cache

FP8_CACHES = ("fp8", "fp8_e4m3")


class HipattnImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads or num_heads
        self.kv_cache_dtype = kv_cache_dtype
        # vLLM builds a model with its GPU as the default device.
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        # vLLM's window counts the query's own key. Where attention is causal, the right half hides nothing.
        reach = -1 if sliding_window is None else sliding_window - 1
        self.sliding_window = (reach, reach)
        self.logits_soft_cap = float(logits_soft_cap or 0)
        self.sinks = sinks
        self.has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self.fp8_dtype = current_platform.fp8_dtype() if kv_cache_dtype in FP8_CACHES else None
        self.num_splits = 1 if envs.VLLM_BATCH_INVARIANT else 0

    def forward(
        self,
        layer: AttentionLayer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: HipattnMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("the HIPATTN attention backend does not quantize its output")
        if attn_metadata is None:  # vLLM is measuring the model's memory, and has no cache yet.
            return output.zero_()

        keys: dict[str, Any]
        if self.has_cache:
            key, value = self._keys_and_values(kv_cache)
            keys = {
                "seqused_k": attn_metadata.seq_lens,
                "max_seqlen_k": attn_metadata.max_seq_len,
                "block_table": attn_metadata.block_table,
                **self._descales(layer),
            }
        else:
            keys = {
                "cu_seqlens_k": attn_metadata.query_start_loc,
                "max_seqlen_k": attn_metadata.max_query_len,
            }
        flash_attn_varlen_func(
            query,
            key,
            value,
            attn_metadata.query_start_loc,
            max_seqlen_q=attn_metadata.max_query_len,
            softmax_scale=self.scale,
            causal=self.has_cache and attn_metadata.causal,
            window_size=self.sliding_window,
            softcap=self.logits_soft_cap,
            alibi_slopes=self.alibi_slopes,
            sinks=self.sinks,
            num_splits=self.num_splits,
            out=output,
            **keys,
        )
        return output

    def do_kv_cache_update(
        self, layer: AttentionLayer, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        """vLLM calls it before `forward`, except in a layer that reads another's cache."""
        if self.has_cache:
            k_cache, v_cache = self._keys_and_values(kv_cache)
            append_kv_cache(key, value, k_cache, v_cache, slot_mapping, **self._descales(layer))

    def _keys_and_values(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """Views `[pages, page size, Hk, D or Dv]` of vLLM's `[pages, Hk, page size, D + Dv]`."""
        if self.fp8_dtype is not None:
            kv_cache = kv_cache.view(self.fp8_dtype)  # vLLM allocates it as bytes.
        keys, values = kv_cache.transpose(1, 2).tensor_split([self.head_size], dim=-1)
        return keys, values

    def _descales(self, layer: AttentionLayer) -> dict[str, Tensor]:
        return {} if self.fp8_dtype is None else {"k_descale": layer._k_scale, "v_descale": layer._v_scale}
