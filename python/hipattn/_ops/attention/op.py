"""The fake and CPU implementations of attention's private ops (csrc/torch/attention/passes.cpp)."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hipattn._compat.inductor_offsets import keep_offset_of
from hipattn._compat.saved_seeds import save_seeds_when_compiling
from hipattn._compat.vmap_dropout import obey_randomness
from hipattn._ops.attention.derivatives import gradients_in, wide_type
from hipattn._ops.attention.fp8 import spoil_heads
from hipattn._ops.attention.inputs import Inputs, dense_batches, split_arguments
from hipattn._ops.attention.reference import Gradients, Whole, add_gradients, attend
from hipattn._ops.attention.vmap import call_as_one_batch
from hipattn._ops.common.emulation import on_target_of_forward
from hipattn._ops.common.overlap import require_own_memory
from hipattn._ops.common.registration import refuse_gradients, register_op

flash_attn: Callable[..., tuple[Tensor, Tensor]] = torch.ops.hipattn.flash_attn.default
flash_attn_varlen = torch.ops.hipattn._flash_attn_varlen.default
flash_attn_varlen_out = torch.ops.hipattn._flash_attn_varlen_out.default

_NO_STATE = torch.finfo(torch.float32).min  # no kernel gives it as the logarithm of a row's sum


def refuse_learned(name: str, number: object) -> None:
    """An op would read a tensor as a plain number, and drop its gradient."""
    if isinstance(number, Tensor) and number.requires_grad and torch.is_grad_enabled():
        raise TypeError(f"{name} must be a number, but is a tensor that requires grad")


class _BackwardArguments(NamedTuple):
    out: Tensor | None
    out_residual: Tensor | None
    softmax_state: Tensor
    grad_out: Tensor
    grad_lse: Tensor | None
    q_order: Sequence[int]
    k_order: Sequence[int]
    v_order: Sequence[int]
    wanted: Sequence[bool]
    """The gradients of q, of k and v together, of the mask and of the sinks."""


def _empty(like: Tensor, size: Sequence[int], order: Sequence[int]) -> Tensor:
    return torch.empty_permuted(size, (*order, len(order)), dtype=like.dtype, device=like.device)


def _allocate_lse(q: Tensor) -> Tensor:
    *batch, length, heads, _ = q.shape
    return q.new_empty((*batch, heads, length), dtype=wide_type(q))


def _allocate_outputs(*arguments: Any) -> tuple[Any, ...]:
    inputs, (out_order, for_backward) = split_arguments(arguments)
    q = inputs.q
    out, lse = _empty(q, (*q.shape[:-1], inputs.v.size(-1)), out_order), _allocate_lse(q)
    if not for_backward:
        return out, lse, None, None
    residual = _empty(q, out.shape, out_order) if q.dtype.itemsize == 2 else None
    state = q.new_empty((*lse.shape, 2), dtype=torch.float32)
    return out, lse, residual, state


def _trace_outputs(*arguments: Any) -> tuple[Any, ...]:
    if split_arguments(arguments)[0].dropout_seed is not None:
        save_seeds_when_compiling()
    return _allocate_outputs(*arguments)


def _attend_all(inputs: Inputs, out: Tensor, lse: Tensor) -> None:
    for part in dense_batches(inputs):
        q, k, v, options = part.operands(inputs)
        attend(q, k, v, options, lse.dtype, out[part.queries], lse[part.rows])
        spoil_heads(out[part.queries], lse[part.rows], k, options.k_descale, options.v_descale)


def _trace_into(q: Tensor, *arguments: Any) -> Tensor:
    keep_offset_of(arguments[-1])
    return _allocate_lse(q)


def _compute_into(*arguments: Any) -> Tensor:
    inputs, (out,) = split_arguments(arguments)
    require_own_memory({"out": out}, vars(inputs))
    lse = _allocate_lse(inputs.q)
    _attend_all(inputs, out, lse)
    return lse


def _compute_outputs(*arguments: Any) -> tuple[Any, ...]:
    inputs, _ = split_arguments(arguments)
    out, lse, residual, state = outputs = _allocate_outputs(*arguments)
    _attend_all(inputs, out, lse)
    # The reference's backward pass computes what it needs again.
    if residual is not None:
        residual.zero_()
    if state is not None:
        state.fill_(_NO_STATE)
    return outputs


def _emulate_backward(run: Callable[..., Any], *arguments: Any) -> Any:
    """A checkpoint may have repeated the forward pass on the reference, which leaves the kernels no state."""
    inputs, rest = split_arguments(arguments)
    given = _BackwardArguments(*rest[:-1])
    if (given.softmax_state.flatten()[-1:] == _NO_STATE).any():
        arguments = (*inputs.as_arguments(), *given._replace(out=None), rest[-1])
    return on_target_of_forward(run, *arguments)


def _allocate_gradients(*arguments: Any) -> tuple[Tensor | None, ...]:
    inputs, rest = split_arguments(arguments)
    given = _BackwardArguments(*rest)
    wants_q, wants_keys, wants_mask, wants_sinks = given.wanted
    mask, sinks = inputs.mask, inputs.sinks
    return (
        _empty(inputs.q, inputs.q.shape, given.q_order) if wants_q else None,
        _empty(inputs.k, inputs.k.shape, given.k_order) if wants_keys else None,
        _empty(inputs.v, inputs.v.shape, given.v_order) if wants_keys else None,
        mask.new_empty(mask.shape) if wants_mask and mask is not None else None,
        sinks.new_empty(sinks.shape) if wants_sinks and sinks is not None else None,
    )


def _write_gradients(
    inputs: Inputs, results: Gradients, grad_out: Tensor, grad_lse: Tensor | None, whole: Whole | None = None
) -> None:
    dtype = wide_type(inputs.q)
    if grad_lse is None:
        grad_lse = inputs.q.new_zeros(inputs.q.shape[:-1], dtype=dtype).mT
    sums = Gradients(*(None if each is None else each.new_zeros(each.shape, dtype=dtype) for each in results))
    for part in dense_batches(inputs):
        incoming = grad_out[part.queries], grad_lse[part.rows]
        own = None if whole is None else Whole(whole.lse[part.rows], whole.delta[part.rows])
        add_gradients(*part.operands(inputs), *incoming, gradients_in(part, sums), own)
    for result, total in zip(results, sums, strict=True):
        if result is not None and total is not None:
            result.copy_(total)


def _compute_gradients(*arguments: Any) -> tuple[Tensor | None, ...]:
    inputs, rest = split_arguments(arguments)
    given = _BackwardArguments(*rest)
    results = _allocate_gradients(*arguments)
    _write_gradients(inputs, Gradients(*results), given.grad_out, given.grad_lse)
    return results


def _trace_gradients_into(q: Tensor, *arguments: Any) -> Tensor:
    for gradient in arguments[-3:]:
        keep_offset_of(gradient)
    return _allocate_lse(q)


def _compute_gradients_into(*arguments: Any) -> Tensor:
    inputs, (out, lse, grad_out, dq, dk, dv) = split_arguments(arguments)
    written = {"dq": dq, "dk": dk, "dv": dv}
    require_own_memory(written, {**vars(inputs), "out": out, "softmax_lse": lse, "dout": grad_out})
    products = (out.to(lse.dtype) * grad_out).sum(3).mT
    delta = _allocate_lse(inputs.q).copy_(products).masked_fill_(lse.isinf(), 0)
    _write_gradients(inputs, Gradients(dq, dk, dv, None, None), grad_out, None, Whole(lse, delta))
    return delta


for _name in ("flash_attn", "flash_attn_paged"):
    register_op(
        _name,
        fake=_trace_outputs,
        cpu=_compute_outputs,
        known_as=lambda *_: "flash_attn",
        under_vmap=call_as_one_batch,
    )
register_op("flash_attn_out", fake=_trace_into, cpu=_compute_into, known_as=lambda *_: "flash_attn")
register_op(
    "flash_attn_backward",
    fake=_allocate_gradients,
    cpu=_compute_gradients,
    around_cpu=_emulate_backward,
    under_vmap=call_as_one_batch,
)
register_op(
    "flash_attn_backward_out",
    fake=_trace_gradients_into,
    cpu=_compute_gradients_into,
    known_as=lambda *_: "flash_attn_backward",
    around_cpu=on_target_of_forward,
)
refuse_gradients(
    "flash_attn_paged",
    "attention with a block_table has no backward pass: train with packed keys, or detach its output",
)
obey_randomness(flash_attn)
obey_randomness(flash_attn_varlen)
