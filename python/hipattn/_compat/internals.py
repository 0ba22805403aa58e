"""Small private helpers of torch. Each says why no public one will do."""

from typing import Any

import torch
from torch import Tensor

# torch documents fake tensors, but exports them nowhere else.
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import is_fake as is_fake

# torch has no public walk over nested arguments, and dynamo can trace this one.
from torch.utils._pytree import tree_map_only as tree_map_only

# The only assertion on a tensor's value that needs neither a graph break nor a wait for the device.
assert_async = torch._assert_async

# torch's own library, through which `ctypes` finds the HIP runtime that torch loaded, wherever that lies.
LIBRARY_PATH = torch._C.__file__

# A tensor subclass has no other way to run a function without its own `__torch_function__`, to become a leaf
# that is no view (`as_subclass` gives a view), or to wrap a fake tensor.
without_subclass_hooks = torch._C.DisableTorchFunctionSubclass
make_subclass = Tensor._make_subclass
make_wrapper_subclass = Tensor._make_wrapper_subclass


def is_view(tensor: Tensor) -> bool:
    """No public property says so."""
    return tensor._is_view()


def has_hooks(module: torch.nn.Module) -> bool:
    """Nothing public lists a module's hooks."""
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def schema_of(op: Any) -> torch.FunctionSchema:
    """An op overload shows the names of its arguments, and whether it writes them, only here."""
    schema: torch.FunctionSchema = op._schema
    return schema


def argument_names(op: Any) -> list[str]:
    return [each.name for each in schema_of(op).arguments]


def ops_that_take(argument: str) -> list[Any]:
    """Of hipattn's. Nothing public lists a library's ops."""
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    ops = (getattr(torch.ops.hipattn, name) for library, _, name in names if library == "hipattn")
    return [op for op in ops if argument in argument_names(op.default)]


def packed_flash_attention(
    q: Tensor, k: Tensor, v: Tensor, starts: tuple[Tensor, Tensor], longest: tuple[int, int], causal: bool
) -> Tensor:
    """The kernel behind `torch.nn.attention.varlen`, which older releases lack or refuse grouped heads in."""
    out: Tensor = torch.ops.aten._flash_attention_forward(q, k, v, *starts, *longest, 0.0, causal, False)[0]
    return out


def ragged_dim(nested: Any) -> int:
    """A jagged tensor has no public property for it."""
    dim: int = nested._ragged_idx
    return dim


def cached_length_range(nested: Any) -> tuple[int | None, int | None]:
    """A jagged tensor's shortest and longest length, if known. Computing them would wait for the device."""
    return nested._maybe_min_seqlen, nested._maybe_max_seqlen
