"""The name is flash-attn's. Nothing here needs Triton."""
