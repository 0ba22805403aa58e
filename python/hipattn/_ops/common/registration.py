"""The Python half of an op. csrc/torch/common/dispatch.h describes the C++ half."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hipattn import _C
from hipattn._compat.autograd import register_derivative
from hipattn._compat.internals import schema_of
from hipattn._ops.common import explain
from hipattn._ops.common.vmap import call_for_each_entry

_KERNEL_KEY = torch.DispatchKeySet(torch.DispatchKey.CUDA)
_REFUSE_GRADIENT = "hipattn::_refuse_gradient"
_NO_KERNELS = "CPU tensors run the PyTorch reference, unless inside hipattn.testing.emulate"


def register_op(
    name: str,
    *,
    fake: Callable[..., Any],
    cpu: Callable[..., Any],
    known_as: Callable[..., str] | None = None,
    around_cpu: Callable[..., Any] | None = None,
    under_vmap: Callable[..., Any] = call_for_each_entry,
) -> None:
    """Completes the private op `_name`.

    `fake` allocates the outputs, and `cpu` computes them with the reference. Both take the private op's
    arguments without the last, `path`. The public op has checked them. `known_as` takes them too, and gives
    the name for messages if that is not `name`. `around_cpu(run, *arguments)` gets each call on CPU tensors
    first, emulated or not. `under_vmap(op, ...)` is its rule for `torch.library.register_vmap`.
    """
    private = getattr(torch.ops.hipattn, f"_{name}").default

    def cpu_kernel(*args: Any) -> Any:
        if _C.emulated_device() is not None:
            return private.redispatch(_KERNEL_KEY, *args)
        *operands, path = args
        shown = known_as(*operands) if known_as else name
        if path not in ("auto", "portable"):
            raise RuntimeError(f'{shown} can\'t take the forced path "{path}" on cpu: {_NO_KERNELS}')
        if (plans := explain.recording.plans) is not None:
            passed_over = dict.fromkeys(("matrix", "scalar", "rocwmma"), _NO_KERNELS)
            plans.append({"op": shown, "target": "cpu", "path": "aten", "passed_over": passed_over})
            return fake(*operands)
        return cpu(*operands)

    torch.library.register_kernel(
        private, "cpu", partial(around_cpu, cpu_kernel) if around_cpu else cpu_kernel
    )
    torch.library.register_fake(private, lambda *args: fake(*args[:-1]))
    if not schema_of(private).is_mutable:
        torch.library.register_vmap(private, partial(under_vmap, private))


def refuse_gradients(name: str, message: str) -> None:
    """The private op `_name` takes tensors that require grad, but its backward raises `message`."""

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.layouts = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [grad for grad in grads if grad is not None]
        return tuple(
            torch.ops.hipattn._refuse_gradient(given, *layout, message) if needed else None
            for layout, needed in zip(ctx.layouts, ctx.needs_input_grad, strict=True)
        )

    register_derivative(getattr(torch.ops.hipattn, f"_{name}").default, backward, setup_context)


def _raise(grads: list[Tensor], size: list[int], dtype: torch.dtype, message: str) -> Tensor:
    raise NotImplementedError(message)


# An op, because torch.compile traces backward along with forward, and only running it should raise.
torch.library.define(
    _REFUSE_GRADIENT,
    "(Tensor[] grads, SymInt[] size, ScalarType dtype, str message) -> Tensor",
    tags=(torch.Tag.needs_fixed_stride_order,),
)
torch.library.register_kernel(_REFUSE_GRADIENT, None, _raise)
torch.library.register_vmap(_REFUSE_GRADIENT, lambda info, dims, *arguments: _raise(*arguments))
torch.library.register_fake(
    _REFUSE_GRADIENT, lambda grads, size, dtype, _: grads[0].new_empty(size, dtype=dtype)
)
# See csrc/torch/common/saved_values.cpp.
torch.library.register_fake(
    "hipattn::_require_unchanged", lambda stamps, saved, places: saved[0].new_empty((), dtype=torch.int32)
)
