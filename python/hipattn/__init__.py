"""HIP kernels for PyTorch on AMD GPUs. Importing the package registers `torch.ops.hipattn`."""

from hipattn import _extension  # noqa: F401  (first, as it checks the torch)

# isort: split
from hipattn import _tuning, bert_padding, flash_attn_interface, testing  # noqa: F401  (the ops call _tuning)
from hipattn._integrations import flop_counter as _flop_counter  # noqa: F401  (registers its formulas)
from hipattn._integrations.diffusers.register import register_diffusers
from hipattn._integrations.patch.api import Patch, PatchReport, patch
from hipattn._integrations.transformers.deepseek.api import use_sparse_attention
from hipattn._integrations.transformers.register import register_transformers
from hipattn._ops.attention.flash_api import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from hipattn._ops.attention.sdpa import scaled_dot_product_attention
from hipattn._ops.common.explain import Explanation, explain
from hipattn._ops.common.kernel_path import kernel_path
from hipattn._ops.conv1x1.op import conv1x1
from hipattn._ops.indexer.api import (
    indexer_scores,
    indexer_topk,
    paged_indexer_scores,
    paged_indexer_topk,
    sparse_indexer_scores,
)
from hipattn._ops.kv_cache.op import append_kv_cache, flash_attn_with_kvcache
from hipattn._ops.merge.op import merge_attention
from hipattn._ops.rotary.op import apply_rotary
from hipattn._ops.sparse.flash_mla import (
    FlashMLASchedMeta,
    append_mla_cache,
    flash_mla_sparse_fwd,
    flash_mla_with_kvcache,
    get_mla_metadata,
)
from hipattn._ops.sparse.op import sparse_attention

__version__ = "0.1.0"

__all__ = [
    "Explanation",
    "FlashMLASchedMeta",
    "Patch",
    "PatchReport",
    "append_kv_cache",
    "append_mla_cache",
    "apply_rotary",
    "bert_padding",
    "conv1x1",
    "explain",
    "flash_attn_func",
    "flash_attn_interface",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
    "indexer_scores",
    "indexer_topk",
    "kernel_path",
    "merge_attention",
    "paged_indexer_scores",
    "paged_indexer_topk",
    "patch",
    "register_diffusers",
    "register_transformers",
    "scaled_dot_product_attention",
    "sparse_attention",
    "sparse_indexer_scores",
    "testing",
    "use_sparse_attention",
]
