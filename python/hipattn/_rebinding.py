"""Puts `_routing`'s functions where programs look for torch's, and takes them away again."""

import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch._dynamo  # noqa: F401  (its tables must be made from torch's own functions)
import torch.nn.functional as F
from torch.backends import mha
from torch.utils import checkpoint

from hipattn import _patch, _routing

_Namespace = dict[str, Any]

_STAND_INS: dict[int, Callable[..., Any]] = {
    id(_routing.torch_sdpa): _routing.scaled_dot_product_attention,
    id(_routing.torch_conv2d): _routing.conv2d,
    id(_routing.torch_multi_head): _routing.multi_head_attention_forward,
}

_replaced: list[tuple[_Namespace, str, Any, Any]] = []  # where, the name, the old value and the new
_searched: dict[
    str, tuple[tuple[int, int], list[str]]
] = {}  # by module: its id and size, and the names found


def install() -> None:
    for namespace, name in _names_of_torch_functions():
        _replace(namespace, name, _STAND_INS[id(namespace[name])])
    # The fast paths of nn.MultiheadAttention and nn.TransformerEncoderLayer call torch's kernels from C++.
    _replace(vars(mha), "_is_fastpath_enabled", False)
    _replace(vars(checkpoint), "_CheckpointFrame", _CheckpointFrame)
    _replace(vars(checkpoint), "CheckpointFunction", _CheckpointFunction)
    _replace(vars(_routing), "is_enabled", True)


def uninstall() -> None:
    while _replaced:
        namespace, name, old, new = _replaced.pop()
        if namespace.get(name) is new:
            namespace[name] = old


def _replace(namespace: _Namespace, name: str, new: Any) -> None:
    _replaced.append((namespace, name, namespace[name], new))
    namespace[name] = new


def _names_of_torch_functions() -> Iterator[tuple[_Namespace, str]]:
    """Those in torch.nn.functional, and those that other modules have imported from it."""
    for module_name, module in list(sys.modules.items()):
        is_excluded = module_name.partition(".")[0] in ("torch", "hipattn") and module is not F
        if is_excluded or not issubclass(type(module), types.ModuleType):
            continue
        namespace = object.__getattribute__(module, "__dict__")  # which does not wake a lazy module
        version = (id(module), len(namespace))
        if module is F or module_name not in _searched or _searched[module_name][0] != version:
            found = [name for name, value in list(namespace.items()) if id(value) in _STAND_INS]
            _searched[module_name] = version, found
        for name in _searched[module_name][1]:
            if id(namespace.get(name)) in _STAND_INS:
                yield namespace, name


def enter_traced() -> tuple[Any, ...]:
    """`install` for a patch inside a compiled function, in statements that dynamo can follow."""
    before = (
        F.scaled_dot_product_attention,
        F.conv2d,
        F.multi_head_attention_forward,
        mha._is_fastpath_enabled,
        _routing.is_enabled,
    )
    stand_ins = _routing.scaled_dot_product_attention, _routing.conv2d, _routing.multi_head_attention_forward
    exit_traced((*stand_ins, False, True))
    return before


def exit_traced(values: tuple[Any, ...]) -> None:
    (
        F.scaled_dot_product_attention,
        F.conv2d,
        F.multi_head_attention_forward,
        mha._is_fastpath_enabled,
        _routing.is_enabled,
    ) = values


def _under_present_patches(function: Callable[..., Any]) -> Callable[..., Any]:
    """A checkpoint must recompute with the kernels of its forward pass, though the patch may have ended."""
    patches = _patch.enabled_patches()

    def run(*args: Any, **kwargs: Any) -> Any:
        with _patch.holding(patches):
            return function(*args, **kwargs)

    return run


class _CheckpointFrame(checkpoint._CheckpointFrame):
    def __init__(self, recompute_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        super().__init__(_under_present_patches(recompute_fn), *args, **kwargs)


_TorchCheckpointFunction: Any = checkpoint.CheckpointFunction


class _CheckpointFunction(checkpoint.CheckpointFunction):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
        return _TorchCheckpointFunction.forward(ctx, _under_present_patches(function), *args)
