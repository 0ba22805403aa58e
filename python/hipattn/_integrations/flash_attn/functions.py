"""hipattn's `flash_attn_*` functions, with flash-attn's result types and form of `lse` and probabilities."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from hipattn._integrations.flash_attn import passes
from hipattn._ops.attention import flash_api
from hipattn._ops.kv_cache import op as kv_cache

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _adapted(
    function: _Function, flag: str, instead: Callable[[_Function, dict[str, Any]], Any]
) -> _Function:
    """Calls with `flag` set go to `instead`, with each argument that was given under its name."""
    signature = inspect.signature(function)
    names = [name for name, parameter in signature.parameters.items() if not _is_hipattns_own(parameter)]
    place = names.index(flag)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with _keeping_type_of(args[0] if args else kwargs.get(names[0])):
            if len(args) <= len(names) and (args[place] if len(args) > place else kwargs.get(flag)):
                return instead(function, dict(**dict(zip(names, args, strict=False)), **kwargs))
            return function(*args, **kwargs)

    functools.update_wrapper(wrapper, function)
    wrapper.__module__ = __name__  # where pickle looks
    vars(wrapper)["__signature__"] = signature  # getfullargspec does not follow `__wrapped__`
    # torch.compile limits the recompilations of each code object, so the wrappers may not share one.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    return cast(_Function, wrapper)


def _autocast_type(x: Tensor) -> torch.dtype | None:
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _keeping_type_of(q: Any) -> AbstractContextManager[Any]:
    """flash-attn ignores autocast, so programs pass bfloat16 under float16's to avoid overflow."""
    is_half = isinstance(q, Tensor) and q.dtype in (torch.float16, torch.bfloat16)
    if is_half and _autocast_type(q) not in (None, q.dtype):
        return torch.autocast(q.device.type, q.dtype)
    return nullcontext()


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
    if dtype := _autocast_type(given["q"]):
        given |= {name: given[name].to(dtype) for name in "qkv"}
    for shared in {"cu_seqlens", "max_seqlen"} & given.keys():
        given |= dict.fromkeys((f"{shared}_q", f"{shared}_k"), given[shared])
    given["window_size_left"], given["window_size_right"] = given["window_size"]
    forward = passes._flash_attn_varlen_forward if "cu_seqlens_q" in given else passes._flash_attn_forward
    arguments = {name: given[name] for name in inspect.signature(forward).parameters if name in given}
    return forward(**arguments, return_softmax=True)[:3]


def _is_hipattns_own(parameter: inspect.Parameter) -> bool:
    return parameter.kind is parameter.KEYWORD_ONLY


def _attention(function: _Function) -> _Function:
    return _adapted(function, "return_attn_probs", _with_probabilities)


flash_attn_func = _attention(flash_api.flash_attn_func)
flash_attn_kvpacked_func = _attention(flash_api.flash_attn_kvpacked_func)
flash_attn_qkvpacked_func = _attention(flash_api.flash_attn_qkvpacked_func)
flash_attn_varlen_func = _attention(flash_api.flash_attn_varlen_func)
flash_attn_varlen_kvpacked_func = _attention(flash_api.flash_attn_varlen_kvpacked_func)
flash_attn_varlen_qkvpacked_func = _attention(flash_api.flash_attn_varlen_qkvpacked_func)
flash_attn_with_kvcache = _adapted(kv_cache.flash_attn_with_kvcache, "return_softmax_lse", _with_lse)
