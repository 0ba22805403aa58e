"""Keeps inductor from losing the offset of a view that an op writes.

With dynamic shapes, inductor rebuilds such a view from `aten.sym_storage_offset`. It has no lowering for
that (https://github.com/pytorch/pytorch/issues/198068), and its fallback gives 0. An append to `cache[1]`
would then land in `cache[0]`, with no error.
"""

import sys
from typing import Any

import torch
from torch import Tensor


def keep_offset_of(view: Tensor) -> None:
    """Call it from a fake implementation, which inductor runs before it lowers the graph."""
    lowering = sys.modules.get("torch._inductor.lowering")
    if lowering is None or not isinstance(view.storage_offset(), torch.SymInt):
        return
    op = torch.ops.aten.sym_storage_offset.default
    if op in lowering.lowerings and op not in lowering.fallbacks:
        return

    def traced_offset(tensor: Any) -> Any:
        offset = lowering.V.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset

    lowering.fallbacks.discard(op)
    lowering.lowerings[op] = traced_offset
