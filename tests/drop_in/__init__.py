"""The `flash_attn` package of drop-in/."""
