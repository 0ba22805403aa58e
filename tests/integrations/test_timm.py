"""timm's models under `patch`, and each call of its 2-D attention blocks against float64."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import hipattn
from hipattn._cli import calls
from hipattn._cli.trial import Trial
from hipattn._testing import accuracy
from tests.integrations.model_helpers import (
    assert_all_near,
    assert_near,
    emulated,
    import_optional,
    on_kernels,
    output_and_gradients,
    profiled_ops,
)

timm = import_optional("timm")


def check_block(backend, block, masked):
    x = backend.randn(1, 128, *((32, 48) if backend.is_gpu else (4, 6)))
    pixels = x[0, 0].numel()
    mask = backend.randn(pixels, pixels) if masked else None
    exact = copy.deepcopy(block.to(backend.device)).double()
    expected = output_and_gradients(exact, x.double(), attn_mask=mask.double() if masked else None)
    with hipattn.patch() as patch, profiled_ops() as ops:
        actual = output_and_gradients(block, x, attn_mask=mask)
    assert_all_near(actual, expected)
    assert not patch.report().left
    for op in ("_flash_attn", "_flash_attn_backward", "_conv1x1", "_conv1x1_backward"):
        assert f"hipattn::{op}" in ops
    assert not [op for op in ops if "convolution" in op or "::_scaled_dot_product" in op]


@on_kernels
@pytest.mark.parametrize(
    "bias, expand_first, head_first, masked", [*itertools.product([False, True], repeat=4)]
)
def test_attention2d(backend, bias, expand_first, head_first, masked):
    options = {"bias": bias, "expand_first": expand_first, "head_first": head_first}
    check_block(backend, timm.layers.Attention2d(128, 128, num_heads=4, **options), masked)


@on_kernels
@pytest.mark.parametrize("bias, masked", [*itertools.product([False, True], repeat=2)])
def test_multi_query_attention2d(backend, bias, masked):
    check_block(backend, timm.layers.MultiQueryAttention2d(128, 128, num_heads=4, use_bias=bias), masked)


@emulated
@torch.no_grad()
def test_pretrained_resnet50_gives_the_same_top_5(backend):
    model = timm.create_model("hf_hub:timm/resnet50.a1_in1k", pretrained=True).eval()
    image = torch.nn.functional.interpolate(backend.randn(1, 3, 8, 8), size=64, mode="bicubic")
    expected = model(image)
    with hipattn.patch() as patch:
        logits = model(image)
    assert patch.report() == hipattn.PatchReport({"conv2d": 36}, {("conv2d", "the kernel is not 1x1"): 17})
    assert torch.equal(logits.topk(5).indices, expected.topk(5).indices)
    assert_near(logits, expected)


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
def test_each_call_of_a_block_matches_float64(name, options, masked, kernel_backend):
    trial = Trial(kernel_backend.name, name)
    height, width = trial.sized((32, 48), (6, 12))
    block = getattr(timm.layers, name)(128, 128, num_heads=4, **options).to(kernel_backend.device).eval()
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
