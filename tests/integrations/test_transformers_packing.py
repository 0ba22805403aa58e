"""Packed batches against each sample alone. "eager" is no reference here: it lets samples see each other."""

import copy

import pytest
import torch

from tests.integrations.model_helpers import (
    LargestTensor,
    assert_all_near,
    assert_near,
    on_kernels,
    profiled_ops,
)
from tests.integrations.transformers_helpers import (
    DECODERS,
    RELEASE,
    SMALL,
    TOKENS,
    batch,
    decoders,
    packed_batch,
    pair,
    transformers,
)

on_cpu = pytest.mark.parametrize("backend", ["cpu"], indirect=True)
REFUSAL = "can't keep the samples of a packed batch apart"


def collated(backend, **options):
    """The batch, and its samples."""
    ids = batch(backend)["input_ids"][0]
    samples = ids.split([8, 1, ids.numel() - 9])
    inputs = transformers.DataCollatorWithFlattening(**options)([{"input_ids": each} for each in samples])
    del inputs["labels"]
    return {name: x.to(ids.device) if torch.is_tensor(x) else x for name, x in inputs.items()}, samples


def samples_of(inputs):
    starts = (inputs["position_ids"].flatten() == 0).nonzero().flatten()
    return inputs["input_ids"].flatten().tensor_split(starts[1:].tolist())


def together(model, inputs):
    return model(**inputs)[0].flatten(0, 1)


def alone(model, samples):
    return torch.cat([model(each[None])[0][0] for each in samples])


def with_gradients(model, out):
    model.zero_grad()
    out.square().mean().backward()
    return out, *(each.grad for each in model.parameters() if each.grad is not None)


def assert_as_alone(ours, eager, inputs, samples):
    expected = with_gradients(eager, alone(eager, samples))
    assert_all_near(with_gradients(ours, together(ours, inputs)), expected)


def small(backend, name, kind=transformers.AutoModel, **options):
    options = SMALL | {"intermediate_size": 32, "initializer_range": 0.3} | TOKENS | options
    return pair(backend, transformers.AutoConfig.for_model(name, **options), kind)


@on_kernels
@pytest.mark.parametrize("name", DECODERS)
def test_default_collator(backend, name):
    with profiled_ops() as ops:
        assert_as_alone(*decoders(backend, name), *collated(backend))
    assert {"hipattn::_flash_attn", "hipattn::_flash_attn_backward"} <= set(ops)


@on_cpu
@pytest.mark.parametrize(
    "options",
    [
        {"return_flash_attn_kwargs": True},
        {"return_flash_attn_kwargs": True, "return_position_ids": False},
        {"return_seq_idx": True},
        {"return_seq_idx": True, "return_position_ids": False},
        {"position_ids_start": 2},
    ],
    ids="+".join,
)
def test_options_of_the_collator(backend, options):
    assert_as_alone(*decoders(backend, "gpt_oss"), *collated(backend, **options))


@on_kernels
@pytest.mark.parametrize("has_offsets", [False, True])
@pytest.mark.parametrize("beside", ["nothing", "no cache", "mask of ones", "padding", "static cache"])
@torch.no_grad()
def test_rows_of_samples(backend, beside, has_offsets):
    ours, eager = decoders(backend, "gemma2")
    inputs = packed_batch(backend)
    expected, length = alone(eager, samples_of(inputs)), inputs["input_ids"].size(1)
    if has_offsets:
        offsets = torch.tensor([0, 9, length, length + 1, 2 * length - 3, 2 * length], dtype=torch.int32)
        inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    is_real = torch.ones_like(inputs["input_ids"], dtype=torch.bool)
    if beside == "padding":
        is_real[0, -2:] = is_real[1, 0] = False
    inputs |= {
        "nothing": {},
        "no cache": {"use_cache": False},
        "mask of ones": {"attention_mask": is_real.long()},
        "padding": {"attention_mask": is_real.long()},
        "static cache": {"past_key_values": transformers.StaticCache(ours.config, max_cache_len=length + 9)},
    }[beside]
    assert_near(together(ours, inputs)[is_real.flatten()], expected[is_real.flatten()])


ONE_KEY_HEAD = {"num_key_value_heads": 1, "head_dim": 16}
MODELS = {
    "gpt2": {},  # learned positions
    "opt": {"ffn_dim": 32},  # makes a mask of ones
    "bert": {},
    "modernbert": {"local_attention": 4},  # an encoder whose attention gets no position_ids
    "persimmon": {},  # a decoder whose attention gets none
    "codegen": {"num_attention_heads": 4, "rotary_dim": 4},  # applies the mask itself
    "llama4_text": {"attention_chunk_size": 3, "intermediate_size_mlp": 32, "moe_layers": [], **ONE_KEY_HEAD},
}


@on_cpu
@pytest.mark.parametrize("name", MODELS)
def test_other_models(backend, name):
    assert_as_alone(*small(backend, name, **MODELS[name]), *collated(backend))


@on_cpu
@pytest.mark.parametrize("axes", [3, 4])
@torch.no_grad()
def test_multimodal_rope(backend, axes):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    ours, eager = small(backend, "qwen2_vl_text", rope_parameters=rope, num_key_value_heads=1)
    # An image of 2 x 2 between text, and a sample that begins with one.
    first = torch.tensor([[0, 1, 2, 3, 4, 5], [0, 1, 1, 1, 1, 3], [0, 1, 1, 2, 2, 3], [0, 1, 2, 1, 2, 3]])
    second = torch.tensor([[0, 1, 2, 3, 4], [0, 0, 0, 0, 2], [0, 0, 1, 1, 2], [0, 1, 0, 1, 2]])
    positions = [each[-axes:, None] for each in (first, second)]
    ids = batch(backend)["input_ids"][:1, :11]
    expected = [eager(x, position_ids=at)[0] for x, at in zip(ids.split(6, 1), positions, strict=True)]
    assert_near(ours(ids, position_ids=torch.cat(positions, -1))[0], torch.cat(expected, 1))


@on_cpu
@torch.no_grad()
def test_positions_that_start_no_sample(backend):
    ours, eager = decoders(backend, "llama")
    ids = batch(backend)["input_ids"][:1, :6]
    for positions, mask in [
        ([0, 1, 2, 7, 8, 9], [1, 1, 1, 1, 1, 1]),
        ([0, 1, 2, 2, 2, 3], [1, 1, 1, 1, 1, 1]),
        ([1, 1, 0, 1, 2, 3], [0, 0, 1, 1, 1, 1]),
        ([0, 1, 0, 0, 2, 3], [1, 1, 0, 0, 1, 1]),
        ([0, 0, 0, 0, 0, 0], [1, 1, 1, 1, 1, 0]),
        ([0, 0, 1, 1, 2, 2], [1, 1, 1, 1, 1, 1]),
        ([3, 0, 5, 1, 4, 2], [1, 1, 1, 1, 1, 1]),
        ([0, 1, 2, 3, 2, 3], [1, 1, 1, 1, 1, 1]),
    ]:
        inputs = {"position_ids": torch.tensor([positions]), "attention_mask": torch.tensor([mask])}
        rows = inputs["attention_mask"].bool()
        assert_near(ours(ids, **inputs).logits[rows], eager(ids, **inputs).logits[rows])


@on_cpu
@torch.no_grad()
def test_forward_called_directly_on_a_model_that_was_switched(backend):
    _, eager = small(backend, "modernbert", local_attention=4)
    ours = copy.deepcopy(eager)
    ours.config._attn_implementation = "hipattn"
    inputs, samples = collated(backend)
    assert_near(ours.forward(inputs["input_ids"], None, inputs["position_ids"])[0][0], alone(eager, samples))


@on_cpu
@torch.no_grad()
def test_offsets_of_the_text_do_not_reach_a_vision_tower(backend):
    tower = SMALL | {"intermediate_size": 32, "initializer_range": 0.3}
    config = transformers.LlavaConfig(
        text_config=tower | {"model_type": "llama"},
        vision_config=tower | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4},
        image_token_index=63,
    )
    ours, eager = pair(backend, config, transformers.AutoModelForImageTextToText)
    ids, images = (
        torch.tensor([[3, 4, 63, 63, 63, 63, 5], [6, 63, 63, 63, 63, 7, 8]]),
        torch.randn(2, 3, 8, 8),
    )
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    actual = ours(**collator([{"input_ids": each} for each in ids]), pixel_values=images).logits
    assert_near(actual[0], eager(ids, pixel_values=images).logits.flatten(0, 1))


def test_attention_called_by_hand():
    attend = transformers.AttentionInterface()["hipattn"]
    q, k, v = torch.randn(3, 1, 2, 7, 8)
    out, _ = attend(None, q, k, v, None, is_causal=True, position_ids=torch.arange(7)[None] % 4)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x[:, :, 4:] for x in (q, k, v)), is_causal=True
    )
    torch.testing.assert_close(out[:, 4:], expected.transpose(1, 2))


@on_kernels
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(backend, reentrant):
    ours, eager = decoders(backend, "gpt_oss")
    ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_as_alone(ours, eager, *collated(backend))


@on_cpu
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_read", [False, True])
def test_checkpoints_draw_the_dropout_of_their_forward(backend, reentrant, is_read):
    model, _ = small(backend, "gpt2", attn_pdrop=0.5)  # which gives its layers the mask by position
    inputs, masks, results = collated(backend)[0], [], []
    model.train().h[0].register_forward_pre_hook(lambda _, arguments: masks.append(arguments[2]))
    for _ in range(2):
        torch.manual_seed(1)
        out = together(model, inputs)
        if is_read:
            masks[-1].sum()
        results.append(with_gradients(model, out))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_all_near(*results)


@on_kernels
@pytest.mark.parametrize("how", ["whole", "offsets", "padding", "checkpoints", "layers"])
def test_compiled(backend, how, fresh_compiler):
    if how == "checkpoints" and RELEASE >= (5, 27):
        pytest.skip("the kernels package has a side effect in each layer, whatever the attention")
    ours, eager = decoders(backend, "gpt_oss" if how == "layers" else "gemma2")
    inputs, samples = collated(backend, return_flash_attn_kwargs=how == "offsets")
    if how == "padding":
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if how == "checkpoints":
        inputs["use_cache"] = False
        ours.train().gradient_checkpointing_enable()
    for module in [each.self_attn for each in ours.model.layers] if how == "layers" else [ours]:
        module.compile(fullgraph=True, backend="eager")
    assert_as_alone(ours, eager, inputs, samples)
    if how == "whole":
        with torch.compiler.set_stance("fail_on_recompile"):
            inputs["position_ids"] = torch.arange(inputs["input_ids"].size(1), device=backend.device)[None]
            assert_as_alone(ours, eager, inputs, inputs["input_ids"])


@on_cpu
@torch.no_grad()
def test_compiled_model_makes_no_quadratic_mask(backend, fresh_compiler):
    model, _ = decoders(backend, "gemma2")
    places, largest = torch.arange(1024)[None], LargestTensor()

    def measured(graph, _):
        def run(*arguments):
            with largest:
                return graph(*arguments)

        return run

    model.compile(fullgraph=True, backend=measured)
    for inputs in ({"position_ids": places % 300}, {"attention_mask": places > 9}):
        model(places % 64, **inputs)
    assert 0 < largest.nbytes < 1024 * 1024


OBSTACLES = {
    "lfm2": ({"layer_types": ["conv", "full_attention"], "num_key_value_heads": 1}, "mix tokens outside"),
    "mobilebert": ({}, "its embeddings mix"),
    "bloom": ({}, "takes no position_ids"),
    "convbert": ({"embedding_size": 32}, "does not attend through a mask"),
    "t5": ({"d_kv": 16, "d_ff": 32}, "the encoder's states"),
}


@on_cpu
@pytest.mark.parametrize("name", OBSTACLES)
@torch.no_grad()
def test_models_that_cannot_keep_samples_apart_refuse_them(backend, name):
    options, reason = OBSTACLES[name]
    ours, eager = small(backend, name, **options)
    inputs, _ = collated(backend)
    if ours.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    with pytest.raises(ValueError, match=f"{REFUSAL}: .*{reason}"):
        ours(**inputs)
    inputs["position_ids"] = torch.arange(inputs["input_ids"].size(1))[None]
    assert_near(together(ours, inputs), together(eager, inputs))


@on_cpu
@torch.no_grad()
def test_compiled_model_refuses_when_it_runs(backend, fresh_compiler):
    ours, _ = small(backend, "lfm2", **OBSTACLES["lfm2"][0])
    ours.compile(fullgraph=True, backend="eager")
    with pytest.raises(RuntimeError, match=REFUSAL):
        ours(**collated(backend)[0], use_cache=False)


@on_cpu
def test_learned_positions_need_position_ids(backend):
    ours, _ = small(backend, "gpt2")
    with pytest.raises(ValueError, match="needs position_ids"):
        ours(**collated(backend, return_flash_attn_kwargs=True, return_position_ids=False)[0])


@on_cpu
@torch.no_grad()
def test_a_cache_never_joins_samples(backend):
    ours, eager = decoders(backend, "llama")
    inputs, _ = collated(backend)
    ids = inputs["input_ids"]
    cache = transformers.StaticCache(ours.config, max_cache_len=40)
    for past in (None, cache):
        past = ours(**inputs, past_key_values=past).past_key_values
        with pytest.raises(ValueError, match="a packed batch has filled its cache"):
            ours(ids[:, :1], past_key_values=past)
        assert past.get_seq_length() == ids.size(1)
    cache.reset()
    chunks = [
        ours(ids[:, part], position_ids=part[None], past_key_values=cache).logits
        for part in torch.arange(ids.size(1)).split(8)
    ]
    assert_near(torch.cat(chunks, 1), eager(ids).logits)
    with pytest.raises(ValueError, match="its cache is not empty"):
        ours(**inputs, past_key_values=cache)
    for kind in ("dynamic", "static"):
        with pytest.raises(ValueError, match=REFUSAL):
            ours.generate(**inputs, max_new_tokens=2, cache_implementation=kind)
