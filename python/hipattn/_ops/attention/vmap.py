"""Attention's two passes under `torch.vmap`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hipattn._compat.internals import argument_names
from hipattn._ops.common.vmap import Results, call_for_each_entry, stacked_results

_NEED_ONE_BATCH_DIMENSION = ("seqlens_q", "seqlens_k", "offsets_q", "dropout_seed", "alibi_slopes", "sinks")
_BROADCAST = ("mask", "block_mask")


def call_as_one_batch(op: Any, info: Any, dims: Sequence[Any], *arguments: Any) -> Results:
    """The mapped dimension becomes one more batch dimension, where it can."""
    names = argument_names(op)
    given, mapped = dict(zip(names, arguments, strict=True)), dict(zip(names, dims, strict=True))
    wants_mask = "wanted" in given and given["wanted"][2]
    if wants_mask or any(given[name] is not None for name in _NEED_ONE_BATCH_DIMENSION):
        return call_for_each_entry(op, info, dims, *arguments)

    for name, value in given.items():
        if name.endswith("_order"):
            given[name] = [0, *(dim + 1 for dim in value)]
        elif isinstance(mapped[name], int):
            given[name] = value.movedim(mapped[name], 0)
        elif isinstance(value, Tensor) and name not in _BROADCAST:
            given[name] = value.expand(info.batch_size, *value.shape)
    for name in _BROADCAST:
        if mapped[name] is not None:
            given[name] = given[name][(slice(None), *[None] * (given["q"].dim() - given[name].dim()))]
    if "softmax_state" in given:
        given["softmax_state"] = given["softmax_state"].contiguous()  # 8 bytes for each row
    return stacked_results(op(*given.values()))
