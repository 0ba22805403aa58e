"""The rotary embedding's kernel, which models and vLLM import from here."""

from hipattn._integrations.flash_attn.rotary import apply_rotary

__path__: list[str] = []  # see _missing.py
