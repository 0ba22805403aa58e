"""attn_implementation="hipattn" against "eager"."""

import copy
import itertools
from typing import Any

import pytest
import torch

from tests.conftest import Backend
from tests.integrations.model_helpers import (
    LargestTensor,
    assert_all_near,
    assert_near,
    emulated,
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
    logits,
    logits_and_gradients,
    packed_batch,
    pair,
    transformers,
)


@on_kernels
@pytest.mark.parametrize("name", DECODERS)
def test_logits_and_gradients(backend, name):
    ours, eager = decoders(backend, name)
    for inputs in (batch(backend), batch(backend, "left"), batch(backend, "right")):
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
    batches = [batch(backend), batch(backend, "left"), packed_batch(backend)]
    if RELEASE >= (5, 18):
        with pytest.raises(ValueError, match="indexing layers"):
            ours(**batches.pop())
    for inputs in batches:
        with profiled_ops() as ops:  # eager keeps this model's samples apart if it has no cache
            assert_near(logits(ours, inputs), logits(eager, inputs | {"use_cache": False}))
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
    for inputs in (
        {},
        {"attention_mask": places > 9},
        {"position_ids": places % 300},
        {"position_ids": places % 300, "use_cache": False},
        {"position_ids": places, "attention_mask": places > 9},
    ):
        with LargestTensor() as largest:
            model(ids, **inputs)
        assert largest.nbytes < 1024 * 1024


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


@on_kernels
@pytest.mark.parametrize("part", ["model", "layers"])
@torch.no_grad()
def test_compiled(backend, part, fresh_compiler):
    ours, eager = decoders(backend, "gemma2")
    for module in [ours] if part == "model" else ours.model.layers:
        module.compile(fullgraph=True, backend="eager")
    inputs = batch(backend, "left") | {"use_cache": False}
    assert_near(logits(ours, inputs), logits(eager, inputs))


@emulated
def test_generation_that_compiles_its_steps(backend, fresh_compiler):
    ours, eager = decoders(backend, "gemma2")
    graphs = []
    compiling = transformers.CompileConfig(
        fullgraph=True, mode=None, backend=lambda graph, _: graphs.append(graph) or graph
    )
    compiling._compile_all_devices = True
    options = batch(backend, "left") | {
        "return_dict_in_generate": True,
        "output_logits": True,
        "max_new_tokens": 5,
    }
    actual = ours.generate(**options, cache_implementation="static", compile_config=compiling)
    assert_near(torch.stack(actual.logits), torch.stack(eager.generate(**options).logits))
    assert 1 <= len(graphs) <= 2
    calls = graphs[0].graph.find_nodes(op="call_function", target=torch.ops.hipattn.flash_attn.default)
    assert calls[-1].kwargs["seqlens_k"] is not None


@torch.no_grad()
def test_generation_without_a_cache_whose_positions_restart_after_padding(one_of_each):
    inputs = batch(one_of_each, "right")
    options = {
        "return_dict_in_generate": True,
        "output_logits": True,
        "max_new_tokens": 3,
        "use_cache": False,
    }
    ours, eager = (model.generate(**inputs, **options).logits[1:] for model in decoders(one_of_each, "llama"))
    assert_near(torch.stack(ours), torch.stack(eager))


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("strict", [False, True])
def test_export(backend, strict, fresh_compiler):
    ours, eager = decoders(backend, "llama")
    inputs = batch(backend, "left") | {"use_cache": False}
    program = torch.export.export(ours, (), inputs, strict=strict)
    assert_near(logits(program.module(), inputs), logits(eager, inputs))
    shapes = [getattr(node.meta.get("val"), "shape", None) for node in program.graph.nodes if node.users]
    assert (2, 1, 19, 19) not in shapes


def test_keywords_with_no_kernel_are_refused():
    x = torch.randn(1, 1, 4, 8)
    with pytest.raises(NotImplementedError, match="passes head_mask"):
        transformers.AttentionInterface()["hipattn"](None, x, x, x, None, head_mask=x)
    with pytest.raises(NotImplementedError, match="passes block_indices to attention, but has no indexer"):
        transformers.AttentionInterface()["hipattn"](None, x, x, x, None, block_indices=x.long())


def minimax_m3(backend: Backend, index_heads: int = 2) -> tuple[Any, Any]:
    """Each query sees the block of keys that it lies in, and one more."""
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "rotary_dim": 8}
    config = transformers.AutoConfig.for_model(
        "minimax_m3_vl_text",
        **SMALL | sizes,
        dense_intermediate_size=32,
        mlp_layer_types=["dense"] * 2,
        layer_types=["minimax_m3_sparse"] * 2,
        index_n_heads=index_heads,
        index_head_dim=16,
        index_block_size=64 if backend.is_gpu else 4,
        index_topk_blocks=2,
        initializer_range=0.3,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=None,
    )
    models = pair(backend, config)
    for model, layer in itertools.product(models, range(2)):
        model.model.layers[layer].self_attn.indexer.requires_grad_(False)  # a choice has no gradient
    return models


@pytest.mark.parametrize(("index_heads", "padding"), [(2, "none"), (2, "right"), (1, "none")])
def test_block_indices(one_of_each: Backend, index_heads: int, padding: str) -> None:
    if index_heads == 1 and RELEASE >= (5, 26):
        pytest.skip("eager attention needs an index head for each key head")
    inputs = batch(one_of_each, padding)
    ours, eager = (logits_and_gradients(model, inputs) for model in minimax_m3(one_of_each, index_heads))
    assert_all_near(ours, eager)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_with_block_indices(one_of_each: Backend, cache: str) -> None:
    inputs = batch(one_of_each, "none" if RELEASE < (5, 26) else "left")  # Older ones pick blocks of padding.
    options = {"return_dict_in_generate": True, "output_logits": True, "disable_compile": True}
    ours, eager = (
        model.generate(**inputs, max_new_tokens=3, do_sample=False, cache_implementation=cache, **options)
        for model in minimax_m3(one_of_each)
    )
    assert_near(torch.stack(ours.logits), torch.stack(eager.logits))


def test_block_indices_refuse_a_packed_batch() -> None:
    ours, _ = minimax_m3(Backend("cpu"))
    with pytest.raises(ValueError, match="keep the samples of a packed batch apart"):
        ours(**packed_batch(Backend("cpu")))


@pytest.mark.parametrize("name", ["scaling", "softcap"])
def test_a_learned_number_is_refused_since_it_would_get_no_gradient(name):
    x, learned = torch.randn(1, 1, 4, 8), torch.ones((), requires_grad=True)
    with pytest.raises(TypeError, match=f"{name} must be a number"):
        transformers.AttentionInterface()["hipattn"](None, x, x, x, None, **{name: learned})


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
