"""timm's models under `patch`."""

import copy
import itertools

import pytest
import torch

import hipattn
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
