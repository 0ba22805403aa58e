"""The two passes as flash-attn 2.8's compiled module takes them. Without it, xformers fails to import."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from hipattn._integrations.flash_attn import passes

_SCORES = "causal window_size_left window_size_right softcap"
_BACKWARD = "dout q k v out softmax_lse dq dk dv"
_PACKED_OPTIONS = f"alibi_slopes max_seqlen_q max_seqlen_k dropout_p softmax_scale zero_tensors {_SCORES}"
_OPTIONS = f"alibi_slopes dropout_p softmax_scale {_SCORES}"


def _named(names: str, arguments: tuple[Any, ...]) -> dict[str, Any]:
    listed = names.split()
    if len(arguments) != len(listed):
        raise TypeError(f"the arguments must be {', '.join(listed)}, but there are {len(arguments)}")
    given = dict(zip(listed, arguments, strict=True))
    for name in ("out_", "generator"):
        if given.pop(name, None) is not None:
            raise ValueError(f"hipattn's flash_attn_gpu takes no {name}: pass None")
    return given


def _gradients(backward: Callable[..., Tensor], given: dict[str, Any]) -> tuple[Tensor, ...]:
    for name in "qkv":
        if given[f"d{name}"] is None:
            given[f"d{name}"] = given[name].new_empty(given[name].shape)
    return given["dq"], given["dk"], given["dv"], backward(**given)


def fwd(*arguments: Any) -> passes.Forward:
    return passes._flash_attn_forward(**_named(f"q k v out_ {_OPTIONS} return_softmax generator", arguments))


def varlen_fwd(*arguments: Any) -> passes.Forward:
    tensors = "q k v out_ cu_seqlens_q cu_seqlens_k seqused_k leftpad_k block_table"
    given = _named(f"{tensors} {_PACKED_OPTIONS} return_softmax generator", arguments)
    return passes._flash_attn_varlen_forward(**given)


def bwd(*arguments: Any) -> tuple[Tensor, ...]:
    given = _named(f"{_BACKWARD} {_OPTIONS} deterministic generator rng_state", arguments)
    return _gradients(passes._flash_attn_backward, given)


def varlen_bwd(*arguments: Any) -> tuple[Tensor, ...]:
    names = f"{_BACKWARD} cu_seqlens_q cu_seqlens_k {_PACKED_OPTIONS} deterministic generator rng_state"
    return _gradients(passes._flash_attn_varlen_backward, _named(names, arguments))
