"""A tower makes one call for all its images and windows."""

import copy
import importlib

import pytest
import torch

import hipattn
from tests.integrations.model_helpers import (
    assert_all_near,
    assert_near,
    on_kernels,
    output_and_gradients,
    profiled_ops,
)
from tests.integrations.transformers_helpers import transformers

GRIDS = torch.tensor([[1, 12, 10], [1, 8, 6]])
PATCHES = 168
COMMON = {"depth": 2, "hidden_size": 32, "num_heads": 2, "patch_size": 2, "initializer_range": 0.3}
WIDTHS = {"intermediate_size": 32, "out_hidden_size": 32}
TOWERS = {
    "qwen2_vl": ("Qwen2VisionTransformerPretrainedModel", {"embed_dim": 32}),
    "qwen2_5_vl": (
        "Qwen2_5_VisionTransformerPretrainedModel",
        WIDTHS | {"window_size": 8, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": ("Qwen3VLVisionModel", WIDTHS | {"num_position_embeddings": 16}),
    "glm4v": ("Glm4vVisionModel", WIDTHS | {"image_size": 8}),
}


def ours_and_eager(eager):
    hipattn.register_transformers()
    eager.set_attn_implementation("eager")
    ours = copy.deepcopy(eager)
    ours.set_attn_implementation("hipattn")
    return ours, eager


def modeling(name):
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


@on_kernels
@pytest.mark.parametrize("name", TOWERS)
def test_one_call_for_each_layer(backend, name):
    class_name, options = TOWERS[name]
    tower = getattr(modeling(name), class_name)
    towers = ours_and_eager(tower(tower.config_class(**COMMON, **options)).to(backend.device))
    pixels = backend.randn(PATCHES, 24)

    def results(model):
        def run(x):
            return model(x, grid_thw=GRIDS.to(x.device)).last_hidden_state

        run.parameters = model.blocks.parameters
        return output_and_gradients(run, pixels)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with profiled_ops() as ops:
            actual = results(towers[0])
        assert_all_near(actual, results(towers[1]))
    assert ops.count("hipattn::_flash_attn_backward") == 2


@torch.no_grad()
def test_a_packed_batch_of_text_keeps_its_offsets_from_the_tower():
    text = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 16}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 2, 4]}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text, vision_config=COMMON | TOWERS["qwen2_5_vl"][1], image_token_id=15
    )
    ours, eager = ours_and_eager(transformers.Qwen2_5_VLModel(config))
    ids, offsets = torch.tensor([[1] + [15] * 42 + [2, 3, 4]]), torch.tensor([0, 44, 46])
    images = {"pixel_values": torch.randn(PATCHES, 24), "image_grid_thw": GRIDS}
    positions = torch.cat([torch.arange(44), torch.arange(2)]).expand(3, 1, -1)
    lengths = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 44, "max_length_k": 44}
    packed = ours(ids, position_ids=positions, **images, **lengths).last_hidden_state
    first = eager(ids[:, :44], position_ids=positions[..., :44], **images).last_hidden_state
    assert_near(packed[:, :44], first)


@torch.no_grad()
def test_images_stay_apart_in_a_tower_that_drops_its_mask_for_offsets():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.PixtralVisionConfig(**sizes, image_size=8, patch_size=2, initializer_range=0.3)
    ours, eager = ours_and_eager(transformers.PixtralVisionModel(config))
    images = torch.randn(2, 3, 8, 8), torch.tensor([[8, 8], [4, 6]])
    assert_near(ours(*images).last_hidden_state, eager(*images).last_hidden_state)


def test_other_questions_about_flash_attention_keep_their_answer():
    hipattn.register_transformers()
    original = transformers.utils.generic.is_flash_attention_requested
    assert modeling("qwen2_5_vl").is_flash_attention_requested is not original
    assert modeling("bark").is_flash_attention_requested is original
    config = transformers.Qwen2_5OmniConfig(attn_implementation="hipattn").token2wav_config
    assert config._attn_implementation == "hipattn"
    assert not modeling("qwen2_5_omni").is_flash_attention_requested(config)
