"""A step's batch, as the layers get it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata


@dataclass
class HipattnMetadata:
    """The fields have the names that vLLM's own backends use, since some models read them."""

    num_actual_tokens: int
    query_start_loc: Tensor
    max_query_len: int
    seq_lens: Tensor
    max_seq_len: int
    block_table: Tensor
    causal: bool


class HipattnMetadataBuilder(AttentionMetadataBuilder):
    """It passes on views of vLLM's own buffers, and the kernels read every length from those on the device.

    So a captured graph serves any batch, and a draft step has nothing to refresh.
    """

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(  # The base class's is abstract.
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> HipattnMetadata:
        batch = common_attn_metadata
        if isinstance(batch.causal, Tensor):
            raise NotImplementedError(
                "the HIPATTN attention backend can't mix causal and bidirectional requests in a batch, as "
                "diffusion language models do: use TRITON_ATTN"
            )
        return HipattnMetadata(
            num_actual_tokens=batch.num_actual_tokens,
            query_start_loc=batch.query_start_loc[: batch.num_reqs + 1],
            max_query_len=batch.max_query_len,
            seq_lens=batch.seq_lens[: batch.num_reqs],
            max_seq_len=batch.max_seq_len,
            block_table=batch.block_table_tensor[: batch.num_reqs],
            causal=batch.causal,
        )

    def update_draft_decode_metadata(self, metadata: HipattnMetadata) -> None:
        pass
