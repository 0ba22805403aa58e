"""Where a forward pass on CPU tensors ran, so that its backward pass runs there too.

The place is a tensor, `ran_on`, so that it also reaches a compiled backward pass.
"""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from hipattn import _C, testing

# None is plain torch ops.
_PLACES = (None, *testing.emulated_targets())


def current_place(like: Tensor) -> Tensor | None:
    """None unless `like` is on the CPU."""
    if not like.is_cpu:
        return None
    device = _C.emulated_device()
    return like.new_full((), _PLACES.index(device["target"] if device else None), dtype=torch.int32)


def running_in(ran_on: Tensor | None) -> AbstractContextManager[None]:
    if ran_on is None:
        raise ValueError("the forward pass ran on a GPU, but its backward pass was given CPU tensors")
    return testing._running_on(_PLACES[int(ran_on)])


def _trace_checked_place(
    stamps: list[Tensor], saved: list[Tensor], places: list[int], ran_on: Tensor | None
) -> Tensor:
    """See csrc/torch/common/saved_values.cpp."""
    return saved[0].new_empty((), dtype=torch.int32)


torch.library.register_fake("hipattn::_require_unchanged", _trace_checked_place)
