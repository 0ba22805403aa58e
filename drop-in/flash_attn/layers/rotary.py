"""Rotary position embedding."""

from hipattn._integrations.flash_attn.rotary import (
    apply_rotary,
    apply_rotary_emb,
    apply_rotary_emb_kv_,
    apply_rotary_emb_qkv_,
    apply_rotary_emb_torch,
    rotate_half,
)
from hipattn._integrations.flash_attn.rotary_embedding import RotaryEmbedding

apply_rotary_emb_func = apply_rotary_emb

__path__: list[str] = []  # see _missing.py
