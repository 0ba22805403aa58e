"""flash-attn's functions."""

from numbers import Integral
from typing import Any

from torch import SymInt, Tensor

from hipattn._ops.attention.op import flash_attn, flash_attn_varlen, flash_attn_varlen_out, refuse_learned

# A tuple on request. Naming its type here would have every caller prove to a type checker that it got none.
_Result = Tensor | Any

_LARGEST = 2**63 - 1  # that an op takes. A larger block covers no more.


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    return_lse: bool = False,
    sinks: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: tuple[int, int] | None = None,
) -> _Result:
    """Attention of q `[B, Sq, H, D]` over k `[B, Sk, Hk, D]` and v `[B, Sk, Hk, Dv]`, as in flash-attn 2.8.

    Returns `out` `[B, Sq, H, Dv]`; with `return_lse`, `(out, lse)`; with `return_attn_probs`,
    `(out, lse, None)`, as the probabilities are never stored. `sinks` `[H]` adds one logit to the denominator
    of each row. Results are deterministic whatever `deterministic` says.

    With `block_size=(rows, keys)`, query i sees key j only if `block_mask[b, h, i // rows, j // keys]`.
    `block_mask` is bool, and broadcasts to `[B, H, ceil(Sq / rows), ceil(Sk / keys)]`.
    """
    _check_options(softmax_scale, softcap, return_lse, return_attn_probs)
    options = keyword_options(window_size, softcap, alibi_slopes, sinks, dropout_p)
    if block_mask is not None or block_size is not None:
        options.update(_block_options(block_mask, block_size))
    out, lse = flash_attn(q, k, v, None, softmax_scale, causal, **options)
    return _result(out, lse, return_lse, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    return_lse: bool = False,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
    seqused_k: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
) -> _Result:
    """`flash_attn_func` for sequences packed into q `[total_q, H, D]`, and k and v `[total_k, Hk, D or Dv]`.

    `cu_seqlens_q` and `cu_seqlens_k` are int32 `[sequences + 1]`, and say where each sequence starts. `lse`
    is `[H, total_q]`. The kernels find each length on the device, so the result is right whatever
    `max_seqlen_q` and `max_seqlen_k` say. With `block_table`, int32 `[sequences, pages of a sequence]`, k and
    v are `[pages, page size, Hk, D or Dv]`, and asking for a gradient raises NotImplementedError. The
    lengths `seqused_k`, int32 `[sequences]`, may then replace `cu_seqlens_k`, and the pages may be fp8.

    The other keywords are as for `flash_attn_with_kvcache`.
    """
    _check_options(softmax_scale, softcap, return_lse, return_attn_probs)
    options = keyword_options(window_size, softcap, alibi_slopes, sinks, dropout_p)
    add_serving_options(options, s_aux, k_descale, v_descale, num_splits)
    if seqused_k is not None:
        options["seqlens_k"] = checked_tensor("seqused_k", seqused_k, "an int32")
    arguments = (q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, None, softmax_scale, causal)
    if out is None:
        out, lse = flash_attn_varlen(*arguments, **options)
    else:
        lse = flash_attn_varlen_out(*arguments, **options, out=out)
    return _result(out, lse, return_lse, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    return_lse: bool = False,
    sinks: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: tuple[int, int] | None = None,
) -> _Result:
    """`flash_attn_func` for qkv `[B, S, 3, H, D]`."""
    q, k, v = _unpack("qkv", qkv, "batch, length", 3)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    blocks: dict[str, Any] = {"block_mask": block_mask, "block_size": block_size}
    return flash_attn_func(q, k, v, *options, return_attn_probs, return_lse=return_lse, sinks=sinks, **blocks)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    return_lse: bool = False,
    sinks: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: tuple[int, int] | None = None,
) -> _Result:
    """`flash_attn_func` for kv `[B, Sk, 2, Hk, D]`."""
    k, v = _unpack("kv", kv, "batch, length", 2)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    blocks: dict[str, Any] = {"block_mask": block_mask, "block_size": block_size}
    return flash_attn_func(q, k, v, *options, return_attn_probs, return_lse=return_lse, sinks=sinks, **blocks)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    return_lse: bool = False,
    sinks: Tensor | None = None,
) -> _Result:
    """`flash_attn_varlen_func` for qkv `[total, 3, H, D]`."""
    q, k, v = _unpack("qkv", qkv, "tokens", 3)
    lengths = (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    arguments = (*lengths, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return flash_attn_varlen_func(
        q, k, v, *arguments, deterministic, return_attn_probs, return_lse=return_lse, sinks=sinks
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    return_lse: bool = False,
    sinks: Tensor | None = None,
) -> _Result:
    """`flash_attn_varlen_func` for kv `[total_k, 2, Hk, D]`."""
    k, v = _unpack("kv", kv, "tokens", 2)
    lengths = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    arguments = (*lengths, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return flash_attn_varlen_func(
        q, k, v, *arguments, deterministic, return_attn_probs, return_lse=return_lse, sinks=sinks
    )


def keyword_options(
    window_size: Any,
    softcap: float,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    dropout_p: float = 0.0,
) -> dict[str, Any]:
    """The ops' keywords for flash-attn's options. Each one costs host time, so defaults are left out."""
    if window_size is None or isinstance(window_size, int) or len(window_size) != 2:
        raise ValueError(f"window_size must be (left, right), with -1 for no limit, but is {window_size}")
    options: dict[str, Any] = {}
    if window_size[0] != -1 or window_size[1] != -1:
        options["window_left"], options["window_right"] = window_size
    if softcap != 0:
        options["softcap"] = softcap
    if alibi_slopes is not None:
        options["alibi_slopes"] = alibi_slopes
    if sinks is not None:
        options["sinks"] = sinks
    if dropout_p != 0:
        options["dropout_p"] = dropout_p
    return options


def add_serving_options(
    options: dict[str, Any],
    s_aux: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    num_splits: int,
) -> None:
    if s_aux is not None:
        if "sinks" in options:
            raise ValueError("sinks and s_aux are both given, but are two names for one argument")
        options["sinks"] = s_aux
    if k_descale is not None:
        options["k_descale"] = checked_tensor("k_descale", k_descale)
    if v_descale is not None:
        options["v_descale"] = checked_tensor("v_descale", v_descale)
    if num_splits != 0:
        options["num_splits"] = num_splits


def checked_tensor(name: str, given: Any, kind: str = "a float32") -> Any:
    if given is not None and not isinstance(given, Tensor):
        raise TypeError(f"{name} must be {kind} tensor, but is a {type(given).__name__}")
    return given


def _block_options(block_mask: Any, block_size: Any) -> dict[str, Any]:
    """The op checks the values. For a wrong type, torch's own error would be about the op's schema."""
    if block_mask is not None and not isinstance(block_mask, Tensor):
        raise TypeError(f"block_mask must be a bool tensor, but is a {type(block_mask).__name__}")
    if block_size is None:
        return {"block_mask": block_mask}
    if not isinstance(block_size, (tuple, list)) or not all(map(_is_integer, block_size)):
        raise TypeError(f"block_size must be two integers, (rows, keys), but is {block_size!r}")
    return {"block_mask": block_mask, "block_size": [max(min(x, _LARGEST), -_LARGEST) for x in block_size]}


def _is_integer(number: Any) -> bool:
    return isinstance(number, (int, SymInt, Integral)) and not isinstance(number, bool)


def _check_options(
    softmax_scale: float | None, softcap: float, return_lse: bool, return_attn_probs: bool
) -> None:
    refuse_learned("softmax_scale", softmax_scale)
    refuse_learned("softcap", softcap)
    if return_lse and return_attn_probs:
        raise ValueError("return_lse and return_attn_probs are both set, but at most one may be")


def _result(out: Tensor, lse: Tensor, return_lse: bool, return_attn_probs: bool) -> _Result:
    if return_attn_probs:
        return out, lse, None
    return (out, lse) if return_lse else out


def _unpack(name: str, packed: Tensor, leading: str, count: int) -> tuple[Tensor, ...]:
    if packed.dim() != len(leading.split(",")) + 3 or packed.size(-3) != count:
        raise ValueError(
            f"{name} must be [{leading}, {count}, heads, head size], but has shape {list(packed.shape)}"
        )
    return packed.unbind(-3)
