"""`merge_attention`, and the fake and CPU implementations and the derivative of its ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hipattn._compat.autograd import register_derivative
from hipattn._compat.inductor_offsets import keep_offset_of
from hipattn._ops.common.overlap import require_own_memory
from hipattn._ops.common.registration import register_op
from hipattn._ops.merge.reference import gradients, merge


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, *, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`(out, lse)` of attention over two sets of keys, from those over each set.

    The outs are `[B, S, H, D]` with each lse `[B, H, S]`, or `[tokens, H, D]` with `[H, tokens]`. If their
    types differ, the result has the promoted one. A part whose lse is -inf or +inf saw no key, and counts for
    nothing. Give sinks to one part only. `out` may be `out_a` or `out_b` itself, and allows no gradient.
    """
    if out is None:
        return _merge(out_a, lse_a, out_b, lse_b)
    return out, _merge_out(out_a, lse_a, out_b, lse_b, out)


def _new_out(out_a: Tensor, out_b: Tensor) -> Tensor:
    return out_a.new_empty(out_a.shape, dtype=torch.promote_types(out_a.dtype, out_b.dtype))


def _new_lse(lse_a: Tensor, lse_b: Tensor) -> Tensor:
    return lse_a.new_empty(lse_a.shape, dtype=torch.promote_types(lse_a.dtype, lse_b.dtype))


def _allocate(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    return _new_out(out_a, out_b), _new_lse(lse_a, lse_b)


def _compute(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = _allocate(out_a, lse_a, out_b, lse_b)
    return out, lse.copy_(merge(out_a, lse_a, out_b, lse_b, out))


def _trace_into(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor) -> Tensor:
    keep_offset_of(out)
    return _new_lse(lse_a, lse_b)


def _compute_into(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor) -> Tensor:
    parts = {name: x for name, x in (("out_a", out_a), ("out_b", out_b)) if not _is_same(x, out)}
    require_own_memory({"out": out}, {**parts, "lse_a": lse_a, "lse_b": lse_b})
    return _new_lse(lse_a, lse_b).copy_(merge(out_a, lse_a, out_b, lse_b, out))


def _is_same(part: Tensor, out: Tensor) -> bool:
    steps = zip(out.shape, out.stride(), part.stride(), strict=True)
    is_alike = part.dtype == out.dtype and all(size == 1 or own == other for size, own, other in steps)
    return is_alike and part.data_ptr() == out.data_ptr()


def _save_parts(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:4])


def _backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
    return *gradients(ctx.saved_tensors, grad_out, grad_lse, ctx.needs_input_grad), None


register_op("merge_parts", fake=_allocate, cpu=_compute, known_as=lambda *_: "merge_attention")
register_op("merge_parts_into", fake=_trace_into, cpu=_compute_into, known_as=lambda *_: "merge_attention")
register_derivative(torch.ops.hipattn._merge_parts.default, _backward, _save_parts)

_merge: Callable[..., tuple[Tensor, Tensor]] = torch.ops.hipattn._merge_attention.default
_merge_out: Callable[..., Tensor] = torch.ops.hipattn._merge_attention_out.default
