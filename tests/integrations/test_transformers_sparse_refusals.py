"""What `use_sparse_attention` can't serve, it names."""

import pytest
import torch

import hipattn
from tests.integrations.sparse_model_helpers import (
    each_latent_model,
    each_model,
    eager_model,
    needs_known_release,
    sparse_and_eager,
)
from tests.integrations.transformers_helpers import SMALL, transformers

IDS = torch.arange(1, 9)[None]
PACKED = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])


def refused(words):
    return pytest.raises(NotImplementedError, match=f"use_sparse_attention .*{words}")


@pytest.mark.parametrize("version", ["5.17.0", "5.28.0.dev0", "6.26.0"])
def test_an_unknown_release(version, monkeypatch):
    monkeypatch.setattr("transformers.__version__", version)
    with refused(f"this is {version}"):
        hipattn.use_sparse_attention(torch.nn.Identity())


@needs_known_release
class TestModels:
    def test_another_model(self):
        model = transformers.LlamaModel(transformers.LlamaConfig(**SMALL, intermediate_size=8))
        with refused("LlamaModel"):
            hipattn.use_sparse_attention(model)

    @pytest.mark.parametrize("words", ["class Custom", "forward has been replaced", "offloads"])
    def test_a_changed_layer_leaves_the_model_as_it_was(self, words):
        model = eager_model("deepseek_v32")
        first, _, last = (layer.self_attn for layer in model.model.layers)
        if "Custom" in words:
            last.__class__ = type("Custom", (type(last),), {})
        elif "forward" in words:
            last.forward = print
        else:
            pytest.importorskip("accelerate").cpu_offload(last, "cpu")
        with refused(words):
            hipattn.use_sparse_attention(model)
        assert type(first).__name__ == "DeepseekV32Attention" and model.config._attn_implementation == "eager"

    def test_the_name_without_the_call(self):
        _, other = sparse_and_eager("deepseek_v32")
        other.set_attn_implementation("hipattn_sparse")
        with pytest.raises(ValueError, match="call it on this model"):
            other(IDS)

    @pytest.mark.parametrize("words", ["class .*Sequential", "hooks", "bias", "sharded"])
    def test_an_up_projection_that_is_more_than_its_weight(self, words):
        layer = (model := sparse_and_eager("glm_moe_dsa")[0]).model.layers[1].self_attn
        if words == "hooks":
            layer.kv_b_proj.register_forward_hook(lambda module, args, out: 2 * out)
        elif "class" in words:
            layer.kv_b_proj = torch.nn.Sequential(layer.kv_b_proj)
        else:
            layer.kv_b_proj = torch.nn.Linear(32, 128 if words == "bias" else 64, bias=words == "bias")
        with refused(f"kv_b_proj .*{words}"):
            model(IDS)

    @each_model
    def test_dropout_in_training(self, name):
        model, _ = sparse_and_eager(name, attention_dropout=0.1)
        assert model(IDS).logits.isfinite().all()
        with refused("attention_dropout=0.1"):
            model.train()(IDS)


@needs_known_release
class TestCalls:
    @each_model
    @pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
    def test_masks_caches_and_options(self, name):
        model, _ = sparse_and_eager(name)
        dense, offloaded = torch.zeros(1, 1, 8, 8), transformers.DynamicCache(config=model.config)
        offloaded.offloading = True
        for words, options in (
            (r"not \[batch, tokens\]", {"attention_mask": dense}),
            (r"shape \[1, 7\]", {"attention_mask": torch.ones(1, 7)}),
            (r"shape \[1, 9\]", {"attention_mask": torch.ones(1, 9)}),
            (
                "made",
                {
                    "attention_mask": dict.fromkeys(("indexed_attention", "sliding_attention"), dense),
                    "position_ids": IDS,
                },
            ),
            ("output_attentions", {"output_attentions": True}),
            ("is_causal", {"is_causal": False}),
            ("a Cache: use", {"cache": transformers.Cache(layers=[])}),
            ("config=model.config", {"past_key_values": transformers.DynamicCache()}),
            ("offloaded", {"cache": offloaded}),
        ):
            with refused(words):
                model(IDS, **options)

    @each_model
    def test_attention_weights_that_the_config_asks_for(self, name):
        model = eager_model(name)
        model.config.output_attentions = True
        with refused("output_attentions"):
            hipattn.use_sparse_attention(model)(IDS)

    @each_model
    def test_a_forward_that_skips_the_hooks(self, name):
        model, _ = sparse_and_eager(name)
        with refused("skips the model's hooks"):
            model.model.forward(IDS, position_ids=PACKED)

    @each_latent_model
    def test_a_packed_batch_of_one_token_is_not_refused(self, name):
        model, _ = sparse_and_eager(name)
        packed = model(IDS[:, :1], cu_seq_lens_q=torch.tensor([0, 1]))
        assert torch.equal(packed.logits, model(IDS[:, :1]).logits)

    def test_continuous_batching(self):
        model, _ = sparse_and_eager("deepseek_v32")
        with pytest.raises(ValueError, match="hipattn_sparse is not supported for continuous batching"):
            model.generate_batch([[1, 2, 3]], transformers.GenerationConfig(max_new_tokens=2))

    def test_a_window_with_another_term(self):
        model, _ = sparse_and_eager("deepseek_v4")
        make = transformers.masking_utils.create_sliding_window_causal_mask
        for options in ({"or_mask_function": lambda b, h, q, k: k == 0}, {"position_ids": PACKED}):
            with refused("causal window"):
                make(model.config, torch.zeros(1, 8, 32), None, None, **options)

    def test_packed_batches_in_v4(self):
        model, _ = sparse_and_eager("deepseek_v4")
        for options in ({"cu_seq_lens_q": torch.tensor([0, 3, 8])}, {"seq_idx": (IDS > 3).int()}):
            with refused("packed batch in DeepSeek V4"):
                model(IDS, **options)
        with pytest.raises(RuntimeError, match="packed batch in DeepSeek V4"):
            model(IDS, position_ids=PACKED)

    @each_latent_model
    def test_packed_batches_beside_cached_tokens(self, name):
        model, _ = sparse_and_eager(name)
        with pytest.raises(RuntimeError, match="cache is not empty"):
            model(IDS, position_ids=PACKED, cache=model(IDS).cache)
        with pytest.raises(RuntimeError, match="a packed batch has filled"):
            model(IDS[:, :1], cache=model(IDS, position_ids=PACKED).cache)
