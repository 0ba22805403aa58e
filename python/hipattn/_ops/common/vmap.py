"""The private ops under `torch.vmap`, which reaches them through `grad` and `jacrev`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hipattn._compat.internals import argument_names
from hipattn._ops.attention.inputs import split_arguments

_Results = tuple[Any, Any]
"""An op's results, and the mapped dimension of each."""


def call_for_each_entry(op: Any, info: Any, dims: Sequence[Any], *arguments: Any) -> _Results:
    def entry(index: int) -> list[Any]:
        return [
            x.select(dim, index) if isinstance(dim, int) else x
            for x, dim in zip(arguments, dims, strict=True)
        ]

    results = [op(*entry(index)) for index in range(info.batch_size)]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return _mapped([None if each[0] is None else torch.stack(each) for each in zip(*results, strict=True)])


def call_as_one_batch(op: Any, info: Any, dims: Sequence[Any], *arguments: Any) -> _Results:
    """For attention's two passes. The mapped dimension becomes a further batch dimension, where it can."""
    names = argument_names(op)
    given, mapped = dict(zip(names, arguments, strict=True)), dict(zip(names, dims, strict=True))
    inputs, _ = split_arguments(arguments)
    by_sequence = (inputs.seqlens_q, inputs.seqlens_k, inputs.offsets_q, inputs.dropout_seed)
    wants_mask = "wanted" in given and given["wanted"][2]
    if wants_mask or any(each is not None for each in (*by_sequence, inputs.alibi_slopes, inputs.sinks)):
        return call_for_each_entry(op, info, dims, *arguments)

    for name, value in given.items():
        if name.endswith("_order"):
            given[name] = [0, *(dim + 1 for dim in value)]
        elif isinstance(mapped[name], int):
            given[name] = value.movedim(mapped[name], 0)
        elif isinstance(value, Tensor) and name not in ("mask", "ran_on"):
            given[name] = value.expand(info.batch_size, *value.shape)
    if mapped["mask"] is not None:
        given["mask"] = given["mask"][(slice(None), *[None] * (given["q"].dim() - given["mask"].dim()))]
    if "softmax_state" in given:
        given["softmax_state"] = given["softmax_state"].contiguous()  # 8 bytes for each row
    results, result_dims = _mapped(op(*given.values()))
    return results, result_dims if "ran_on" in given else (*result_dims[:-1], None)


def _mapped(results: Sequence[Tensor | None]) -> _Results:
    return tuple(results), tuple(None if each is None else 0 for each in results)
