"""The private ops under `torch.vmap`, which reaches them through `grad` and `jacrev`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Results = tuple[Any, Any]
"""An op's results, and the mapped dimension of each."""


def call_for_each_entry(op: Any, info: Any, dims: Sequence[Any], *arguments: Any) -> Results:
    def entry(index: int) -> list[Any]:
        return [
            x.select(dim, index) if isinstance(dim, int) else x
            for x, dim in zip(arguments, dims, strict=True)
        ]

    results = [op(*entry(index)) for index in range(info.batch_size)]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return stacked_results(
        [None if each[0] is None else torch.stack(each) for each in zip(*results, strict=True)]
    )


def stacked_results(results: Sequence[Tensor | None]) -> Results:
    return tuple(results), tuple(None if each is None else 0 for each in results)
