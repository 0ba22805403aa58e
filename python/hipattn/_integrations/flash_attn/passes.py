"""flash-attn 2.8's private functions: the two passes of attention, for callers that join them themselves."""

from typing import Any

import torch
from torch import Tensor

from hipattn._ops.attention.flash_api import keyword_options
from hipattn._ops.attention.inputs import Inputs, dense_batches
from hipattn._ops.attention.reference import write_signed_weights

Forward = tuple[Tensor, Tensor, Tensor, Tensor]
"""`out`, `softmax_lse`, `S_dmask` and `rng_state`."""

_forward_pass = torch.ops.hipattn._forward_pass.default
_backward_pass = torch.ops.hipattn._backward_pass.default

_LEAST_DROPOUT = 2.0**-33  # the masks' 32-bit words drop nothing under it
_S_DMASK_TILE = 128


def drops_anything(dropout_p: float) -> bool:
    """diffusers asks for a dropout of 1e-30, only to get `lse`."""
    return not 0 <= dropout_p < _LEAST_DROPOUT


def as_flash_attn_lse(lse: Tensor) -> Tensor:
    """There, a row that saw no key has +inf."""
    return lse.nan_to_num(torch.nan, torch.inf, torch.inf)


def _get_block_size_n(device: torch.device, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """How many keys of a row of `S_dmask` share a scale: here, all."""
    return 2**31 - 1


def _options(
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    dropout_p = dropout_p if drops_anything(dropout_p) else 0
    return {
        **keyword_options(window, softcap, alibi_slopes, None, dropout_p),
        "scale": scale,
        "causal": causal,
    }


def _forward_results(out: Tensor, lse: Tensor, seed: Tensor | None, weights: Tensor | None = None) -> Forward:
    rng_state = out.new_empty(2, dtype=torch.int64) if seed is None else seed
    return out, as_flash_attn_lse(lse), out.new_empty(0) if weights is None else weights, rng_state


@torch.no_grad()
def _signed_weights(inputs: Inputs, longest: tuple[int, int]) -> Tensor:
    """`longest` counts queries and keys. The kernels store no probabilities, so torch's ops compute them."""
    parts = list(dense_batches(inputs))
    is_packed = inputs.offsets_q is not None
    if is_packed:
        parts = parts[1:-1]  # the others hold the queries of no sequence
    rounded = [-(-length // _S_DMASK_TILE) * _S_DMASK_TILE for length in longest]
    sequences = len(parts) if is_packed else len(inputs.q)
    weights = inputs.q.new_zeros((sequences, inputs.q.size(2), *rounded))
    for part, own in zip(parts, torch.split(weights, 1) if is_packed else [weights], strict=False):
        q, k, v, options = part.operands(inputs)
        if k.size(1) > 0:
            write_signed_weights(q, k, v, options, own[:, :, : q.size(1), : k.size(1)])
    return weights


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> Forward:
    window = (window_size_left, window_size_right)
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    out, lse, seed = _forward_pass(q, k, v, None, None, **options)
    if seed is None or not return_softmax:
        return _forward_results(out, lse, seed)
    inputs = Inputs(q=q, k=k, v=v, dropout_seed=seed, **options)
    return _forward_results(out, lse, seed, _signed_weights(inputs, (q.size(1), k.size(1))))


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> Forward:
    """Every element is written, whatever `zero_tensors` says."""
    if leftpad_k is not None:
        raise ValueError("hipattn's packed sequences take no leftpad_k: use flash_attn_with_kvcache")
    if return_softmax and (max_seqlen_q is None or max_seqlen_k is None):
        raise ValueError("max_seqlen_q and max_seqlen_k size the probabilities, so they can't be None")
    window = (window_size_left, window_size_right)
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    # Pages need no offsets beside their lengths.
    offsets_k = None if block_table is not None and seqused_k is not None else cu_seqlens_k
    options |= {"block_table": block_table, "seqlens_k": seqused_k}
    out, lse, seed = _forward_pass(q, k, v, cu_seqlens_q, offsets_k, **options)
    if seed is None or not return_softmax:
        return _forward_results(out, lse, seed)
    if block_table is None:
        k, v = k[None], v[None]
    inputs = Inputs(
        q=q[None], k=k, v=v, offsets_q=cu_seqlens_q, offsets_k=offsets_k, dropout_seed=seed, **options
    )
    return _forward_results(out, lse, seed, _signed_weights(inputs, (max_seqlen_q, max_seqlen_k)))


def _backward(
    inputs: tuple[Tensor, Tensor, Tensor], gradients: tuple[Tensor | None, ...], *offsets: Any, **options: Any
) -> Tensor:
    dq, dk, dv = (x.new_empty(x.shape) if dx is None else dx for x, dx in zip(inputs, gradients, strict=True))
    with torch.no_grad():
        delta: Tensor = _backward_pass(*inputs, *offsets, **options, dq=dq, dk=dk, dv=dv)
    return delta


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Fills `dq`, `dk` and `dv`, and returns each row's sum of `dout * out`.

    `out` and `softmax_lse` may be merged over more keys than `k` has, as in ring attention.
    """
    window = (window_size_left, window_size_right)
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    options |= {"seed": rng_state, "out": out, "lse": softmax_lse, "dout": dout}
    return _backward((q, k, v), (dq, dk, dv), None, None, **options)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    window = (window_size_left, window_size_right)
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    options |= {"seed": rng_state, "out": out, "lse": softmax_lse, "dout": dout}
    return _backward((q, k, v), (dq, dk, dv), cu_seqlens_q, cu_seqlens_k, **options)
