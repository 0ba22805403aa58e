"""The matrix of `kv_b_proj`, which latent attention applies to queries and results in place of keys."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.finegrained_fp8 import FP8Linear

from hipattn._compat.internals import has_hooks
from hipattn._integrations.transformers.deepseek.layer import refuse


def matrix_of(projection: Any, rows: int, dtype: torch.dtype) -> Tensor:
    """The module is never called, so it must be known to do nothing but multiply by this."""
    if type(projection) not in (torch.nn.Linear, FP8Linear):
        name = f"{type(projection).__module__}.{type(projection).__name__}"
        refuse(f"a kv_b_proj of the class {name}: merge its adapter, or leave it out of the targets")
    weight: Tensor = projection.weight
    if hasattr(weight, "device_mesh") or weight.size(0) != rows:
        refuse("a kv_b_proj that is sharded, as by tensor parallelism")
    is_wrapped = "forward" in vars(projection) and not hasattr(projection, "_hf_hook")
    if has_hooks(projection) or is_wrapped or projection.bias is not None:
        refuse("a kv_b_proj that has hooks, a bias or a forward of its own")
    if weight.element_size() > 1:
        return weight
    scales = projection.weight_scale_inv.float()
    if projection.block_size is not None:
        for dim, size in enumerate(projection.block_size):
            scales = scales.repeat_interleave(size, dim).narrow(dim, 0, weight.size(dim))
    # transformers trains neither the codes nor their scales.
    dequantised: Tensor = weight.float() * scales
    return dequantised.detach().to(dtype)
