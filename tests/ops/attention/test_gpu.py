"""Streams, graphs, devices and memory."""

import pytest
import torch

import hipattn
from tests.ops.attention.helpers import assert_same_bits, flash_attn, int32, make_qkv, run_and_check


def test_runs_on_the_current_stream(gpu):
    q, k, v = make_qkv(gpu, 2, 3001)
    expected = flash_attn(q, k, v)
    late = torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would run before the copy.
        torch.cuda._sleep(50_000_000)
        result = flash_attn(late.copy_(q), k, v)
    torch.cuda.synchronize()
    assert_same_bits(result, expected)


@pytest.mark.parametrize("queries", [1, 300])
def test_a_replayed_graph_sees_new_inputs_and_lengths(gpu, queries):
    q, k, v = make_qkv(gpu, queries, 3001)
    lengths = int32([3001, 400], gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = flash_attn(q, k, v, causal=True, seqlens_k=lengths)
    q.normal_()
    lengths.copy_(int32([500, 2999], gpu))
    graph.replay()
    assert_same_bits(result, run_and_check(q, k, v, causal=True, seqlens_k=lengths))


def test_a_device_that_is_not_the_current_one(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    q, k, v = make_qkv(gpu)
    run_and_check(q.to(1), k.to(1), v.to(1))
    assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="k must be on q's device, cuda:0, but is on cuda:1"):
        flash_attn(q, k.to(1), v)


def test_mixed_devices_are_refused(gpu):
    q, k, v = make_qkv(gpu)
    with pytest.raises(ValueError, match="k must be on q's device, cpu, but is on cuda:0"):
        flash_attn(q.cpu(), k, v)
    with pytest.raises(ValueError, match="seqlens_k must be on q's device, cuda:0, but is on cpu"):
        flash_attn(q, k, v, seqlens_k=int32([1, 2], gpu).cpu())


def test_the_emulator_leaves_gpu_tensors_alone(gpu):
    with hipattn.testing.emulate("gfx1030"):
        assert hipattn.explain(flash_attn, *make_qkv(gpu)).target != "gfx1030"


def test_nothing_is_allocated_but_the_outputs(gpu):
    """The batch dimensions can't be merged, the key heads broadcast, and the head size is odd."""
    query = gpu.randn(3, 2, 4, 2048, 59, dtype=torch.float16).transpose(0, 1)
    key = gpu.randn(2, 1, 1, 2048, 59, dtype=torch.float16)
    mask = gpu.randn(2048, 2048) > 0
    call = (hipattn.scaled_dot_product_attention, query, key, key, mask)
    workspace = hipattn.explain(*call).workspace_bytes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out = call[0](*call[1:])
    lse_bytes = out[..., 0].numel() * 4
    assert (
        torch.cuda.memory_stats()["requested_bytes.all.peak"] - before == out.nbytes + lse_bytes + workspace
    )
