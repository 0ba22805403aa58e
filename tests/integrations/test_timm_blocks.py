"""timm's own 2-D attention blocks, with each convolution and attention call run and judged by hipattn."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from hipattn._cli import calls
from hipattn._cli.trial import Trial
from hipattn._testing import accuracy

layers = pytest.importorskip("timm.layers")

BLOCKS = [
    *(
        ("Attention2d", {"bias": bias, "expand_first": expand_first, "head_first": head_first})
        for bias, expand_first, head_first in itertools.product([True, False], repeat=3)
    ),
    *(("MultiQueryAttention2d", {"use_bias": bias}) for bias in [True, False]),
]


class Redirected(TorchFunctionMode):
    def __init__(self, trial):
        super().__init__()
        self.trial = trial

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.conv2d:
            return self.trial.judge(calls.conv1x1(*args[:3]))[0]
        if func is F.scaled_dot_product_attention:
            return self.trial.judge(calls.sdpa(*args, kwargs["attn_mask"]))[0].transpose(1, 2)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("kernel_backend", ["gfx942", "gpu"], indirect=True)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("name", "options"), BLOCKS, ids=str)
@torch.no_grad()
def test_block_matches_float64(name, options, masked, kernel_backend):
    trial = Trial(kernel_backend.name, name)
    height, width = trial.sized((32, 48), (6, 12))
    block = getattr(layers, name)(128, 128, num_heads=4, **options).to(kernel_backend.device).eval()
    block.fused_attn = True
    x = kernel_backend.randn(1, 128, height, width)
    mask = kernel_backend.randn(height * width, height * width) if masked else None

    with Redirected(trial):
        out = block(x, mask)

    assert len(trial.accuracies) == (3 if name == "Attention2d" else 5)
    assert not calls.worst(trial.accuracies).complaint
    block.fused_attn = False
    expected = block.double()(x.double(), mask.double() if masked else None)
    assert accuracy.largest_error(out, expected) <= 1e-5 * expected.abs().max()
