"""Attention's derivatives past the first. They run torch's ops, on every device."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hipattn._compat.autograd import register_derivative
from hipattn._compat.internals import argument_names
from hipattn._ops.attention.inputs import INPUT_NAMES, DenseBatch, dense_batches, split_arguments
from hipattn._ops.attention.reference import Gradients
from hipattn._ops.attention.reference_double_backward import Incoming, add_second_derivatives
from hipattn._ops.common.vmap import call_for_each_entry

_backward = torch.ops.hipattn._flash_attn_backward.default
_double_backward = torch.ops.hipattn._flash_attn_double_backward.default

_BACKWARD_ARGUMENTS = argument_names(_backward)
# Those that have a gradient, in the order of the double backward's results.
_DIFFERENTIABLE = (*Gradients._fields, *Incoming._fields)


def wide_type(q: Tensor) -> torch.dtype:
    return torch.promote_types(q.dtype, torch.float32)


def gradients_in(part: DenseBatch, whole: Gradients) -> Gradients:
    """Views of what `part` adds to."""
    mask = whole.mask
    if mask is not None:
        mask = mask[(None,) * (len(part.rows) + 4 - mask.dim())]
        mask = mask[tuple(0 if size == 1 else at for at, size in zip(part.rows, mask.shape, strict=False))]
    return Gradients(
        None if whole.q is None else whole.q[part.queries],
        None if whole.k is None else whole.k[part.keys],
        None if whole.v is None else whole.v[part.keys],
        mask,
        whole.sinks,
    )


def _allocate(*arguments: Any) -> tuple[Tensor | None, ...]:
    inputs, (grad_out, grad_lse, *_, wanted) = split_arguments(arguments)
    sources = (*(getattr(inputs, name) for name in Gradients._fields), grad_out, grad_lse)
    return tuple(x.new_empty(x.shape) if each else None for x, each in zip(sources, wanted, strict=True))


def _compute(*arguments: Any) -> tuple[Tensor | None, ...]:
    inputs, (grad_out, grad_lse, *direction, _) = split_arguments(arguments)
    zeros = partial(inputs.q.new_zeros, dtype=wide_type(inputs.q))
    if grad_lse is None:
        grad_lse = zeros(inputs.q.shape[:-1]).mT
    results = _allocate(*arguments)
    sums = Gradients(*(None if each is None else zeros(each.shape) for each in results[:-2]))
    to_grad_out, to_grad_lse = zeros(grad_out.shape), zeros(grad_lse.shape)
    for part in dense_batches(inputs):
        add_second_derivatives(
            *part.operands(inputs),
            Incoming(grad_out[part.queries], grad_lse[part.rows]),
            gradients_in(part, Gradients(*direction)),
            gradients_in(part, sums),
            Incoming(to_grad_out[part.queries], to_grad_lse[part.rows]),
        )
    return tuple(
        None if result is None or total is None else result.copy_(total)
        for result, total in zip(results, (*sums, to_grad_out, to_grad_lse), strict=True)
    )


def _save(ctx: Any, arguments: Sequence[Any]) -> None:
    ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in arguments))
    ctx.options = [None if isinstance(x, Tensor) else x for x in arguments]
    ctx.set_materialize_grads(False)


def _saved(ctx: Any) -> list[Any]:
    return [option if x is None else x for x, option in zip(ctx.saved_tensors, ctx.options, strict=True)]


def _save_backward(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """What the forward pass kept counts as a function of its inputs, and is computed again."""
    named = dict(zip(_BACKWARD_ARGUMENTS, inputs, strict=True))
    _save(ctx, [named[name] for name in (*INPUT_NAMES, *Incoming._fields)])


def _second_derivatives(ctx: Any, *direction: Tensor | None) -> tuple[Tensor | None, ...]:
    needed = dict(zip(_BACKWARD_ARGUMENTS, ctx.needs_input_grad, strict=True))
    results = _double_backward(*_saved(ctx), *direction, [needed[name] for name in _DIFFERENTIABLE])
    return tuple(map(dict(zip(_DIFFERENTIABLE, results, strict=True)).get, _BACKWARD_ARGUMENTS))


def _higher_derivatives(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    """By autograd through `_compute`, which keeps every chunk. torch's `hvp` needs one such."""
    arguments = _saved(ctx)
    places = [place for place, needed in enumerate(ctx.needs_input_grad) if needed]

    def used_results(*tensors: Tensor) -> list[Tensor | None]:
        results = _compute(*(dict(enumerate(arguments)) | dict(zip(places, tensors, strict=True))).values())
        return [result for result, grad in zip(results, grads, strict=True) if grad is not None]

    if not (given := [grad for grad in grads if grad is not None]):
        return (None,) * len(arguments)
    pull_back = torch.func.vjp(used_results, *(arguments[place] for place in places))[1]
    return tuple(map(dict(zip(places, pull_back(given), strict=True)).get, range(len(arguments))))


torch.library.register_kernel(_double_backward, None, _compute)
torch.library.register_fake(_double_backward, _allocate)
torch.library.register_vmap(_double_backward, partial(call_for_each_entry, _double_backward))
register_derivative(_backward, _second_derivatives, _save_backward)
register_derivative(_double_backward, _higher_derivatives, lambda ctx, inputs, output: _save(ctx, inputs))
