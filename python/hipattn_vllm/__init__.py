"""vLLM's entry point, which it runs in every process, whichever backend the user wants.

It lies outside `hipattn`, since importing that loads the extension and adds kernels to torch's dispatcher.
"""

import importlib
from typing import Any

NAME = "HIPATTN"


def register() -> Any:
    """Adds HIPATTN to vLLM's backends, and returns it. CUSTOM is left to other plugins."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError:
        return None  # vLLM is too old, and an exception here would stop it.
    if not hasattr(AttentionBackendEnum, "register"):
        return None
    if NAME not in AttentionBackendEnum.__members__:
        register_backend(NAME, f"{__name__}.HipattnBackend")
        # A spawned engine unpickles its configuration before it loads plugins, and would not know the name.
        AttentionBackendEnum[NAME].__reduce_ex__ = lambda protocol: (register, ())
    return AttentionBackendEnum[NAME]


def __getattr__(name: str) -> Any:
    if name != "HipattnBackend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return importlib.import_module("hipattn._integrations.vllm.backend").HipattnBackend
    except ImportError as error:
        # vLLM reports an ImportError without its message, which says how to mend the build.
        raise RuntimeError(f"the {NAME} attention backend does not load: {error}") from error
