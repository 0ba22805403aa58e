"""Not flash-attn itself: its 2.8 interface, running hipattn's kernels."""

from flash_attn import _missing  # first, as it looks for hipattn

# isort: split
from flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

# Programs parse this as three numbers, so "+hipattn" is in the metadata alone.
__version__ = "2.8.3"
