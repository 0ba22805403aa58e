"""What the tests of rules for every op share."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import hipattn
from tests.contracts.properties.samples import ALL, RECORDS, SPARSE, WITH_PRODUCTS

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32

on_both_gpu_paths = pytest.mark.parametrize("backend", ["gfx942", "gpu", "gpu-portable"], indirect=True)


def for_each(ops):
    """Sparse attention has too many kernels to compile for every target in each run."""
    marks = dict.fromkeys((*SPARSE, *RECORDS), pytest.mark.two_targets)
    return pytest.mark.parametrize("op", [pytest.param(op, marks=marks.get(op, ())) for op in ops])


every_op, every_op_with_products = for_each(ALL), for_each(WITH_PRODUCTS)


def tensors_of(case):
    return case.draw_values().tensors


def plans_of(function, *args):
    first = hipattn.explain(function, *args)
    return first, *first.later_calls


def flops(function, *args, **kwargs):
    with FlopCounterMode(display=False) as counter:
        function(*args, **kwargs)
    return counter.get_total_flops()


def with_backward(function):
    return lambda *args, **kwargs: function(*args, **kwargs).sum().backward()


class Model(torch.nn.Module):
    def __init__(self, conv=hipattn.conv1x1, attend=hipattn.scaled_dot_product_attention):
        super().__init__()
        self.weight, self.conv, self.attend = torch.nn.Parameter(torch.randn(16, 8, 1, 1) / 3), conv, attend

    def forward(self, x):
        tokens = self.conv(x, self.weight).permute(0, 2, 3, 1)
        return self.attend(tokens, tokens, tokens, is_causal=True)


def our_ops(program):
    return [str(node.target) for node in program.graph.nodes if str(node.target).startswith("hipattn")]
