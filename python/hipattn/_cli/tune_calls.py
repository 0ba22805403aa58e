"""The choices that `tune` makes, and the calls on which it compares their candidates."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from hipattn import _C
from hipattn._cli import calls
from hipattn._cli.implementations import implementations_for
from hipattn._cli.workloads import Attention, Conv, Indexer, Workload

KERNELS = ("forward", "dq", "dkv", "conv1x1", "indexer")
_TYPES = {"f16": torch.float16, "bf16": torch.bfloat16}


class Choice(NamedTuple):
    name: str
    kernel: str
    size: int
    dtype: torch.dtype
    candidates: list[str]
    """The default comes first."""


def choices_for(gpu_index: int | None) -> list[Choice]:
    return [
        Choice(name, kernel, size, _TYPES[dtype], candidates)
        for name, kernel, size, dtype, candidates in _C.tuning_choices(gpu_index)
        if len(candidates) > 1
    ]


def shapes_for(choice: Choice, compute_units: int) -> list[Workload]:
    """They grow with the device, so that every tile fills it several times, and a small one finishes soon."""
    quarter = max(compute_units // 4, 1)  # rounding up would add a last, nearly empty round of workgroups
    dtype, size = choice.dtype, choice.size
    if choice.kernel == "conv1x1":
        return [
            Conv(2 * quarter, 256, 28, 28, 512, "nhwc", dtype),
            Conv(quarter, 512, 32, 32, 512, "nchw", dtype),
            Conv(4 * quarter, 768, 14, 14, 512, "nchw", dtype),  # in runs of 8 bytes
        ]
    if choice.kernel == "indexer":
        return [
            Indexer(1, 32 * quarter, 4096, dtype=dtype, size=size),
            Indexer(quarter, 1, 16384, dtype=dtype, size=size),
        ]
    return [
        Attention(1, quarter, quarter, 4096, 4096, size, dtype),
        Attention(1, 4 * quarter, quarter, 2048, 2048, size, dtype, causal=True),
    ]


def calls_for(choice: Choice, compute_units: int, device: torch.device) -> Iterator[calls.Call]:
    for shape in shapes_for(choice, compute_units):
        if isinstance(shape, Attention) and choice.kernel != "forward":
            shape = replace(shape, backward=True, wanted=choice.kernel.removeprefix("d"))
        yield implementations_for(shape, device).ours
