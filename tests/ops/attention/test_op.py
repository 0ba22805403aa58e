"""`flash_attn` as a torch op: errors, fake tensors, autocast, torch.compile, streams and memory."""

import math
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

import hipattn
from hipattn._ops.attention.inputs import Inputs
from tests.ops.attention.helpers import assert_same_bits, flash_attn, int32, make_qkv, run_and_check

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


def ones(*size, dtype=F16):
    return torch.ones(size, dtype=dtype)


BAD_ARGUMENTS = [
    ({"q": ones(5, 4, 8)}, r"q must be \[batch, length, heads, head size\], but has shape \[5, 4, 8\]"),
    ({name: ones(1, 2, 5, 4, 8) for name in "qkv"}, r"q must be \[batch, length, heads, head size\]"),
    ({"q": ones(2, 5, 4, 8, dtype=torch.int32)}, "q must be float16, .* but is int32"),
    ({"v": ones(2, 7, 2, 8, dtype=BF16)}, "v must have q's type, float16, but is bfloat16"),
    ({"k": ones(3, 7, 2, 8)}, r"k must have the batch and head size of q, .* \[3, 7, 2, 8\]"),
    ({"k": ones(2, 7, 2, 9)}, r"k must have the batch and head size of q, .* \[2, 7, 2, 9\]"),
    ({"v": ones(2, 6, 2, 8)}, r"v must have the batch, length and heads of k, .* \[2, 6, 2, 8\]"),
    ({name: ones(2, 7, 3, 8) for name in "kv"}, "k has 3 heads, but must have a number that divides q's 4"),
    ({name: ones(2, 7, 0, 8) for name in "kv"}, "k has 0 heads"),
    ({"v": ones(2, 7, 2, 513)}, "v has the head size 513, but at most 512"),
    ({"mask": ones(7, 5)}, r"mask must broadcast to .* \[2, 4, 5, 7\], but has shape \[7, 5\]"),
    ({"mask": ones(5, 7, dtype=torch.int64)}, "mask must be bool or float, but is int64"),
    ({"seqlens_q": ones(2, dtype=torch.int64)}, "seqlens_q must be int32, but is int64"),
    (
        {"seqlens_k": ones(3, dtype=torch.int32)},
        r"seqlens_k must have shape \[batch\] = \[2\], but has \[3\]",
    ),
    ({"alibi_slopes": ones(4)}, "alibi_slopes must be float32, but is float16"),
    ({"alibi_slopes": ones(4, 2, dtype=F32)}, r"alibi_slopes must have shape .* but has \[4, 2\]"),
    ({"sinks": ones(2)}, r"sinks must have shape \[heads\] = \[4\], but has \[2\]"),
    ({"scale": math.nan}, "scale must be finite"),
    ({"scale": 1e39}, "scale must be finite"),
    ({"softcap": -1.0}, "softcap must be .* but is -1"),
    ({"dropout_p": 1.5}, "dropout_p must be from 0 to 1, but is 1.5"),
    ({"dropout_p": math.nan}, "dropout_p must be from 0 to 1"),
    ({"window_left": -2}, r"window must be .* \(-2, -1\)"),
]


@pytest.mark.core
@pytest.mark.parametrize(("bad", "message"), BAD_ARGUMENTS)
def test_bad_arguments_are_named(one_of_each, bad, message):
    arguments = {"q": ones(2, 5, 4, 8), "k": ones(2, 7, 2, 8), "v": ones(2, 7, 2, 8), **bad}
    with pytest.raises(ValueError, match=message):
        flash_attn(**{n: x.to(one_of_each.device) if torch.is_tensor(x) else x for n, x in arguments.items()})


def test_a_tensor_on_another_device_is_named(one_of_each):
    q, k, v = make_qkv(one_of_each)
    with pytest.raises(ValueError, match=r"v must be on q's device, .* but is on meta"):
        flash_attn(q, k, v.to("meta"))


def test_kernels_refuse_float64(kernel_backend):
    with pytest.raises(ValueError, match="q is float64, but the kernels take float16, bfloat16 and float32"):
        flash_attn(*make_qkv(kernel_backend, dtype=F64))


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64], ids=str)
def test_lse_type_is_the_same_real_and_fake(one_of_each, dtype):
    if dtype == F64 and one_of_each.name != "cpu":
        pytest.skip("only the CPU reference takes float64")
    qkv = make_qkv(one_of_each, size=8 if dtype == BF16 else 64, dtype=dtype)
    real = flash_attn(*qkv)
    with FakeTensorMode() as mode:
        fake = flash_attn(*map(mode.from_tensor, qkv))
    assert real[1].dtype == (F64 if dtype == F64 else F32)
    assert [(x.dtype, x.shape, x.stride()) for x in fake] == [(x.dtype, x.shape, x.stride()) for x in real]


@pytest.mark.parametrize(
    "sizes", [{"batch": 0}, {"queries": 0}, {"queries": 1}, {"heads": 1}, {"value_size": 0}], ids=str
)
def test_degenerate_strides_are_the_same_real_and_fake(one_of_each, sizes):
    qkv = [x.transpose(1, 2) for x in make_qkv(one_of_each, **sizes)]
    fake = hipattn.scaled_dot_product_attention(*(x.to("meta") for x in qkv))
    assert hipattn.scaled_dot_product_attention(*qkv).stride() == fake.stride()


def test_opcheck(one_of_each):
    q, k, v = make_qkv(one_of_each, heads=4, key_heads=2, value_size=40)
    q = q.transpose(0, 1).contiguous().transpose(0, 1)
    mask, lengths = one_of_each.randn(37, 83), int32([83, 9], one_of_each)
    slopes, sinks = one_of_each.randn(4), one_of_each.randn(4)
    options = {"seqlens_k": lengths, "alibi_slopes": slopes, "sinks": sinks, "window_left": 5}
    inputs = Inputs(q=q, k=k, v=v, mask=mask, scale=0.1, causal=True, softcap=2.0, **options).as_arguments()
    for op, args, kwargs in [
        (flash_attn.default, (q, k, v, mask), options),
        (torch.ops.hipattn._flash_attn.default, (*inputs, [2, 0, 1], False, "auto"), {}),
    ]:
        assert torch.Tag.needs_fixed_stride_order in op.tags
        torch.library.opcheck(op, args, kwargs)


@pytest.mark.parametrize("types", [(F32, F32, F32), (F32, BF16, F16)], ids=str)
def test_autocast_acts_as_for_torchs_attention(one_of_each, types):
    qkv = [x.to(dtype) for x, dtype in zip(make_qkv(one_of_each, 37, 37, dtype=F32), types, strict=True)]
    mask, slopes = one_of_each.randn(37, 37), one_of_each.randn(2)
    with torch.autocast(one_of_each.device.type, F16):
        result = flash_attn(*qkv, mask, alibi_slopes=slopes)
        assert result[0].dtype == F.scaled_dot_product_attention(*qkv).dtype == F16
    assert_same_bits(result, flash_attn(*(x.half() for x in qkv), mask.half(), alibi_slopes=slopes))


def test_autocast_leaves_float64_and_bool_alone():
    q, mask = torch.randn(1, 5, 2, 8, dtype=F64), torch.randn(5, 5) > 0
    with torch.autocast("cpu"):
        result = flash_attn(q, q, q, mask)
    assert_same_bits(result, flash_attn(q, q, q, mask))


@pytest.mark.parametrize("gpu", ["gpu"], indirect=True)
def test_an_eager_call_that_needs_no_gradient_stays_out_of_python(gpu):
    q, k, v = (x.requires_grad_() for x in make_qkv(gpu, dtype=F32))
    entered = []
    with torch.no_grad(), torch.autocast("cuda"):
        sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_name))
        flash_attn(q, k, v)
        sys.setprofile(None)
    assert entered == ["__call__"]


def attend_in_other_layouts(q, k, v, mask, lengths):
    """Inductor is free to lay these copies out otherwise than eager does."""
    q, k = q.transpose(1, 2).contiguous(), k.permute(1, 0, 2, 3).contiguous().permute(1, 0, 2, 3)
    return (
        *flash_attn(q.transpose(1, 2), k, v, mask, causal=True, seqlens_k=lengths),
        hipattn.flash_attn_func(q.transpose(1, 2), k, v, window_size=(9, 3), softcap=2.0),
        hipattn.scaled_dot_product_attention(q, k.transpose(1, 2), v.transpose(1, 2), enable_gqa=True),
        hipattn.scaled_dot_product_attention(q.transpose(0, 1)[:, :, None], k[0, :, 0], v[0, :, 0]),
    )


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("inference", [False, True])
def test_compiles_once_to_the_bits_of_eager(one_of_each, inference):
    compiled = torch.compile(attend_in_other_layouts, fullgraph=True, dynamic=True)
    with torch.inference_mode(inference), torch._dynamo.config.patch(error_on_recompile=True):
        for queries, keys in [(37, 83), (70, 9)]:
            qkv = make_qkv(one_of_each, queries, keys, batch=3, heads=4, key_heads=2, value_size=40)
            arguments = (*qkv, one_of_each.randn(queries, keys) > 0, int32([keys, 5, 0], one_of_each))
            result, expected = compiled(*arguments), attend_in_other_layouts(*arguments)
            assert_same_bits(result, expected)
            assert all(
                x.permute(y.dim_order()).is_contiguous() for x, y in zip(result, expected, strict=True)
            )


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("inference", [False, True])
def test_autocast_under_compile(one_of_each, inference):
    qkv = make_qkv(one_of_each, dtype=F32)
    compiled = torch.compile(hipattn.flash_attn_func, backend="aot_eager", fullgraph=True)
    with torch.inference_mode(inference), torch.autocast(one_of_each.device.type, F16):
        out = compiled(*qkv)
    assert_same_bits(out, hipattn.flash_attn_func(*(x.half() for x in qkv)))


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
