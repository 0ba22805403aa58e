"""flash-attn 2.8's rotary functions, on `hipattn.apply_rotary`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hipattn._ops.rotary import op


class _Turn(NamedTuple):
    """A rotation of some parts of one tensor, but for its tensor arguments."""

    parts: Callable[[Tensor], tuple[Tensor, ...]]
    interleaved: bool
    first_position: int


def _memory_of(x: Tensor) -> Tensor:
    """As in flash-attn, autograd is not told of the write: it would refuse a leaf, or a result of `split`."""
    return x.data if x.requires_grad else x


def _turn_parts(x: Tensor, turn: _Turn, conjugate: bool, *tensors: Any) -> Tensor:
    """`tensors` are each sequence's first position, `cu_seqlens`, and then cos and sin for each part."""
    firsts, cu_seqlens, *tables = tensors
    offsets = turn.first_position if firsts is None else firsts
    for part, cos, sin in zip(turn.parts(x), tables[::2], tables[1::2], strict=True):
        options = {"seqlen_offsets": offsets, "cu_seqlens": cu_seqlens, "interleaved": turn.interleaved}
        op.apply_rotary(part, cos, sin, **options, conjugate=conjugate, inplace=True)
    return x


class _TurnParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, turn: _Turn, conjugate: bool, inplace: bool, *tensors: Any) -> Tensor:
        ctx.turn, ctx.conjugate = turn, conjugate
        ctx.save_for_backward(*tensors)
        turned = _turn_parts(
            _memory_of(x) if inplace else x.clone(memory_format=torch.contiguous_format),
            turn,
            conjugate,
            *tensors,
        )
        return x if inplace else turned

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        return _turned(grad, ctx.turn, not ctx.conjugate, False, *tensors), *[None] * (3 + len(tensors))


_turned: Callable[..., Tensor] = _TurnParts.apply


def _in_place(
    x: Tensor,
    parts: Callable[[Tensor], tuple[Tensor, ...]],
    tables: tuple[Tensor, ...],
    interleaved: bool,
    seqlen_offsets: int | Tensor,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    op.refuse_learned_tables(*tables)
    first, firsts = (0, seqlen_offsets) if isinstance(seqlen_offsets, Tensor) else (seqlen_offsets, None)
    turn, tensors = _Turn(parts, interleaved, first), (firsts, cu_seqlens, *tables)
    if not (x.requires_grad and torch.is_grad_enabled()):
        _turn_parts(_memory_of(x), turn, False, *tensors)
        return x
    if not torch.compiler.is_compiling():
        return _turned(x, turn, False, True, *tensors)
    # A traced autograd function may not write its input. Inductor drops this copy where nothing reads it.
    turned = _turned(x, turn, False, False, *tensors)
    x.data.copy_(turned.detach())
    return turned


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """For callers with an autograd function of their own. `max_seqlen` has no effect."""
    options: dict[str, Any] = {"seqlen_offsets": seqlen_offsets, "cu_seqlens": cu_seqlens}
    target = _memory_of(x) if inplace and not torch.is_grad_enabled() else x
    out = op.apply_rotary(
        target, cos, sin, **options, interleaved=interleaved, conjugate=conjugate, inplace=inplace
    )
    return x if inplace else out


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`hipattn.apply_rotary`, but that `inplace` has a gradient too. It flows through the result alone."""
    if inplace:
        return _in_place(x, lambda whole: (whole,), (cos, sin), interleaved, seqlen_offsets, cu_seqlens)
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved)


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in place, in `[B, S, 3, H, D]`, or with `num_heads_q` in `[B, S, H + 2 Hk, D]`."""
    if qkv.dim() == 5 and qkv.size(2) == 3:
        queries, keys = 1, 1
    elif qkv.dim() == 4 and num_heads_q is not None and num_heads_q in range(qkv.size(2), -1, -2):
        queries, keys = num_heads_q, (qkv.size(2) - num_heads_q) // 2
    else:
        raise ValueError(
            "qkv must be [batch, length, 3, heads, head size] or [batch, length, num_heads_q + 2 * key "
            f"heads, head size], but has shape {list(qkv.shape)} with num_heads_q={num_heads_q}"
        )

    def heads(whole: Tensor, first: int, count: int) -> Tensor:
        return whole.narrow(2, first, count).flatten(2, -2)

    # One launch serves both if they share the tables, and flattening their heads makes no copy.
    if cos_k is None and sin_k is None and (qkv.dim() == 4 or qkv.is_contiguous()):
        both = queries + keys
        return _in_place(qkv, lambda x: (heads(x, 0, both),), (cos, sin), interleaved, seqlen_offsets)
    tables = (cos, sin, cos if cos_k is None else cos_k, sin if sin_k is None else sin_k)
    # The second launch must not be refused after the first has written.
    if any((x.shape, x.dtype, x.device) != (cos.shape, cos.dtype, cos.device) for x in tables):
        raise ValueError("sin, cos_k and sin_k must have the shape, type and device of cos")
    return _in_place(
        qkv, lambda x: (heads(x, 0, queries), heads(x, queries, keys)), tables, interleaved, seqlen_offsets
    )


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotates k in place, in `[B, S, 2, H, D]`."""
    if kv.dim() != 5 or kv.size(2) != 2:
        raise ValueError(f"kv must be [batch, length, 2, heads, head size], but has shape {list(kv.shape)}")
    return _in_place(kv, lambda whole: (whole[:, :, 0],), (cos, sin), interleaved, seqlen_offsets)


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair (a, b) of the last dimension as (-b, a)."""
    members = -1 if interleaved else -2
    first, second = torch.unflatten(x, -1, (-1, 2) if interleaved else (2, -1)).unbind(members)
    return torch.stack((-second, first), members).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """The same rotation in torch's ops. The tables have a row for each token, and may have a batch too."""
    rotated, rest = torch.split(x, [2 * cos.size(-1), x.size(-1) - 2 * cos.size(-1)], -1)
    cos, sin = (torch.stack((t, t), -1 if interleaved else -2).flatten(-2).unsqueeze(-2) for t in (cos, sin))
    return torch.cat((rotated * cos + rotate_half(rotated, interleaved) * sin, rest), -1)
