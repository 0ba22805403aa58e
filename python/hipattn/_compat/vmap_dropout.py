"""Dropout under `torch.vmap`, which calls an op once for each entry and knows nothing of its masks.

A rule from `register_vmap` runs only if an input is mapped, so this one needs the private state of vmap.
"""

from functools import partial
from typing import Any

import torch
from torch._C._functorch import _add_batch_dim, maybe_get_level
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter

from hipattn._compat.internals import argument_names


def obey_randomness(op: Any) -> None:
    """Has a public op with a `dropout_p` follow `randomness="different"`, and refuse the other modes."""
    torch.library.impl(op.name(), "FuncTorchVmapMode", partial(_under_vmap, op))


def _under_vmap(op: Any, q: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    named = dict(zip(argument_names(op)[1:], args, strict=False)) | kwargs
    if named.get("dropout_p"):
        vmap: Any = retrieve_current_functorch_interpreter()
        if (mode := vmap.randomness()) != "different":
            raise ValueError(f"with dropout, vmap's randomness must be 'different', but is {mode!r}")
        if maybe_get_level(q) != vmap.level():  # With no mapped input, there would be one call for all.
            q = _add_batch_dim(q.expand(vmap.batch_size(), *q.shape), 0, vmap.level())
    with torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(torch.DispatchKey.FuncTorchVmapMode)):
        return op(q, *args, **kwargs)
