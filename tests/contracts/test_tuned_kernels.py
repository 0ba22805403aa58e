"""The alternatives of `tune` are right. The emulator takes one type for each family, and a GPU both."""

import re

import pytest
import torch

import hipattn
from hipattn._cli import tune_calls, tuning_file
from tests.cli.tuning_helpers import compute_units, kernels_of, place_of, shrink
from tests.ops.attention.gradient_helpers import check_gradients, differentiate, incoming_for, make_call
from tests.ops.attention.helpers import assert_same_bits, flash_attn
from tests.ops.conv1x1.helpers import make_inputs, run_and_check

pytestmark = pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        pytest.param("gfx90a", torch.float16, marks=pytest.mark.exhaustive),
        ("gfx950", torch.bfloat16),
        pytest.param("gfx1151", torch.bfloat16, marks=pytest.mark.exhaustive),
        ("gfx1201", torch.float16),
        ("gpu", torch.float16),
        ("gpu", torch.bfloat16),
    ],
    indirect=["backend"],
    ids=lambda value: str(value).removeprefix("torch."),
)


@pytest.fixture(autouse=True)
def _alternatives(backend, tuning_path, monkeypatch, capfd):
    monkeypatch.setenv("HIPATTN_EMULATOR_BANKS", "1")
    shrink(backend, monkeypatch)
    choices = tune_calls.choices_for(place_of(backend))
    if not choices:
        pytest.skip("needs matrix units")
    tuning_file.save(
        place_of(backend), {each.name: "alternative" for each in choices if "alternative" in each.candidates}
    )
    yield
    if backend.name == "gfx950":
        counted = re.findall(r"matrix.* [1-9]\d* operand reads, (\d+) bank conflicts", capfd.readouterr().err)
        assert set(counted) == {"0"}


@pytest.mark.parametrize("size", [64, 128])
def test_attention_and_its_gradients(backend, dtype, size):
    heads = -(-compute_units(backend) // 2)
    call = make_call(backend, 251, 333, batch=2, heads=2 * heads, key_heads=heads, size=size, dtype=dtype)
    call["causal"] = True
    incoming = incoming_for(call)
    kernels = kernels_of(differentiate, flash_attn, call, incoming)
    name = f"{'f16' if dtype == torch.float16 else 'bf16'}, matrix, {size}"
    expected = [
        f"AttentionForward<{name}, 2>",
        f"AttentionBackward<{name}, 1>",
        f"AttentionBackward<{name}, 0>",
    ]
    assert [kernel for kernel in kernels if name in kernel] == expected
    result = check_gradients(call, incoming)

    if backend.is_gpu or size == 64:
        unaligned = {name: torch.cat([call[name][..., :1], call[name]], -1)[..., 1:] for name in "qkv"}
        assert_same_bits(differentiate(flash_attn, call | unaligned, incoming), result)


@pytest.mark.parametrize("layout", ["contiguous", "channels-last", "crop"])
def test_convolution(backend, dtype, layout):
    inputs = make_inputs(backend, (3 * compute_units(backend), 104, 10, 16), 232, layout, dtype)
    assert hipattn.explain(hipattn.conv1x1, *inputs).kernel.startswith("Conv1x1<")
    run_and_check(*inputs)


def test_indexer(backend, dtype):
    q, k = backend.randn(3, 40, 128, dtype=dtype), backend.randn(70, 128, dtype=dtype)
    weights = backend.randn(3, 40)
    with hipattn.kernel_path("portable"):
        assert hipattn.explain(hipattn.indexer_scores, q, k, weights).kernel.startswith("IndexerScores<")
        scores = hipattn.indexer_scores(q, k, weights)
    exact = torch.einsum("th,thn->tn", weights.double(), (q.double() @ k.double().T).relu())
    torch.testing.assert_close(scores.double(), exact, rtol=0, atol=2e-4 * exact.abs().max().item())
