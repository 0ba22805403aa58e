"""Has vision and audio towers pass all their images or windows in one call, with offsets.

They do so only if `is_flash_attention_requested`, which looks for "flash" in the attention's name. Elsewhere
that answer changes masks and types, so it is replaced only in modules that ask for no other purpose.
"""

import inspect
import sys
from typing import Any

from transformers.utils import generic

_QUESTION = "is_flash_attention_requested"


def pass_offsets_in_module_of(model: type) -> None:
    """The module may still be loading, so each of its models decides again."""
    module = sys.modules.get(model.__module__)
    if (
        module is None
        or not module.__name__.startswith("transformers.models.")
        or _QUESTION not in vars(module)
    ):
        return
    members = [each for each in (*vars(module).values(), model) if inspect.getmodule(each) is module]
    methods = [method for each in members if inspect.isclass(each) for method in vars(each).values()]
    functions = [inspect.unwrap(each) for each in (*members, *methods) if inspect.isfunction(each)]
    codes = [each.__code__ for each in functions if each.__name__ != "__init__"]
    has_offsets = {"cu_seqlens" in code.co_varnames for code in codes if _QUESTION in code.co_names}
    setattr(module, _QUESTION, _takes_offsets if has_offsets == {True} else getattr(generic, _QUESTION))


def _takes_offsets(config: Any = None, *args: Any, **kwargs: Any) -> Any:
    # A model with parts asks in order to give them another attention.
    if config is not None and config._attn_implementation == "hipattn" and not config.sub_configs:
        return True
    return generic.is_flash_attention_requested(config, *args, **kwargs)
