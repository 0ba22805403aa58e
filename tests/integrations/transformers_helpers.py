"""Small transformers models with random weights, and their inputs."""

import copy

import torch

import hipattn
from tests.integrations.model_helpers import import_optional

transformers = import_optional("transformers")
hipattn.register_transformers()

RELEASE = tuple(int(number) for number in transformers.__version__.split(".")[:2])
SMALL = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
DECODERS = {
    "llama": {},
    "gemma2": {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"},
}


def pair(backend, config, kind=transformers.AutoModelForCausalLM):
    """One model with hipattn's attention, and the same with eager attention."""
    ours, eager = (
        kind.from_config(copy.deepcopy(config), attn_implementation=name).to(backend.device).eval()
        for name in ("hipattn", "eager")
    )
    eager.load_state_dict(ours.state_dict())
    return ours, eager


def decoders(backend, name):
    head_size, window = (64, 100) if backend.is_gpu else (16, 6)
    config = transformers.AutoConfig.for_model(
        name,
        vocab_size=64,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=head_size,
        initializer_range=0.3,  # for scores and sinks that matter
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=None,
        **DECODERS[name] | ({} if name == "llama" else {"sliding_window": window}),
    )
    return pair(backend, config)


def batch(backend, padding="none"):
    ids = torch.randint(1, 64, (2, 333 if backend.is_gpu else 19), device=backend.device)
    mask = torch.ones_like(ids)
    mask[1, {"none": slice(0), "left": slice(7), "right": slice(-7, None)}[padding]] = 0
    return {"input_ids": ids, "attention_mask": mask}


def logits(model, inputs):
    out = model(**inputs).logits
    return out[inputs["attention_mask"].bool()] if "attention_mask" in inputs else out


def logits_and_gradients(model, inputs):
    out = logits(model, inputs)
    return out, *torch.autograd.grad(out.square().mean(), [x for x in model.parameters() if x.requires_grad])


def packed_batch(backend):
    """Two rows of several samples each."""
    ids = batch(backend)["input_ids"]
    rows = [(9, ids.size(1) - 9), (1, ids.size(1) - 4, 3)]
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
    return {"input_ids": ids, "position_ids": positions.to(ids.device)}
