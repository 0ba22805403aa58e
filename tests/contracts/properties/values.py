"""The random contents of a case's tensors."""

import math
import random

import torch

from tests.contracts.properties.memory import Layout, bits

INT32_MAX = 2**31 - 1


class Values:
    """Collects a call's tensors by name. Each `draw` has other floats, and odd ones expand nothing."""

    def __init__(self, seed, draw, device, layouts):
        self.device, self.integers = device, random.Random(seed)
        self.tensors, self._unused = {}, {}
        self._floats = torch.Generator(device).manual_seed(random.Random(f"{seed} {draw}").getrandbits(32))
        self._layouts = layouts if draw % 2 == 0 else {}

    def normal(self, *size):
        return torch.randn(size, generator=self._floats, device=self.device)

    def add(self, name, tensor, may_expand=True):
        if may_expand and tensor.numel() > 0:
            for dim in self._layouts.get(name, Layout()).expanded:
                if dim >= -tensor.dim():
                    tensor = tensor.narrow(dim, 0, 1).expand(tensor.shape)
        self.tensors[name] = tensor
        return tensor

    def add_normal(self, name, size, dtype, std=1.0, may_expand=True):
        return self.add(name, (self.normal(*size) * std).to(dtype), may_expand)

    def add_int32(self, name, numbers, size=None, may_expand=True):
        tensor = torch.tensor(numbers, dtype=torch.int32, device=self.device)
        return self.add(name, tensor if size is None else tensor.view(size), may_expand)

    def lengths(self, count, most, out_of_range=False):
        """From 0 to `most`, and often either. `out_of_range` adds some outside that range."""
        pick = self.integers.randint
        strays = [-1, -INT32_MAX - 1, most + 1, INT32_MAX] * out_of_range
        return [
            self.integers.choice(
                [0, most, most, pick(0, most), pick(0, most), pick(most // 2, most), *strays]
            )
            for _ in range(count)
        ]

    def indices(self, count, choices, out_of_range=False):
        """No two are equal. `out_of_range` moves some out of range."""
        strays = [-1, choices, INT32_MAX]
        return [
            self.integers.choice(strays) if out_of_range and self.integers.random() < 0.2 else index
            for index in self.integers.sample(range(choices), count)
        ]

    def mark_unused(self, name, where):
        """These elements must have no effect, so the kernels find dirt in them."""
        tensor = self.tensors.get(name)
        if tensor is not None and 0 not in tensor.stride():
            self._unused[name] = where

    def soiled(self, name, dirt):
        tensor = self.tensors[name]
        if name not in self._unused:
            return tensor
        if tensor.dtype == torch.int32:
            return tensor.masked_fill(self._unused[name], INT32_MAX)
        filler = torch.tensor(dirt if tensor.element_size() > 1 else math.nan).to(tensor.dtype)
        return bits(tensor).masked_fill(self._unused[name], bits(filler).item()).view(tensor.dtype)


def past(lengths, count):
    """[batch, count, 1, 1]: the tokens at or after each sequence's length."""
    return (torch.arange(count, device=lengths.device) >= lengths[:, None])[..., None, None]
