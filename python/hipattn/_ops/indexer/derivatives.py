"""The derivatives of the indexer's scores, of all keys or of listed ones."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hipattn._compat.autograd import register_derivative
from hipattn._compat.internals import argument_names
from hipattn._ops.common.registration import refuse_gradients
from hipattn._ops.indexer.reference import Inputs


def register_derivatives() -> None:
    dense, listed = torch.ops.hipattn._indexer_scores.default, torch.ops.hipattn._listed_scores.default
    for op, save in ((dense, _save_dense), (listed, _save_listed)):
        register_derivative(op, partial(_backward, argument_names(op).index("k_scale")), save)
    refuse_gradients("indexer_backward", "hipattn's indexer has no second derivative")


def _save_dense(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *arguments, path = inputs
    given = Inputs(*arguments)
    # Backward has no rocWMMA kernel, and never rounds float32, which the matrix units may need.
    if path == "rocwmma" or (path == "matrix" and given.round_to_half):
        path = "auto"
    _save(ctx, given, None, path)


def _save_listed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    q, k, weights, indices, scale, k_scale, path = inputs
    _save(ctx, Inputs(q, k, weights, scale, k_scale=k_scale), indices, path)


def _save(ctx: Any, inputs: Inputs, indices: Tensor | None, path: str) -> None:
    operands = inputs.q, inputs.k, inputs.weights
    ctx.layouts = [None if x is None else (x.shape, x.dtype) for x in (*operands, inputs.k_scale)]
    ctx.refusal = None
    if inputs.block_table is not None or inputs.q.element_size() == 1:
        kind = "fp8" if inputs.block_table is None else "paged"
        ctx.refusal = f"hipattn's indexer has no gradient with {kind} keys: detach its inputs"
    elif inputs.topk is None:
        ctx.save_for_backward(indices, *operands, inputs.k_start, inputs.k_end, inputs.k_scale)
        ctx.options, ctx.path = (inputs.scale, inputs.causal, inputs.pos0, inputs.ratio), path


def _backward(k_scale_at: int, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    grads: list[Tensor | None] = [None] * len(needs)
    if ctx.refusal is None and any(needs[:3]):
        indices, q, k, weights, *bounds_and_scale = ctx.saved_tensors
        computed = torch.ops.hipattn._indexer_backward(
            grad, indices, needs[:3], q, k, weights, *ctx.options, *bounds_and_scale, ctx.path
        )
        grads[:3] = [each if is_needed else None for each, is_needed in zip(computed, needs[:3], strict=True)]
    message = ctx.refusal or "hipattn's indexer has no gradient for k_scale: detach it"
    for at, layout in zip((0, 1, 2, k_scale_at), ctx.layouts, strict=True):
        if needs[at] and grads[at] is None:
            grads[at] = torch.ops.hipattn._refuse_gradient([grad], *layout, message)
    return tuple(grads)
