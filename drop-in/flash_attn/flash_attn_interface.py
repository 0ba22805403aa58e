"""Attention."""

from hipattn._integrations.flash_attn import binding as flash_attn_gpu
from hipattn._integrations.flash_attn.functions import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from hipattn._integrations.flash_attn.passes import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
    _get_block_size_n,
)

_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward

__path__: list[str] = []  # see _missing.py
