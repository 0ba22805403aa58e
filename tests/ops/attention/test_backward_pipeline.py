"""Backward's pipeline, which the small calls of the other tests reach only with heads wider than 128."""

import math
import re

import pytest
import torch

import hipattn
from hipattn._testing import accuracy
from hipattn._testing.guard_pages import guarded
from tests.cli.tuning_helpers import compute_units, kernels_of, shrink
from tests.ops.attention.gradient_helpers import check_gradients, differentiate, incoming_for, make_call
from tests.ops.attention.helpers import assert_same_bits, flash_attn, int32

F16, BF16 = torch.float16, torch.bfloat16


def on(*cases):
    """Runs on these emulated (target, type, head size), and on a GPU with each type and size."""
    on_gpu = [("gpu-portable", dtype, size) for dtype in (F16, BF16) for size in (64, 96, 128, 256, 512)]
    return pytest.mark.parametrize(
        ("backend", "dtype", "size"),
        [*cases, *on_gpu],
        indirect=["backend"],
        ids=lambda value: str(value).removeprefix("torch."),
    )


# One of each kind of tile. Later tests use a few of these kernels again.
every_tile = on(
    ("gfx90a", F16, 128),
    *(("gfx942", BF16, size) for size in (64, 96, 128, 256)),
    *(("gfx950", dtype, size) for dtype, size in ((F16, 64), (BF16, 128), (BF16, 256), (F16, 512))),
    *(("gfx1151", dtype, size) for dtype, size in ((F16, 64), (BF16, 128), (BF16, 256))),
    *(("gfx1201", dtype, size) for dtype, size in ((BF16, 64), (F16, 128), (F16, 256))),
)
a_few_tiles = on(("gfx942", BF16, 128), ("gfx950", F16, 64), ("gfx1201", F16, 128))


@pytest.fixture(autouse=True)
def _small_device(backend, monkeypatch):
    monkeypatch.setenv("HIPATTN_EMULATOR_BANKS", "1")
    shrink(backend, monkeypatch)


def filling_call(backend, queries, keys, batch=1, group=1, options=None, **sizes):
    heads = -(-compute_units(backend) // (2 * batch))
    call = make_call(backend, queries, keys, batch=batch, heads=group * heads, key_heads=heads, **sizes)
    call |= options or {}
    kernels = kernels_of(differentiate, flash_attn, call, incoming_for(call))
    if hipattn.explain(flash_attn, **call).path != "matrix":
        pytest.skip("needs matrix units")
    assert sum(kernel.startswith("AttentionBackwardPipeline") for kernel in kernels) == 2
    return call


@every_tile
def test_causal_grouped_heads_in_any_layout(backend, dtype, size, capfd):
    call = filling_call(backend, 101, 251, group=2, size=size - 8, value_size=size, dtype=dtype)
    call["causal"] = True
    incoming = incoming_for(call, with_lse=True)
    result = check_gradients(call, incoming)
    if backend.name in ("gfx942", "gfx950"):
        counts = re.findall(r"BackwardPipeline.* [1-9]\d* operand reads, (\d+) bank", capfd.readouterr().err)
        assert counts == ["0", "0"]

    unaligned = {name: torch.cat([call[name][..., :1], call[name]], -1)[..., 1:] for name in "qk"}
    incoming[0] = incoming[0].transpose(1, 3).contiguous().transpose(1, 3)
    assert_same_bits(differentiate(flash_attn, call | unaligned, incoming), result)


@pytest.mark.parametrize("backend", ["gfx90a", "gfx950", "gfx1151", "gfx1201", "gpu-portable"], indirect=True)
def test_heads_up_to_96_skip_the_rest_of_their_tiles(backend):
    call = filling_call(backend, 101, 251, group=2, size=72, value_size=96, dtype=F16)
    incoming = incoming_for(call)
    assert kernels_of(differentiate, flash_attn, call, incoming)[-1].endswith("96, 0>")
    check_gradients(call, incoming)


@pytest.mark.core
@on(("gfx942", BF16, 64), ("gfx1151", F16, 64), ("gfx1201", BF16, 64))
@pytest.mark.parametrize("skipped", [0, 1])
def test_unaligned_rows_among_nans(backend, dtype, size, skipped):
    call = filling_call(backend, 200, 185, size=size - 5, value_size=size - 27, dtype=dtype)
    incoming = incoming_for(call)
    result = check_gradients(call, incoming)

    def among_nans(x):
        wider = torch.nn.functional.pad(x, (skipped, 3), value=math.nan)
        return wider[..., skipped:-3]

    moved = {name: among_nans(x) for name, x in call.items()}
    assert_same_bits(differentiate(flash_attn, moved, [among_nans(incoming[0])]), result)


# With 192 rows, the last tile is whole, and the words that cover its last row would pass the tensor's end.
@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize(("backend", "dtype"), [("gfx942", BF16), ("gfx1151", F16)], indirect=["backend"])
def test_unaligned_rows_beside_unmapped_pages(backend, dtype, side):
    call = filling_call(backend, 192, 192, size=57, value_size=17, dtype=dtype)
    incoming = incoming_for(call)
    moved = {name: guarded(x, side) for name, x in call.items()}
    assert_same_bits(
        differentiate(flash_attn, moved, [guarded(incoming[0], side)]), check_gradients(call, incoming)
    )


wide_tiles = on(
    ("gfx90a", F16, 256),
    ("gfx942", BF16, 256),
    ("gfx950", BF16, 256),
    ("gfx1151", BF16, 256),
    ("gfx1201", F16, 256),
)


@wide_tiles
def test_wide_heads_with_every_score_option(backend, dtype, size):
    if size <= 128:
        pytest.skip("narrower heads take the other kernel")
    options = {"mask": backend.randn(70, 83).to(dtype), "softcap": 2.0, "dropout_p": 0.25, "window_left": 50}
    check_gradients(filling_call(backend, 70, 83, group=2, size=size, dtype=dtype, options=options))


@wide_tiles
def test_wide_heads_ignore_masked_keys(backend, dtype, size):
    if size <= 128:
        pytest.skip("narrower heads take the other kernel")
    mask = backend.randn(70, 83) > -1
    mask[:, 5::7] = mask[9] = False
    call = filling_call(backend, 70, 83, size=size - 3, dtype=dtype, options={"mask": mask})
    incoming = incoming_for(call)
    clean = check_gradients(call, incoming)
    call["k"][:, 5::14] = call["v"][:, 5::7] = math.nan
    call["k"][:, 12::14] = math.inf
    assert_same_bits(differentiate(flash_attn, call, incoming), clean)


@a_few_tiles
def test_odd_head_sizes_and_a_repeated_gradient(backend, dtype, size):
    call = filling_call(backend, 170, 185, size=size - 5, value_size=size - 24, dtype=dtype)
    check_gradients(call, [incoming_for(call)[0][:, :1].expand(-1, 170, -1, -1)])


@a_few_tiles
def test_padding_and_keys_outside_the_window_have_no_effect(backend, dtype, size):
    lengths_q, lengths_k = [170, 33, 0], [251, 7, 9]
    call = filling_call(backend, 170, 251, batch=3, size=size, dtype=dtype)
    call |= {"seqlens_q": int32(lengths_q, backend), "seqlens_k": int32(lengths_k, backend)}
    call |= {"window_left": 70, "window_right": 5}
    incoming = incoming_for(call)
    clean = check_gradients(call, incoming)
    for b, (queries, keys) in enumerate(zip(lengths_q, lengths_k, strict=True)):
        call["q"][b, queries:] = incoming[0][b, queries:] = math.nan
        call["k"][b, keys:] = call["v"][b, keys:] = math.nan
    call["k"][0, : 251 - 170 - 70] = call["v"][0, : 251 - 170 - 70] = math.inf
    assert_same_bits(differentiate(flash_attn, call, incoming), clean)


@a_few_tiles
def test_saturated_rows_pass_on_the_gradient_of_lse(backend, dtype, size):
    call = filling_call(backend, 170, 251, size=size, dtype=dtype) | {"scale": 1e8}
    result = differentiate(flash_attn, call, incoming_for(call))
    assert not result["q"].any()
    assert not result["k"].any()
    call["scale"] = 1e3
    incoming = incoming_for(call, with_lse=True)
    check_gradients(call, [incoming[0] * 0, incoming[1] / 64])


@a_few_tiles
def test_large_logits_beside_moderate_ones(backend, dtype, size):
    call = filling_call(backend, 170, 251, size=size, dtype=dtype)
    call["q"][..., 0] = 0
    call["q"][:, 40:130:3, :, 0] = 64
    call["k"][..., 0] = 32
    incoming = incoming_for(call)
    result = check_gradients(call, incoming)
    # That also rounds the large scores in torch ops, which sets it a loose limit.
    exact = differentiate(accuracy.attention, {name: x.double() for name, x in call.items()}, incoming)
    assert accuracy.largest_error(result["v"], exact["v"]) <= torch.finfo(dtype).eps * exact["v"].abs().max()


@on(("gfx90a", F16, 128), ("gfx950", F16, 64))
@pytest.mark.parametrize("magnitude", [1e-6, 3e3])
def test_small_and_large_gradients(backend, dtype, size, magnitude):
    call = filling_call(backend, 170, 251, size=size, dtype=dtype)
    incoming = [(grad * magnitude).to(dtype) for grad in incoming_for(call)]
    result = differentiate(flash_attn, call, incoming)
    exact = differentiate(accuracy.attention, {name: x.double() for name, x in call.items()}, incoming)
    for name in call:
        limit = 2 * torch.finfo(dtype).eps * exact[name].abs().max() + 2**-25
        assert accuracy.largest_error(result[name], exact[name]) <= limit, name
