"""What the backend serves. vLLM refuses a model that needs anything which is not declared here."""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionType

from hipattn._integrations.vllm.attention import FP8_CACHES, HipattnImpl
from hipattn._integrations.vllm.metadata import HipattnMetadataBuilder
from hipattn_vllm import NAME

_LARGEST_HEAD = 512


class HipattnBackend(AttentionBackend):
    """The base class already admits every block size and cache layout."""

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *FP8_CACHES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[HipattnImpl]:
        return HipattnImpl

    @staticmethod
    def get_builder_cls() -> type[HipattnMetadataBuilder]:
        return HipattnMetadataBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= _LARGEST_HEAD

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return max(head_size, head_size_v) <= _LARGEST_HEAD

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (
            AttentionType.DECODER,
            AttentionType.ENCODER,
            AttentionType.ENCODER_ONLY,
            AttentionType.ENCODER_DECODER,
        )

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def validate_configuration(cls, *others: Any, **needs: Any) -> list[str]:
        reasons: list[str] = super().validate_configuration(*others, **needs)
        # A window's key tiles start where the chunk's first query looks, so a cut changes the rounding.
        if needs.get("use_batch_invariant") and needs.get("has_sliding_window"):
            reasons.append("batch invariance not supported with a sliding window")
        return reasons

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: Any, **named: Any
    ) -> str | None:
        if kv_cache_dtype in FP8_CACHES and dtype == torch.float32:
            return "an fp8 KV cache needs a float16 or bfloat16 model"
        if kv_cache_dtype in ("float16", "bfloat16") and getattr(torch, kv_cache_dtype) != dtype:
            return f"a {kv_cache_dtype} KV cache needs a {kv_cache_dtype} model"
        return None
