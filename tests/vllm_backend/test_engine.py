"""vLLM's engine generates through our kernels, and through its own TRITON_ATTN.

The tokens must agree. Against transformers in float32, our error may be at most twice TRITON_ATTN's.
"""

import pytest
import torch
import transformers

from tests.vllm_backend.engine_helpers import counter, engine, error_of, generate, save_model, tokens_of

TARGET = "gfx942"

_TEXT = torch.randint(3, 128, [100], generator=torch.Generator().manual_seed(0)).tolist()
PROMPTS = [_TEXT[80:85], _TEXT[:70], _TEXT[60:97]]
SAME_START = _TEXT[:70] + _TEXT[90:]


def compare(name, folder, run, **options):
    model = save_model(name, folder)
    with engine(folder, "HIPATTN", TARGET, **options) as llm:
        ours = run(llm)
    with engine(folder, "TRITON_ATTN", **options) as llm:
        theirs = run(llm)
    errors = error_of(ours, model), error_of(theirs, model)
    print(f"{name}: our error is {errors[0]:.2g}, and TRITON_ATTN's {errors[1]:.2g}")
    assert tokens_of(ours) == tokens_of(theirs)
    assert errors[0] <= 2 * errors[1] < 0.01


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param("llama", "float16", id="llama"),
        pytest.param("granite-swa", "float16", id="window-and-sinks"),
        pytest.param("gemma2", "float32", id="window-and-softcap"),  # vLLM refuses it in float16.
        pytest.param("bloom", "float16", id="alibi"),
    ],
)
def test_chunked_prefill_and_prefix_caching(name, dtype, tmp_path):
    def run(llm):
        results = generate(llm, PROMPTS) + generate(llm, [SAME_START])
        assert results[-1].num_cached_tokens == 64
        return results

    compare(name, tmp_path, run, dtype=dtype)


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_speculation(method, tmp_path):
    def run(llm):
        results = generate(llm, [_TEXT[:6] * 7, _TEXT[:45]], tokens=16)
        accepted, drafted = (counter(llm, f"spec_decode_num_{kind}_tokens") for kind in ("accepted", "draft"))
        # The draft model is the model itself.
        assert 0 < accepted < drafted if method == "ngram" else accepted > 0.9 * drafted
        return results

    drafts = (
        {"prompt_lookup_min": 1, "prompt_lookup_max": 3} if method == "ngram" else {"model": str(tmp_path)}
    )
    compare(
        "llama", tmp_path, run, speculative_config={"method": method, "num_speculative_tokens": 3, **drafts}
    )


def test_fp8(fp8_dtype, tmp_path):
    """Triton's interpreter rounds to fp8 wrongly, so the judge is transformers with a cache that rounds."""

    class RoundingCache(transformers.DynamicCache):
        def update(self, k, v, *others, **named):
            return super().update(k.to(fp8_dtype).float(), v.to(fp8_dtype).float(), *others, **named)

    model = save_model("llama", tmp_path)
    with engine(tmp_path, "HIPATTN", TARGET, kv_cache_dtype="fp8") as llm:
        results = generate(llm, PROMPTS) + generate(llm, [SAME_START])
    errors = error_of(results, model, RoundingCache), error_of(results, model)
    print(f"fp8: our error is {errors[0]:.2g}, and {errors[1]:.2g} against a cache that does not round")
    # A float16 model's keys round to another code now and then.
    assert errors[0] < errors[1] / 2


def test_an_encoder(tmp_path):
    model, errors = save_model("bert", tmp_path), []
    with torch.no_grad():
        expected = torch.stack([model(torch.tensor([each])).last_hidden_state[0, 0] for each in PROMPTS])
    for backend, target in (("HIPATTN", TARGET), ("TRITON_ATTN", None)):
        with engine(tmp_path, backend, target, runner="pooling", max_num_batched_tokens=128) as llm:
            results = llm.embed([{"prompt_token_ids": each} for each in PROMPTS], use_tqdm=False)
        actual = torch.tensor([result.outputs.embedding for result in results])
        errors.append((actual - torch.nn.functional.normalize(expected)).norm())
    print(f"bert: our error is {errors[0]:.2g}, and TRITON_ATTN's {errors[1]:.2g}")
    assert errors[0] <= 2 * errors[1] < 0.01
