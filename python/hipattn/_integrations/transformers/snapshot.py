"""Copies of the caller's tensors, for a backward pass that must see what the forward saw.

Autograd notices most edits of a saved tensor, but not those through `.data` or numpy.
"""

import torch
from torch import Tensor


def snapshot(x: Tensor) -> Tensor:
    """A broadcast dimension stays one."""
    if not x.requires_grad and 0 in x.stride():
        return _copy(x[tuple(slice(1 if step == 0 else None) for step in x.stride())]).expand(x.shape)
    return _copy(x)


def _copy(x: Tensor) -> Tensor:
    copy: Tensor = _opaque_copy(x) if torch.compiler.is_compiling() and torch.is_grad_enabled() else x.clone()
    return copy


@torch.library.custom_op("hipattn_transformers::copy", mutates_args=())
def _opaque_copy(x: Tensor) -> Tensor:
    """The compiler would drop a `clone`, and save its input."""
    return x.clone(memory_format=torch.contiguous_format)


_opaque_copy.register_fake(lambda x: x.new_empty(x.shape))
_opaque_copy.register_autograd(lambda context, gradient: gradient)
