"""Small Flux and Wan models, each with its inputs."""

import torch

from tests.integrations.model_helpers import import_optional

diffusers = import_optional("diffusers")


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=6,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 6, 6),
    )
    return model, {
        "hidden_states": torch.randn(2, 18, 4),
        "encoder_hidden_states": torch.randn(2, 6, 8),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.rand(2),
        "img_ids": torch.randn(18, 3),
        "txt_ids": torch.randn(6, 3),
    }


def wan():
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=6,
        attention_head_dim=12,
        in_channels=4,
        out_channels=4,
        text_dim=8,
        freq_dim=8,
        ffn_dim=16,
        num_layers=1,
        rope_max_seq_len=8,
    )
    return model, {
        "hidden_states": torch.randn(2, 4, 2, 6, 6),
        "encoder_hidden_states": torch.randn(2, 6, 8),
        "timestep": torch.tensor([3, 500]),
    }


def output_and_gradients(model, inputs):
    out = model(**inputs).sample
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return out, *torch.autograd.grad(out, list(model.parameters()), weights)
