"""Small DeepSeek V3.2, GLM-5 and DeepSeek V4 models, whose lists are shorter than their inputs."""

import copy

import pytest
import torch

import hipattn
from tests.integrations.transformers_helpers import RELEASE, transformers

needs_known_release = pytest.mark.skipif(
    not (5, 26) <= RELEASE <= (5, 27), reason="use_sparse_attention does not know this transformers"
)

_COMMON = {
    "vocab_size": 64,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "q_lora_rank": 16,
    "index_n_heads": 32,  # With few heads, many scores are 0, and eager attention breaks ties in any way.
    "index_head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "eos_token_id": None,
}
_LATENT = {
    "num_key_value_heads": 4,
    "intermediate_size": 16,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 20,
    "index_topk": 5,
}
OPTIONS = {
    "deepseek_v32": _LATENT,
    "glm_moe_dsa": _LATENT | {"indexer_types": ["full", "shared", "full"]},
    "deepseek_v4": {
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 3},
        "mlp_layer_types": ["moe"] * 3,
        "moe_intermediate_size": 16,
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "head_dim": 32,
        "partial_rotary_factor": 0.25,
        "sliding_window": 4,
        "index_topk": 3,
        "o_groups": 2,
        "o_lora_rank": 8,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 2,
    },
}
each_model = pytest.mark.parametrize("name", OPTIONS)
each_latent_model = pytest.mark.parametrize("name", ["deepseek_v32", "glm_moe_dsa"])


def eager_model(name, device="cpu", **options):
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(_COMMON | OPTIONS[name] | options))
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="batched_mm"
    )
    for key, parameter in model.named_parameters():
        if key.endswith(("sinks", "position_bias", "norm.weight")):  # which start as constants
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model.to(device).eval()


def sparse_and_eager(name, device="cpu", **options):
    eager = eager_model(name, device, **options)
    return hipattn.use_sparse_attention(copy.deepcopy(eager)), eager


def padded_batch(device="cpu", length=23):
    """Rows with no padding, and with padding on the left, on the right and inside."""
    ids = torch.randint(1, 64, (4, length))
    mask = torch.ones_like(ids)
    mask[1, :7] = mask[2, -5:] = mask[3, 6:9] = 0
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def logits_and_gradients(model, inputs):
    """The indexers' weights get no gradient."""
    logits = model(**inputs).logits
    logits = logits[inputs["attention_mask"].bool()] if "attention_mask" in inputs else logits
    model.zero_grad()
    logits.float().square().mean().backward()
    return [logits, *(each.grad for each in model.parameters() if each.grad is not None)]
