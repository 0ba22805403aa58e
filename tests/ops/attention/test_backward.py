"""What attention's backward pass computes, on every back end."""

import itertools
import math

import pytest
import torch

import hipattn
from hipattn._ops.attention import reference as attention_reference
from hipattn._testing import accuracy
from tests.ops.attention.gradient_helpers import check_gradients, differentiate, incoming_for, make_call
from tests.ops.attention.helpers import assert_same_bits, flash_attn, int32

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


@pytest.mark.core
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (2, 5), (5, 2), (64, 128), (129, 65), (131, 263)])
def test_lengths(backend, queries, keys, causal):
    check_gradients({**make_call(backend, queries, keys), "causal": causal})


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize(("heads", "key_heads"), [(8, 2), (3, 1)])
def test_grouped_heads(backend, heads, key_heads, queries):
    check_gradients({**make_call(backend, queries, heads=heads, key_heads=key_heads), "causal": True})


# Each emulated target takes a share of the types and head sizes. The CPU and the GPU take them all.
SIZES_OF_TARGET = {
    "gfx90a": [(F16, 384, 384)],
    "gfx942": [(F32, 59, 59), (BF16, 1, 1), (BF16, 8, 16)],
    "gfx950": [(BF16, 72, 72)],
    "gfx1030": [(F32, 512, 512)],
    "gfx1100": [(BF16, 192, 128)],
    "gfx1151": [(F16, 59, 7)],
    "gfx1201": [(F16, 512, 512), (F16, 16, 384)],
}
ALL_SIZES = sorted(
    {case[1:] for cases in SIZES_OF_TARGET.values() for case in cases} | {(128, 128), (256, 256)}
)


@pytest.mark.core
@pytest.mark.parametrize(
    ("backend", "dtype", "size", "value_size"),
    [(target, *case) for target, cases in SIZES_OF_TARGET.items() for case in cases]
    + [
        (name, dtype, *sizes)
        for name in ("cpu", "gpu", "gpu-portable")
        for dtype in (F16, BF16, F32)
        for sizes in ALL_SIZES
    ],
    indirect=["backend"],
    ids=str,
)
def test_types_and_head_sizes(backend, dtype, size, value_size):
    call = make_call(backend, 70, 100, batch=1, size=size, value_size=value_size, dtype=dtype)
    check_gradients({**call, "causal": True})
    check_gradients({**call, "dropout_p": 0.2, "softcap": 3.0}, incoming_for(call, with_lse=True))


def test_one_query_with_a_large_head_and_a_bool_mask(one_of_each):
    call = make_call(one_of_each, 1, 257, heads=8, size=512)
    check_gradients({**call, "mask": one_of_each.randn(2, 1, 1, 257) > 0})


@pytest.mark.parametrize(("size", "value_size"), [(0, 64), (64, 0)])
def test_a_head_size_of_zero(backend, size, value_size):
    call = make_call(backend, size=size, value_size=value_size)
    check_gradients({**call, "mask": backend.randn(37, 83)}, incoming_for(call, with_lse=True))


def loose_gradients_call(backend, batch, heads, length, size, dtype):
    call = make_call(backend, length, length, batch=batch, heads=heads, size=size, dtype=F32)
    return {name: (x * (5 if name == "q" else 3)).to(dtype) for name, x in call.items()}


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("size", [16, 32, 64])
def test_gradients_need_no_loosened_tolerance(backend, size, dtype):
    # A delta taken from the rounded output shows most at two tokens, and there in one draw of six.
    for length in (1, *[2] * 12, 5, 17, 128):
        check_gradients(loose_gradients_call(backend, 2, 5, length, size, dtype))


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_long_gradients_need_no_loosened_tolerance(backend, dtype):
    batch, heads = (2, 5) if backend.is_gpu else (1, 1)
    check_gradients(loose_gradients_call(backend, batch, heads, 1024, 59, dtype))


@pytest.mark.parametrize("backend", ["gfx90a", "gfx1151", "gpu", "gpu-portable"], indirect=True)
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("magnitude", [1e-6, 1e-5, 1e-3, 3e3])
def test_small_and_large_float16_gradients(backend, magnitude, biased):
    """gfx90a's matrix units flush subnormals.

    Unfused float16 ops underflow or overflow here too, and any slack would let zeros pass. So a gradient is
    judged by its own size: it may be off by four roundings of its largest element, and half a subnormal step.
    """
    call = make_call(backend, 130, 70, batch=1, heads=4)
    call |= {"mask": backend.randn(130, 70), "sinks": backend.randn(4) + 2} if biased else {}
    incoming = [(grad * magnitude).to(grad.dtype) for grad in incoming_for(call, with_lse=biased)]
    result = differentiate(flash_attn, call, incoming)
    exact = differentiate(accuracy.attention, {name: x.double() for name, x in call.items()}, incoming)
    for name in call:
        limit = 2**-9 * exact[name].abs().max() + 2**-25
        assert accuracy.largest_error(result[name], exact[name]) <= limit, name


@pytest.mark.parametrize("backend", ["gfx90a", "gpu", "gpu-portable"], indirect=True)
def test_a_small_row_beside_a_large_one_keeps_its_gradient(backend):
    call = make_call(backend, 70, 70)
    (grad_out,) = incoming_for(call)
    grad_out[:, ::2] *= 1e-5
    alone = differentiate(flash_attn, {**call, "q": call["q"][:, ::2]}, [grad_out[:, ::2]])
    assert alone["q"].any(3).all()
    assert_same_bits(differentiate(flash_attn, call, [grad_out])["q"][:, ::2], alone["q"])


def all_options(backend, queries, keys, dtype=F32):
    return {
        "softcap": 1.5,
        "alibi_slopes": backend.randn(2, 4).abs() / 8,
        "sinks": backend.randn(4, dtype=dtype) * 3,
        "mask": backend.randn(queries, keys, dtype=dtype),
        "window_left": keys // 3,
        "window_right": 2,
        "causal_top_left": True,
        "seqlens_q": int32([queries - 1, queries], backend),
        "seqlens_k": int32([keys, keys // 2], backend),
        "scale": -0.2,
        "dropout_p": 0.3,
    }


@pytest.mark.core
@pytest.mark.parametrize(
    "names",
    [
        *(
            "softcap",
            "alibi_slopes",
            "sinks",
            "mask",
            "window_left",
            "window_right",
            "seqlens_q",
            "seqlens_k",
        ),
        *("scale", "dropout_p", "window_right causal_top_left", "alibi_slopes window_left seqlens_k", "all"),
    ],
)
def test_options(backend, names):
    options = all_options(backend, 70, 150)
    call = make_call(backend, 70, 150, heads=4, key_heads=2)
    call |= {name: value for name, value in options.items() if names == "all" or name in names.split()}
    check_gradients(call, incoming_for(call, with_lse=True))


@pytest.mark.parametrize("chunk", [1, 60, 1 << 21])
@pytest.mark.parametrize("one_of_each", ["cpu"], indirect=True)
def test_gradcheck_however_the_cpu_chunks_it(monkeypatch, one_of_each, chunk):
    monkeypatch.setattr(attention_reference, "_CPU_CHUNK", chunk)
    call = make_call(one_of_each, 4, 6, heads=4, key_heads=2, size=3, value_size=2, dtype=F64)
    call |= all_options(one_of_each, 4, 6, F64)
    leaves = {name: call[name].requires_grad_() for name in ("q", "k", "v", "mask", "sinks")}

    def function(*tensors):
        torch.manual_seed(1)
        return flash_attn(**{**call, **dict(zip(leaves, tensors, strict=True))})

    assert torch.autograd.gradcheck(function, tuple(leaves.values()), fast_mode=True)


@pytest.mark.parametrize(
    "shape", [*itertools.product((1, 2), (1, 4), (1, 70), (1, 83)), (4, 70, 83), (70, 83), (83,), ()], ids=str
)
def test_a_masks_gradient_has_its_shape(one_of_each, shape):
    call = make_call(one_of_each, 70, heads=4, key_heads=2)
    call |= {"mask": one_of_each.randn(*shape), "causal": True}
    check_gradients(call)
    check_gradients(
        {**call, "sinks": one_of_each.randn(4), "dropout_p": 0.1}, incoming_for(call, with_lse=True)
    )


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_masks_and_sinks_of_16_bits(one_of_each, dtype):
    options = {"mask": one_of_each.randn(2, 37, 83, dtype=dtype), "sinks": one_of_each.randn(2, dtype=dtype)}
    check_gradients({**make_call(one_of_each), **options})


def test_split_kv(kernel_backend):
    call = make_call(kernel_backend, 2, 1001, heads=4, key_heads=1)
    call |= {
        "seqlens_k": int32([1001, 5], kernel_backend),
        "sinks": kernel_backend.randn(4),
        "dropout_p": 0.1,
    }
    check_gradients(call, incoming_for(call, with_lse=True))


@pytest.mark.parametrize("backend", ["gpu", "gpu-portable"], indirect=True)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_enough_work_to_fill_the_device(backend, size, causal):
    call = make_call(backend, 1000, 1100, batch=3, heads=16, key_heads=4, size=size, dtype=BF16)
    check_gradients({**call, "causal": causal})


@pytest.mark.parametrize("additive", [False, True])
def test_rows_that_see_nothing_have_no_gradient(backend, additive):
    visible = backend.randn(37, 83) > 0
    visible[3] = visible[:, 7] = False
    call = make_call(backend)
    call["mask"] = backend.randn(37, 83).masked_fill(~visible, -math.inf) if additive else visible
    incoming = incoming_for(call, with_lse=True)
    result = check_gradients(call, incoming)
    assert not any(x.any() for x in (result["q"][:, 3], result["k"][:, 7], result["v"][:, 7]))
    # Merging partial results by their `lse` can send NaN to such rows.
    incoming[1][..., 3] = math.nan
    assert_same_bits(differentiate(flash_attn, call, incoming), result)


@pytest.mark.parametrize("keys", [0, 2])
def test_a_row_with_only_its_sink(one_of_each, keys):
    call = make_call(one_of_each, 5, keys)
    call |= {"causal": True, "sinks": torch.tensor([2.5, -math.inf], device=one_of_each.device)}
    check_gradients(call, incoming_for(call, with_lse=True))


@pytest.mark.core
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("filler", [math.nan, math.inf])
def test_padding_has_no_effect(backend, filler, masked):
    lengths_q, lengths_k = [70, 1, 33, 0, 5], [150, 65, 7, 9, 0]
    call = make_call(backend, 70, 150, batch=5, heads=1)
    call |= {"seqlens_q": int32(lengths_q, backend), "seqlens_k": int32(lengths_k, backend)}
    mask = backend.randn(5, 1, 70, 150)
    call |= {"mask": mask, "softcap": 5.0, "sinks": backend.randn(1)} if masked else {}
    incoming = incoming_for(call)
    clean = check_gradients(call, incoming)
    for b, (queries, keys) in enumerate(zip(lengths_q, lengths_k, strict=True)):
        call["q"][b, queries:] = incoming[0][b, queries:] = mask[b, :, queries:] = filler
        call["k"][b, keys:] = call["v"][b, keys:] = mask[b, :, :, keys:] = filler
        assert not any(x.any() for x in (clean["q"][b, queries:], clean["k"][b, keys:], clean["v"][b, keys:]))
    assert_same_bits(differentiate(flash_attn, call, incoming), clean)


@pytest.mark.parametrize("scale", [1e8, -1e8])
def test_logits_of_1e9(backend, scale):
    check_gradients({**make_call(backend, 37, 200), "scale": scale})


@pytest.mark.core
def test_scores_past_the_range_of_float16(backend):
    call = make_call(backend)
    check_gradients({**call, "q": call["q"] * 200, "k": call["k"] * 200})


def test_a_large_finite_mask_is_a_bias(backend):
    mask = torch.zeros(37, 200, device=backend.device)
    mask[:, :130] = mask[5] = torch.finfo(F32).min
    check_gradients({**make_call(backend, 37, 200), "mask": mask})


@pytest.mark.parametrize("empty", ["batch", "queries", "keys", "heads"])
def test_empty_inputs_have_gradients_of_zero(backend, empty):
    call = make_call(backend, **{empty: 0})
    call |= {"mask": backend.randn(1, call["k"].size(1)), "sinks": backend.randn(call["q"].size(2))}
    result = differentiate(flash_attn, call, incoming_for(call))
    assert_same_bits({name: result[name] for name in call}, {n: torch.zeros_like(x) for n, x in call.items()})


@pytest.mark.parametrize("target", ["gfx942", pytest.param(None, id="gpu", marks=pytest.mark.gpu)])
def test_a_sink_far_above_huge_logits_takes_the_whole_gradient(target, monkeypatch):
    """A GPU's compiler fuses multiplications into additions, and not alike in both passes."""
    if target is None and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    monkeypatch.setenv("HIPATTN_EMULATOR_FLAGS", "-O2 -ffp-contract=fast")
    device = "cpu" if target else "cuda"
    q, k = (torch.randn(2, length, 2, 32, device=device).abs() * 32768 for length in (40, 9))
    sinks = torch.randn(2, device=device, requires_grad=True)
    with hipattn.testing.emulate(target or "gfx942"):
        _, lse = flash_attn(q, -k, k, sinks=sinks, scale=0.3)
        assert torch.autograd.grad(lse.sum(), sinks)[0].tolist() == [80, 80]
