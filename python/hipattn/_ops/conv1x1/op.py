"""`conv1x1`, its second derivative, and the fake and CPU implementations of its private ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hipattn._compat.autograd import register_derivative
from hipattn._ops.common.emulation import on_target_of_forward
from hipattn._ops.common.registration import register_op
from hipattn._ops.conv1x1 import reference

_Gradients = tuple[Tensor, Tensor, Tensor]


def conv1x1(x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: int | Sequence[int] = 1) -> Tensor:
    """`F.conv2d(x, weight, bias, stride)` for a weight `[K, C, 1, 1]` or `[K, C]`, with no copy of any input.

    The output is channels-last when x's channels have the stride 1 and there are several, else contiguous.
    """
    return _public(x, weight, bias, stride if isinstance(stride, Sequence) else (stride, stride))


def _image_like(x: Tensor, size: Sequence[int], channels_last: bool | None = None) -> Tensor:
    if channels_last is None:
        channels_last = x.stride(1) == 1 and x.size(1) > 1
    order = (0, 2, 3, 1) if channels_last else (0, 1, 2, 3)
    return torch.empty_permuted(size, order, dtype=x.dtype, device=x.device)


def _subsampled(image: Tensor, stride: Sequence[int]) -> Tensor:
    rows, columns = (min(step, max(size, 1)) for step, size in zip(stride, image.shape[2:], strict=True))
    # A slice of everything is an alias, which a batched backward pass can't make.
    return image if rows == columns == 1 else image[:, :, ::rows, ::columns]


def _allocate(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], channels_last: bool | None
) -> Tensor:
    height, width = ((size - 1) // step + 1 for size, step in zip(x.shape[2:], stride, strict=True))
    return _image_like(x, (x.size(0), weight.size(0), height, width), channels_last)


def _compute(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], channels_last: bool | None
) -> Tensor:
    out = _allocate(x, weight, bias, stride, channels_last)
    reference.convolve_pixels(_subsampled(x, stride), weight.flatten(1), bias, out)
    return out


def _allocate_gradients(
    grad_out: Tensor, x: Tensor, weight: Tensor, stride: Sequence[int], needed: Sequence[bool]
) -> _Gradients:
    return (
        _image_like(x, x.shape) if needed[0] else x.new_empty(0),
        x.new_empty(weight.shape if needed[1] else (0,)),
        x.new_empty(weight.size(0) if needed[2] else 0),
    )


def _compute_gradients(
    grad_out: Tensor, x: Tensor, weight: Tensor, stride: Sequence[int], needed: Sequence[bool]
) -> _Gradients:
    grad_x, grad_weight, grad_bias = _allocate_gradients(grad_out, x, weight, stride, needed)
    if needed[0]:
        reference.convolve_pixels(grad_out, weight.flatten(1).t(), None, _subsampled(grad_x.zero_(), stride))
    if needed[1]:
        grad_weight.flatten(1).copy_(reference.weight_gradient(grad_out, _subsampled(x, stride)))
    if needed[2]:
        grad_bias.copy_(reference.bias_gradient(grad_out))
    return grad_x, grad_weight, grad_bias


def _save_for_double_backward(ctx: Any, inputs: tuple[Any, ...], output: _Gradients) -> None:
    *tensors, ctx.stride, ctx.computed, ctx.path = inputs
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def _double_backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    """The gradients are linear in each input, so the same op gives their derivatives."""
    grad_out, x, weight = ctx.saved_tensors

    def gradient(index: int, *tensors: Tensor, stride: Sequence[int] = ctx.stride) -> Tensor:
        return _backward(*tensors, stride, [each == index for each in range(3)], ctx.path)[index]

    def convolve(image: Tensor, weights: Tensor) -> Tensor:
        """As the gradient of the transposed convolution, which runs where the forward did."""
        return gradient(0, _subsampled(image, ctx.stride), grad_out, weights.transpose(0, 1), stride=(1, 1))

    by_x, by_weight, by_bias = (
        grad if computed else None for grad, computed in zip(grads, ctx.computed, strict=True)
    )
    out_terms, to_x, to_weight = [], None, None
    if by_x is not None:
        if ctx.needs_input_grad[0]:
            out_terms.append(convolve(by_x, weight))
        if ctx.needs_input_grad[2]:
            to_weight = gradient(1, grad_out, by_x, weight)
    if by_weight is not None:
        if ctx.needs_input_grad[0]:
            out_terms.append(convolve(x, by_weight))
        if ctx.needs_input_grad[1]:
            to_x = gradient(0, grad_out, x, by_weight)
    if by_bias is not None and ctx.needs_input_grad[0]:
        out_terms.append(by_bias[:, None, None].expand_as(grad_out))
    to_grad_out = sum(out_terms[1:], out_terms[0]) if out_terms else None
    return to_grad_out, to_x, to_weight, None, None, None


register_op("conv1x1", fake=_allocate, cpu=_compute)
register_op(
    "conv1x1_backward", fake=_allocate_gradients, cpu=_compute_gradients, around_cpu=on_target_of_forward
)

_public: Callable[..., Tensor] = torch.ops.hipattn.conv1x1.default
_backward: Callable[..., _Gradients] = torch.ops.hipattn._conv1x1_backward.default

register_derivative(_backward, _double_backward, _save_for_double_backward)
