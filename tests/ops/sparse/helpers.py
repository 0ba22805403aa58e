"""What the tests of sparse attention share."""

import pytest
import torch

from tests.contracts.properties import Sparse

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
TRAINED = {"wanted": ("q", "k", "v", "sinks"), "incoming": ("out", "lse")}
LATENT = {"size": 576, "value_size": 512}

# Each type has kernels of its own, which the emulator must compile.
every_type = pytest.mark.parametrize(
    "dtype", [BF16, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in (F16, F32))], ids=str
)


def sparse_case(backend, **fields):
    sizes = {"batch": 2, "tokens": 3, "keys": 50, "group": 3, "topk": 37, "size": 40, "value_size": 24}
    return Sparse(target=backend.name, **{**sizes, **fields})


def tensors_of(case):
    return case.draw_values().tensors
