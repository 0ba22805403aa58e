"""HIP kernels for PyTorch on AMD GPUs. Importing the package registers `torch.ops.hipattn`."""

from hipattn import _extension  # noqa: F401  (first, as it checks the torch)

# isort: split
from hipattn import bert_padding, flash_attn_interface, testing
from hipattn._after_import import import_after as _import_after
from hipattn._conv1x1 import conv1x1
from hipattn._explain import Explanation, explain
from hipattn._flash_api import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from hipattn._indexer import indexer_scores, indexer_topk, paged_indexer_scores, paged_indexer_topk
from hipattn._kv_cache import flash_attn_with_kvcache
from hipattn._patch import Patch, PatchReport, patch
from hipattn._paths import kernel_path
from hipattn._sdpa import scaled_dot_product_attention
from hipattn._transformers import register_transformers

__all__ = [
    "Explanation",
    "Patch",
    "PatchReport",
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
    "indexer_scores",
    "indexer_topk",
    "kernel_path",
    "paged_indexer_scores",
    "paged_indexer_topk",
    "patch",
    "register_transformers",
    "scaled_dot_product_attention",
    "testing",
]

_import_after("torch.utils.flop_counter", "hipattn._flops")
_import_after("torch.distributed.tensor", "hipattn._sharding")
