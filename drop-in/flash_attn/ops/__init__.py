"""Of flash-attn's ops, only the rotary embedding."""
