"""attn_implementation="hipattn" against "eager"."""

import copy

import pytest
import torch
from model_helpers import (
    LargestTensor,
    assert_all_near,
    assert_near,
    emulated,
    import_optional,
    on_kernels,
    profiled_ops,
)

import hipattn

transformers = import_optional("transformers")
hipattn.register_transformers()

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


def packed_batch(backend):
    ids = batch(backend)["input_ids"]
    rows = [(9, ids.size(1) - 9), (1, ids.size(1) - 4, 3)]
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
    return {"input_ids": ids, "position_ids": positions.to(ids.device), "use_cache": False}


def logits(model, inputs):
    out = model(**inputs).logits
    return out[inputs["attention_mask"].bool()] if "attention_mask" in inputs else out


def logits_and_gradients(model, inputs):
    out = logits(model, inputs)
    return out, *torch.autograd.grad(out.square().mean(), list(model.parameters()))


@on_kernels
@pytest.mark.parametrize("name", DECODERS)
def test_logits_and_gradients(backend, name):
    ours, eager = decoders(backend, name)
    for inputs in (batch(backend), batch(backend, "left"), batch(backend, "right"), packed_batch(backend)):
        with profiled_ops() as ops:
            actual = logits_and_gradients(ours, inputs)
        assert_all_near(actual, logits_and_gradients(eager, inputs))
        assert {"hipattn::_flash_attn", "hipattn::_flash_attn_backward"} <= set(ops)


@pytest.mark.parametrize("name", DECODERS)
@torch.no_grad()
def test_half_precision_logits_are_as_accurate_as_eager(gpu, name):
    ours, eager = (model.bfloat16() for model in decoders(gpu, name))
    inputs = batch(gpu, "left")
    exact = logits(copy.deepcopy(eager).float(), inputs)
    error, eager_error = ((logits(model, inputs) - exact).norm() for model in (ours, eager))
    assert error <= 2 * eager_error


@on_kernels
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", DECODERS)
def test_generation(backend, name, cache):
    inputs = batch(backend, "left")
    options = {"return_dict_in_generate": True, "output_logits": True, "disable_compile": True}
    ours, eager = (
        model.generate(**inputs, max_new_tokens=3, do_sample=False, cache_implementation=cache, **options)
        for model in decoders(backend, name)
    )
    assert_near(torch.stack(ours.logits), torch.stack(eager.logits))


@emulated
@pytest.mark.parametrize("cache", ["DynamicCache", "StaticCache"])
@torch.no_grad()
def test_prompt_in_chunks(backend, cache):
    ours, eager = decoders(backend, "gemma2")
    ids = batch(backend)["input_ids"]
    size = {"max_cache_len": 32} if cache == "StaticCache" else {}
    past = getattr(transformers, cache)(config=ours.config, **size)
    chunks = [ours(chunk, past_key_values=past).logits for chunk in ids.split([3, 2, 9, 1, 4], dim=1)]
    assert_near(torch.cat(chunks, 1), eager(ids).logits)


@emulated
@torch.no_grad()
def test_offsets_from_a_collator(backend):
    ours, eager = decoders(backend, "llama")
    ids = batch(backend)["input_ids"][0]
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    actual = ours(**collator([{"input_ids": part.tolist()} for part in ids.split(11)])).logits
    assert_near(actual, torch.cat([eager(part[None]).logits for part in ids.split(11)], 1))


@on_kernels
@pytest.mark.parametrize("beside", ["padding", "static cache", "compiled"])
@torch.no_grad()
def test_offsets_beside_a_mask(backend, beside, fresh_compiler):
    ours, eager = decoders(backend, "llama")
    inputs = packed_batch(backend)
    expected = eager(**inputs).logits[:, :-2]
    length = inputs["input_ids"].size(1)
    offsets = torch.tensor([0, 9, length, length + 1, 2 * length - 3, 2 * length], dtype=torch.int32)
    inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    if beside == "static cache":
        inputs["past_key_values"] = transformers.StaticCache(config=ours.config, max_cache_len=length + 9)
    else:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        inputs["attention_mask"][:, -2:] = beside != "padding"
    if beside == "compiled":
        ours.compile(fullgraph=True, backend="eager")
    assert_near(ours(**inputs).logits[:, :-2], expected)


@on_kernels
@torch.no_grad()
def test_keys_chosen_by_an_indexer(backend):
    sizes = dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"), 8)
    config = transformers.AutoConfig.for_model(
        "deepseek_v32",
        **SMALL,
        **sizes,
        num_key_value_heads=2,
        intermediate_size=8,
        v_head_dim=16,
        index_topk=4,
        index_head_dim=16,
        initializer_range=0.3,
    )
    ours, eager = pair(backend, config)
    for inputs in (batch(backend), batch(backend, "left"), packed_batch(backend)):
        with profiled_ops() as ops:
            assert_near(logits(ours, inputs), logits(eager, inputs))
        assert ops.count("hipattn::_flash_attn") == 2


@torch.no_grad()
def test_no_quadratic_mask():
    config = transformers.AutoConfig.for_model(
        "gemma2",
        vocab_size=8,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=2,
        head_dim=4,
        sliding_window=100,
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="hipattn")
    ids, places = torch.ones(1, 1024, dtype=torch.long), torch.arange(1024)[None]
    for inputs in ({}, {"attention_mask": places > 9}, {"position_ids": places % 300, "use_cache": False}):
        with LargestTensor() as largest:
            model(ids, **inputs)
        assert largest.nbytes < 1024 * 1024


SMALL = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
OTHER_MODELS = {
    "bert": {"intermediate_size": 32},
    "modernbert": {"intermediate_size": 32, "local_attention": 8, **TOKENS},  # a window on both sides
    "t5": {"d_kv": 16, "d_ff": 32, "num_decoder_layers": 1},  # position bias, and cross attention
    "llama4_text": {  # chunks, which no option of the kernels describes
        "attention_chunk_size": 5,
        "head_dim": 16,
        "num_key_value_heads": 1,
        "intermediate_size_mlp": 32,
        "moe_layers": [],
    },
    "bloom": {},  # adds the mask to its scores itself
}


@emulated
@pytest.mark.parametrize("name", OTHER_MODELS)
@torch.no_grad()
def test_other_kinds_of_mask(backend, name):
    config = transformers.AutoConfig.for_model(name, **SMALL, **OTHER_MODELS[name], initializer_range=0.3)
    ours, eager = pair(backend, config, transformers.AutoModel)
    inputs = batch(backend, "right")
    rows = inputs["attention_mask"].bool()
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"], rows = inputs["input_ids"][:, :8], ...
    assert_near(ours(**inputs).last_hidden_state[rows], eager(**inputs).last_hidden_state[rows])


@emulated
@torch.no_grad()
def test_mask_that_the_caller_has_changed(backend):
    ours, eager = decoders(backend, "llama")
    ids = batch(backend)["input_ids"]
    mask = transformers.masking_utils.create_causal_mask(ours.config, torch.empty(2, 19, 0), None, None)
    mask[..., :4] = 0
    expected = torch.full((19, 19), -torch.inf).triu(1).index_fill(1, torch.arange(4), 0).expand(2, 1, -1, -1)
    assert_near(ours(ids, attention_mask=mask).logits, eager(ids, attention_mask=expected).logits)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_mask_of_one_query_that_the_caller_has_changed(mode):
    config = transformers.LlamaConfig(attn_implementation="hipattn")
    q, (k, v) = torch.randn(1, 1, 1, 8), torch.randn(2, 1, 1, 5, 8)
    with mode():
        mask = transformers.masking_utils.create_bidirectional_mask(config, q[0], None, k[0])
        mask[..., 1:] = -torch.inf
        out, _ = transformers.AttentionInterface()["hipattn"](None, q, k, v, mask)
    torch.testing.assert_close(out, v[:, :, :1])


@on_kernels
@pytest.mark.parametrize("part", ["model", "layers"])
@torch.no_grad()
def test_compiled(backend, part, fresh_compiler):
    ours, eager = decoders(backend, "gemma2")
    for module in [ours] if part == "model" else ours.model.layers:
        module.compile(fullgraph=True, backend="eager")
    for inputs in (batch(backend, "left") | {"use_cache": False}, packed_batch(backend)):
        assert_near(logits(ours, inputs), logits(eager, inputs))


def test_keywords_with_no_kernel_are_refused():
    x = torch.randn(1, 1, 4, 8)
    with pytest.raises(NotImplementedError, match="passes block_indices"):
        transformers.AttentionInterface()["hipattn"](None, x, x, x, None, block_indices=x)


@emulated
def test_pretrained_distilgpt2_gives_the_same_tokens(backend):
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = tokenizer(["The capital city of the country is", "Once"], padding=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="hipattn")
    with profiled_ops() as ops:
        tokens = model.generate(**prompts, max_new_tokens=6, do_sample=False)
    assert ops.count("hipattn::_flash_attn") == 6 * model.config.n_layer
    model.set_attn_implementation("eager")
    assert torch.equal(tokens, model.generate(**prompts, max_new_tokens=6, do_sample=False))
