"""`apply_rotary`, and the fake and CPU implementations and the derivative of its ops."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import SymInt, Tensor

from hipattn._compat.autograd import register_derivative
from hipattn._compat.inductor_offsets import keep_offset_of
from hipattn._ops.common.emulation import on_target_of_forward
from hipattn._ops.common.overlap import require_own_memory
from hipattn._ops.common.registration import register_op
from hipattn._ops.rotary.reference import rotate_in_place

_apply: Callable[..., Tensor] = torch.ops.hipattn._apply_rotary.default
_apply_in_place = torch.ops.hipattn._apply_rotary_.default
_rotate = torch.ops.hipattn._rotate.default


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    conjugate: bool = False,
    inplace: bool = False,
) -> Tensor:
    """Rotary position embedding of x `[B, S, H, D]`, or with `cu_seqlens` of packed x `[tokens, H, D]`.

    `cos` and `sin` are `[positions, rotary_dim / 2]`, and turn the first `rotary_dim` columns. A sequence's
    first token has the position `seqlen_offsets`, which is a number or a tensor `[sequences]`. `conjugate`
    turns the other way. `inplace` writes x, and allows no gradient.
    """
    refuse_learned_tables(cos, sin)
    if isinstance(seqlen_offsets, Tensor):
        firsts = seqlen_offsets
    else:
        cos, sin = _from_position(seqlen_offsets, x if cu_seqlens is None else None, cos, sin)
        firsts = None
    arguments = (x, cos, sin, firsts, cu_seqlens, interleaved, conjugate)
    if not inplace:
        return _apply(*arguments)
    _apply_in_place(*arguments)
    return x


def refuse_learned_tables(*tables: Tensor) -> None:
    if torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in tables):
        raise NotImplementedError("cos or sin requires grad, but the tables have no gradient. Detach them.")


def _from_position(first: int, batch: Tensor | None, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(first, (int, SymInt)):
        raise TypeError(f"seqlen_offsets must be an int or a tensor, but is a {type(first).__name__}")
    if first == 0 or cos.dim() != 2 or sin.shape != cos.shape:  # the op refuses such tables
        return cos, sin
    room = len(cos) - (batch.size(1) if batch is not None and batch.dim() == 4 else 0)
    if not 0 <= first <= room:
        raise ValueError(
            f"seqlen_offsets must be from 0 to {room}, as cos has {len(cos)} rows, but is {first}"
        )
    return cos[first:], sin[first:]


def _allocate(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _compute(x: Tensor, *arguments: Any) -> Tensor:
    out = _allocate(x).copy_(x)
    rotate_in_place(out, *arguments)
    return out


def _compute_in_place(x: Tensor, *arguments: Any) -> None:
    read = dict(zip(("cos", "sin", "seqlen_offsets", "cu_seqlens"), arguments, strict=False))
    require_own_memory({"x": x}, read)
    rotate_in_place(x, *arguments)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _, *tensors, ctx.interleaved, ctx.conjugate, ctx.path = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _rotate(grad, *ctx.saved_tensors, ctx.interleaved, not ctx.conjugate, ctx.path), *[None] * 7


_register = partial(register_op, known_as=lambda *_: "apply_rotary", around_cpu=on_target_of_forward)
_register("rotate", fake=_allocate, cpu=_compute)
_register("rotate_", fake=lambda x, *_: keep_offset_of(x), cpu=_compute_in_place)
register_derivative(_rotate, _backward, _save)
