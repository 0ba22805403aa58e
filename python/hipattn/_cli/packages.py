"""The peers that are packages of their own."""

import importlib
import importlib.util
from types import ModuleType

MODULES = {"flash-attn": "flash_attn", "aiter": "aiter", "aiter-triton": "aiter"}


def is_installed(peer: str) -> bool:
    """It imports nothing, since that may fail or crash, which must cost only the peer."""
    return importlib.util.find_spec(MODULES[peer]) is not None


def flash_attn() -> ModuleType:
    module = importlib.import_module("flash_attn")
    # Not by its version, which is only in metadata that a folder on PYTHONPATH lacks.
    if module.flash_attn_func.__module__.partition(".")[0] == "hipattn":
        raise ImportError("this flash_attn is hipattn's own stand-in")
    return module


def aiter(submodule: str = "") -> ModuleType:
    return importlib.import_module(f"aiter{submodule}")
