"""The fake, CPU and autograd implementations of attention's private ops (csrc/torch/attention_passes.cpp)."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hipattn._attention_inputs import Inputs, parts_of, split_arguments
from hipattn._paths import obey_kernel_path
from hipattn._place import current_place, running_in
from hipattn._plain_attention import Gradients, add_gradients, attend
from hipattn._registration import refuse_gradients, register_op
from hipattn._vmap_dropout import obey_randomness

flash_attn = torch.ops.hipattn.flash_attn.default
flash_attn_varlen = torch.ops.hipattn._flash_attn_varlen.default
_forward_op = torch.ops.hipattn._flash_attn.default
_backward_op = torch.ops.hipattn._flash_attn_backward.default


class _Outputs(NamedTuple):
    out: Tensor
    lse: Tensor
    out_residual: Tensor | None = None
    softmax_state: Tensor | None = None
    ran_on: Tensor | None = None


class _BackwardArguments(NamedTuple):
    out: Tensor
    out_residual: Tensor | None
    softmax_state: Tensor | None
    ran_on: Tensor | None
    grad_out: Tensor
    grad_lse: Tensor | None
    q_order: Sequence[int]
    k_order: Sequence[int]
    v_order: Sequence[int]
    wanted: Sequence[bool]
    """The gradients of q, of k and v together, of the mask and of the sinks."""


def _empty(like: Tensor, size: Sequence[int], order: Sequence[int]) -> Tensor:
    return torch.empty_permuted(size, (*order, len(order)), dtype=like.dtype, device=like.device)


def _wide_type(q: Tensor) -> torch.dtype:
    return torch.promote_types(q.dtype, torch.float32)


def _allocate_outputs(*arguments: Any) -> tuple[Any, ...]:
    inputs, (out_order, for_backward) = split_arguments(arguments)
    q = inputs.q
    *batch, length, heads, _ = q.shape
    out = _empty(q, (*batch, length, heads, inputs.v.size(-1)), out_order)
    lse = q.new_empty((*batch, heads, length), dtype=_wide_type(q))
    if not for_backward:
        return tuple(_Outputs(out, lse))
    residual = _empty(q, out.shape, out_order) if q.dtype.itemsize == 2 else None
    state = q.new_empty((*lse.shape, 2), dtype=torch.float32)
    return out, lse, residual, state, current_place(q)


def _compute_outputs(*arguments: Any) -> tuple[Any, ...]:
    inputs, _ = split_arguments(arguments)
    out, lse, *for_kernels = outputs = _allocate_outputs(*arguments)
    for part in parts_of(inputs):
        attend(*part.operands(inputs), lse.dtype, out[part.queries], lse[part.rows])
    # The plain backward pass computes what it needs again.
    for unused in for_kernels:
        if unused is not None:
            unused.zero_()
    return outputs


def _note_place(run: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
    outputs = _Outputs(*run(*arguments))
    if outputs.softmax_state is None:
        return tuple(outputs)
    return tuple(outputs._replace(ran_on=current_place(outputs.out)))


def _run_in_noted_place(run: Callable[..., Any], *arguments: Any) -> Any:
    with running_in(_BackwardArguments(*split_arguments(arguments)[1][:-1]).ran_on):
        return run(*arguments)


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


def _compute_gradients(*arguments: Any) -> tuple[Tensor | None, ...]:
    inputs, rest = split_arguments(arguments)
    given = _BackwardArguments(*rest)
    dtype = _wide_type(inputs.q)
    grad_lse = given.grad_lse
    if grad_lse is None:
        grad_lse = inputs.q.new_zeros(inputs.q.shape[:-1], dtype=dtype).mT
    results = _allocate_gradients(*arguments)
    sums = Gradients(*(None if each is None else each.new_zeros(each.shape, dtype=dtype) for each in results))
    for part in parts_of(inputs):
        q, k, v, options = part.operands(inputs)
        own = Gradients(
            None if sums.q is None else sums.q[part.queries],
            None if sums.k is None else sums.k[part.keys],
            None if sums.v is None else sums.v[part.keys],
            None if sums.mask is None else _part_of_mask(sums.mask, part.rows),
            sums.sinks,
        )
        add_gradients(q, k, v, options, given.grad_out[part.queries], grad_lse[part.rows], own)
    return tuple(
        None if result is None or total is None else result.copy_(total)
        for result, total in zip(results, sums, strict=True)
    )


def _part_of_mask(mask: Tensor, outer: tuple[int, ...]) -> Tensor:
    mask = mask[(None,) * (len(outer) + 4 - mask.dim())]
    return mask[tuple(0 if size == 1 else index for index, size in zip(outer, mask.shape, strict=False))]


def _order_of(tensor: Tensor) -> list[int]:
    """All dimensions but the last, outermost first. One whose stride says nothing keeps its place."""
    sizes, strides = tensor.shape, tensor.stride()
    dims = range(len(sizes) - 1)
    telling = [dim for dim in dims if sizes[dim] > 1 and strides[dim] != 0]
    ranked = iter(sorted(telling, key=strides.__getitem__, reverse=True))
    return [next(ranked) if dim in telling else dim for dim in dims]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    given, (ctx.out_order, _, ctx.path) = split_arguments(inputs)
    if given.alibi_slopes is not None and given.alibi_slopes.requires_grad:
        raise NotImplementedError(
            "alibi_slopes requires grad, but slopes have no gradient. Detach them, or learn an additive mask."
        )
    if given.block_table is not None:
        raise NotImplementedError(
            "an input requires grad, but attention with a block_table has no backward pass"
        )
    out, _, *for_backward = output
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*(each for each in for_backward if each is not None))
    ctx.numbers = [None if isinstance(each, Tensor) else each for each in given]
    ctx.save_for_backward(out, *for_backward, *(each if isinstance(each, Tensor) else None for each in given))


def _backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *unused: None) -> tuple[Any, ...]:
    out, residual, state, ran_on, *tensors = ctx.saved_tensors
    inputs = Inputs(
        *(number if each is None else each for each, number in zip(tensors, ctx.numbers, strict=True))
    )
    needs = Inputs(*ctx.needs_input_grad[: len(inputs)])
    if state is None:
        # The call was traced, by make_fx for example, where nothing required grad.
        with torch.no_grad():
            out, _, residual, state, ran_on = _forward_op(*inputs, ctx.out_order, True, ctx.path)
    if grad_out is None:
        grad_out = out.new_zeros(()).expand_as(out)
    orders = (_order_of(operand) for operand in (inputs.q, inputs.k, inputs.v))
    wanted = (needs.q, needs.k or needs.v, needs.mask, needs.sinks)
    grads = _backward_op(*inputs, out, residual, state, ran_on, grad_out, grad_lse, *orders, wanted, ctx.path)
    named = dict(zip(Gradients._fields, grads, strict=True))
    return *(named[name] if needed else None for name, needed in needs._asdict().items()), None, None, None


register_op("flash_attn", fake=_allocate_outputs, cpu=_compute_outputs, around_cpu=_note_place)
register_op(
    "flash_attn_backward", fake=_allocate_gradients, cpu=_compute_gradients, around_cpu=_run_in_noted_place
)
torch.library.register_autograd(_forward_op, _backward, setup_context=_save)
refuse_gradients("flash_attn_backward", "hipattn's attention has no second derivative (double backward)")
obey_kernel_path(torch.ops.hipattn._flash_attn_varlen)
obey_randomness(flash_attn)
obey_randomness(flash_attn_varlen)
