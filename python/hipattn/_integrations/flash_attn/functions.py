"""hipattn's `flash_attn_*` functions, with flash-attn's form of `lse` and of the probabilities."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from hipattn._integrations.flash_attn import passes
from hipattn._ops.attention import flash_api
from hipattn._ops.kv_cache import op as kv_cache

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _on_flag(
    flag: str, function: _Function, instead: Callable[[_Function, dict[str, Any]], Any]
) -> _Function:
    """Calls with `flag` set go to `instead`, with each argument that was given under its name."""
    names = list(inspect.signature(function).parameters)
    place = names.index(flag)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if args[place] if len(args) > place else kwargs.get(flag):
            return instead(function, dict(**dict(zip(names, args, strict=False)), **kwargs))
        return function(*args, **kwargs)

    return cast(_Function, wrapper)


def _with_lse(function: Callable[..., Any], given: dict[str, Any]) -> Any:
    out, lse = function(**given)
    return out, passes.as_flash_attn_lse(lse)


def _with_probabilities(function: Callable[..., Any], given: dict[str, Any]) -> Any:
    if not passes.drops_anything(given.get("dropout_p", 0)):
        out, lse, _ = function(**{**given, "dropout_p": 0.0})
        return out, passes.as_flash_attn_lse(lse), out.new_empty(0)

    bound = inspect.signature(function).bind(**given)
    if extra := ", ".join(name for name in given if _is_hipattns_own(bound.signature.parameters[name])):
        raise ValueError(
            f"return_attn_probs with dropout takes flash-attn's arguments alone, but got {extra}"
        )
    bound.apply_defaults()
    given = dict(bound.arguments)
    for packed in {"qkv", "kv"} & given.keys():
        given |= zip(packed, given[packed].unbind(-3), strict=True)
    for shared in {"cu_seqlens", "max_seqlen"} & given.keys():
        given |= dict.fromkeys((f"{shared}_q", f"{shared}_k"), given[shared])
    given["window_size_left"], given["window_size_right"] = given["window_size"]
    forward = passes._flash_attn_varlen_forward if "cu_seqlens_q" in given else passes._flash_attn_forward
    arguments = {name: given[name] for name in inspect.signature(forward).parameters if name in given}
    return forward(**arguments, return_softmax=True)[:3]


def _is_hipattns_own(parameter: inspect.Parameter) -> bool:
    return parameter.kind is parameter.KEYWORD_ONLY


def _attention(function: _Function) -> _Function:
    return _on_flag("return_attn_probs", function, _with_probabilities)


flash_attn_func = _attention(flash_api.flash_attn_func)
flash_attn_kvpacked_func = _attention(flash_api.flash_attn_kvpacked_func)
flash_attn_qkvpacked_func = _attention(flash_api.flash_attn_qkvpacked_func)
flash_attn_varlen_func = _attention(flash_api.flash_attn_varlen_func)
flash_attn_varlen_kvpacked_func = _attention(flash_api.flash_attn_varlen_kvpacked_func)
flash_attn_varlen_qkvpacked_func = _attention(flash_api.flash_attn_varlen_qkvpacked_func)
flash_attn_with_kvcache = _on_flag("return_softmax_lse", kv_cache.flash_attn_with_kvcache, _with_lse)
