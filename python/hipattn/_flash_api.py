"""flash-attn's functions."""

from torch import Tensor

from hipattn._attention_op import flash_attn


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
) -> Tensor | tuple[Tensor, Tensor] | tuple[Tensor, Tensor, None]:
    """Attention of q `[B, Sq, H, D]` over k `[B, Sk, Hk, D]` and v `[B, Sk, Hk, Dv]`, as in flash-attn 2.8.

    Returns `out` `[B, Sq, H, Dv]`; with `return_lse`, `(out, lse)`; with `return_attn_probs`,
    `(out, lse, None)`, as the probabilities are never stored. `sinks` `[H]` adds one logit to the denominator
    of each row. Results are deterministic whatever `deterministic` says.
    """
    require_no_dropout(dropout_p)
    if return_lse and return_attn_probs:
        raise ValueError("return_lse and return_attn_probs are both set, but at most one may be")
    if len(window_size) != 2:
        raise ValueError(f"window_size must be (left, right), but is {window_size}")
    out: Tensor
    lse: Tensor
    out, lse = flash_attn(
        q,
        k,
        v,
        None,
        softmax_scale,
        causal,
        window_left=window_size[0],
        window_right=window_size[1],
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
    )
    if return_attn_probs:
        return out, lse, None
    return (out, lse) if return_lse else out


def require_no_dropout(dropout_p: float) -> None:
    if dropout_p != 0:
        raise NotImplementedError(f"dropout_p is {dropout_p}, but only 0 is supported yet")
