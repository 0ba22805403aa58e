"""What installing hipattn does to vLLM, and what vLLM refuses once the backend is selected."""

import pickle
import subprocess
import sys

import pytest
import torch
from vllm.config import AttentionConfig, set_current_vllm_config
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import get_attn_backend

from tests.vllm_backend.layer_helpers import Runner

UNSELECTED = """
import sys
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

register_backend(AttentionBackendEnum.CUSTOM, "another.Backend")
paths = lambda: {each.name: each.get_path() for each in AttentionBackendEnum if each.name != "TORCH_SDPA"}
before = paths()
load_general_plugins()
assert paths() == before | {"HIPATTN": "hipattn_vllm.HipattnBackend"}
assert "hipattn" not in sys.modules

import torch
torch.__version__ = "0.1"
try:
    AttentionBackendEnum.HIPATTN.get_class()
except RuntimeError as error:
    print(error)
"""


def test_only_selecting_the_backend_loads_hipattn():
    printed = subprocess.check_output([sys.executable, "-c", UNSELECTED], text=True)
    assert "hipattn was built against torch" in printed


def test_a_spawned_process_reads_the_choice_before_it_loads_plugins():
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).backend.get_path())"
    config = pickle.dumps(AttentionConfig(backend="hipattn"))
    assert b"hipattn_vllm.HipattnBackend" in subprocess.check_output(
        [sys.executable, "-c", program], input=config
    )


@pytest.mark.parametrize(
    ("needs", "reason"),
    [
        ({"head_size": 576}, "head_size"),
        ({"use_mla": True}, "MLA"),
        ({"use_sparse": True}, "sparse"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "fp8_per_token_head"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "bfloat16"}, "needs a bfloat16 model"),
        ({"kv_cache_dtype": "fp8", "dtype": torch.float32}, "needs a float16 or bfloat16 model"),
    ],
)
def test_refusals(needs, reason):
    usual = {"head_size": 64, "dtype": torch.float16, "kv_cache_dtype": "auto"}
    with set_current_vllm_config(Runner().config):
        assert get_attn_backend(**usual) is AttentionBackendEnum.HIPATTN.get_class()
        with pytest.raises(ValueError, match=reason):
            get_attn_backend(**usual | needs)


@pytest.mark.parametrize("kind", ["decode", "prefill"])
def test_context_parallelism_is_refused(kind):
    runner = Runner()
    setattr(runner.config.parallel_config, f"{kind}_context_parallel_size", 2)
    with pytest.raises(ValueError, match=f"{kind[0].upper()}CP not supported"):
        runner.layer()


def test_batch_invariance_is_refused_with_a_window(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(ValueError, match="batch invariance not supported with a sliding window"):
        Runner().layer(per_layer_sliding_window=20)


def test_alibi_by_square_roots_is_refused():
    with pytest.raises(ValueError, match="use_alibi_sqrt is not supported by backend HIPATTN"):
        Runner().layer(alibi_slopes=[1.0] * 4, use_alibi_sqrt=True)


def test_a_causal_flag_for_each_request_is_refused():
    runner = Runner()
    with pytest.raises(NotImplementedError, match="causal and bidirectional"):
        runner.step(runner.layer(), [(runner.request(4), 4)], causal=torch.tensor([True]))
