"""Small models with random weights, and vLLM's engine in this process."""

import contextlib

import tokenizers
import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.layers.attention import Attention

import hipattn

VOCABULARY = 128
# Weights this large make attention sharp, so that a wrong key shows in the output.
COMMON = {"vocab_size": VOCABULARY, "initializer_range": 0.1, "bos_token_id": 1, "eos_token_id": 2}
BODY = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
}
DECODER = COMMON | BODY | {"num_key_value_heads": 2, "head_dim": 64}
CONFIGS = {
    "llama": transformers.LlamaConfig(**DECODER),
    "gemma2": transformers.Gemma2Config(
        **DECODER, sliding_window=20, attn_logit_softcapping=2.0, query_pre_attn_scalar=16
    ),
    "bloom": transformers.BloomConfig(**COMMON, hidden_size=256, n_layer=2, n_head=4),
    "granite-swa": transformers.GraniteSWAConfig(
        **DECODER, sliding_window=20, attention_multiplier=0.125, tie_word_embeddings=False
    ),
    "bert": transformers.BertConfig(**COMMON | BODY | {"num_attention_heads": 2}),
}


def save_model(name, folder):
    torch.manual_seed(0)
    kind = transformers.AutoModel if name == "bert" else transformers.AutoModelForCausalLM
    model = kind.from_config(CONFIGS[name], attn_implementation="eager").half()
    for key, weights in model.named_parameters():
        if key.endswith("sinks"):
            torch.nn.init.normal_(weights, mean=2)
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(token): token for token in range(VOCABULARY)}, unk_token="0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
    return model.float().eval()


def backends_in_use(model):
    target = hipattn._C.emulated_device()
    names = {layer.backend.name for layer in model.modules() if isinstance(layer, Attention)}
    return names, target and target["target"]


@contextlib.contextmanager
def engine(folder, backend, target=None, **options):
    """A step has at most 32 tokens, so longer prompts are cut into chunks, which share steps with decodes."""
    settings = {
        "dtype": "float16",  # Triton's interpreter has no bfloat16 arithmetic.
        "enforce_eager": True,
        "kv_cache_memory_bytes": 1 << 21,
        "block_size": 16,
        "max_model_len": 128,
        "max_num_batched_tokens": 32,
        "max_num_seqs": 4,
        "max_logprobs": VOCABULARY,
        "disable_log_stats": False,
        "kernel_config": {"enable_jit_warmup": False},
        "compilation_config": {"custom_ops": ["none"]},
    }
    with hipattn.testing.emulate(target) if target else contextlib.nullcontext():
        llm = LLM(str(folder), attention_backend=backend, **settings | options)
        try:
            assert llm.apply_model(backends_in_use) == [({backend}, target)]
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()
            cleanup_dist_env_and_memory()


def generate(llm, prompts, tokens=8):
    greedy = SamplingParams(
        max_tokens=tokens, temperature=0, ignore_eos=True, logprobs=VOCABULARY, detokenize=False
    )
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)


def tokens_of(results):
    return [list(result.outputs[0].token_ids) for result in results]


@torch.no_grad()
def error_of(results, model, new_cache=transformers.DynamicCache):
    """The root mean square error of every log probability, against transformers given the same tokens."""
    errors = []
    for result in results:
        (output,) = result.outputs
        tokens = torch.tensor([result.prompt_token_ids + list(output.token_ids[:-1])])
        logits = model(tokens, past_key_values=new_cache()).logits
        actual = torch.tensor(
            [[step[token].logprob for token in range(VOCABULARY)] for step in output.logprobs]
        )
        errors.append(actual - logits[0, -len(actual) :].log_softmax(-1))
    return torch.cat(errors).square().mean().sqrt().item()


def counter(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")
