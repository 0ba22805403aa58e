import torch

import hipattn
from tests.integrations.model_helpers import assert_near, import_optional, on_kernels

diffusers = import_optional("diffusers")


@on_kernels
@torch.no_grad()
def test_unet_matches_under_patch(backend):
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=16,
        attention_head_dim=2,
    ).to(backend.device)
    inputs = backend.randn(2, 4, 8, 8), 10, backend.randn(2, 7, 16)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = unet(*inputs).sample
        with hipattn.patch() as patch:
            assert_near(unet(*inputs).sample, expected)
    assert patch.report().taken == {"conv2d": 13, "scaled_dot_product_attention": 8}
    assert list(patch.report().left) == [("conv2d", "the kernel is not 1x1")]
