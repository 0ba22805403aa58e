"""Masks in which whole blocks of scores are hidden or visible, in the short kernels and in the tall ones."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor

from hipattn._testing import accuracy
from tests.cli.tuning_helpers import compute_units, kernels_of, shrink
from tests.conftest import GPUS, Backend
from tests.ops.attention.gradient_helpers import check_gradients, differentiate, incoming_for, make_call
from tests.ops.attention.helpers import assert_same_bits, flash_attn, int32
from tests.ops.attention.mask_helpers import STRUCTURES, as_dense, blocks_over, in_type, structured

BOOL, F16, BF16, F32 = torch.bool, torch.float16, torch.bfloat16, torch.float32
Call = dict[str, Any]
Results = dict[str, Tensor]


@dataclass(frozen=True)
class Device:
    backend: Backend
    is_filled: bool

    def call(self, queries: int = 233, keys: int = 203, batch: int = 1, group: int = 1, **sizes: Any) -> Call:
        heads = sizes.pop("key_heads", 1) * (compute_units(self.backend) if self.is_filled else 1)
        return make_call(
            self.backend, queries, keys, batch=batch, heads=group * heads, key_heads=heads, **sizes
        )


@pytest.fixture(params=["sparse", "filled"])
def device(request: pytest.FixtureRequest, backend: Backend, monkeypatch: pytest.MonkeyPatch) -> Device:
    """Only a call that fills the device gets the tall kernels."""
    if request.param == "filled":
        shrink(backend, monkeypatch)
    return Device(backend, request.param == "filled")


def parametrize(names: str, cases: Any, **options: Any) -> Callable[..., Any]:
    return pytest.mark.parametrize(names, cases, ids=lambda x: str(x).removeprefix("torch."), **options)


def on(names: str, cdna: list[tuple[Any, ...]], rdna: list[tuple[Any, ...]]) -> Callable[..., Any]:
    """Shares cases out between two emulated targets, and runs them all on a GPU."""
    targets = {"gfx942": cdna, "gfx1201": rdna, **dict.fromkeys(GPUS, cdna + rdna)}
    cases = [(target, *case) for target, own in targets.items() for case in own]
    return parametrize(f"backend,{names}", cases, indirect=["backend"])


on_both = parametrize("backend", ["gfx942", "gfx1201", *GPUS], indirect=True)
on_every_target = parametrize(
    "backend", ["gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1151", "gfx1201", *GPUS], indirect=True
)


def visible_in(call: Call, structure: str, seed: int = 0) -> Tensor:
    """[B, H, Sq, Sk], with other edges in each head."""
    batch, queries, heads, _ = call["q"].shape
    size = (batch, heads, queries, call["k"].size(1))
    return structured(structure, size, random.Random(f"{structure} {seed}")).to(call["q"].device)


def random_blocks(call: Call, block_size: tuple[int, int]) -> Call:
    batch, queries, heads, _ = call["q"].shape
    size = (batch, heads, *blocks_over(queries, call["k"].size(1), block_size))
    block_mask = torch.rand(size, device=call["q"].device) < 0.5
    block_mask[..., 0, 0], block_mask[..., -1, -1] = False, True
    return {"block_mask": block_mask, "block_size": block_size}


def check(call: Call, incoming: list[Tensor] | None = None, **fixed: Any) -> Results:
    """A mask among the `fixed` keywords gets no gradient, as in most models."""
    function, reference = partial(flash_attn, **fixed), partial(accuracy.attention, **fixed)
    return check_gradients(call, incoming, function=function, reference=reference)


def run(call: Call, incoming: list[Tensor], **fixed: Any) -> Results:
    return differentiate(partial(flash_attn, **fixed), call, incoming)


@parametrize("backend", ["gfx942", "gfx1201"], indirect=True)
@parametrize("size", [64, 128])
def test_only_the_filled_device_gets_the_tall_kernels(device: Device, size: int) -> None:
    call = device.call(size=size)
    kernels = kernels_of(run, call, incoming_for(call), mask=visible_in(call, "documents"))
    variants = [
        kernel[-2] for kernel in kernels if kernel.startswith(("AttentionForward", "AttentionBackward"))
    ]
    assert variants == (["3", "3", "2"] if device.is_filled else ["0", "1", "0"])
    assert sum("MaskMap" in kernel for kernel in kernels) == (2 if device.is_filled else 0)


@on(
    "structure,mask_dtype",
    [
        ("right-padding", BOOL),
        ("holes", F16),
        ("triangle", F32),
        ("documents", BOOL),
        ("all-false", F16),
        ("one-false", BOOL),
    ],
    [("left-padding", F32), ("padded-triangle", BOOL), ("band", F16), ("all-true", BOOL), ("one-true", F32)],
)
def test_structured_masks(device: Device, structure: str, mask_dtype: torch.dtype) -> None:
    call = device.call()
    check(call, incoming_for(call, with_lse=True), mask=in_type(visible_in(call, structure), mask_dtype))


@on_both
def test_a_later_run_of_tiles_may_hold_the_largest_scores(device: Device) -> None:
    call = device.call(keys=320)
    call["k"][:, 192:] *= 8
    check(call, mask=torch.arange(320, device=call["k"].device) // 64 != 2)


@on("option", [("softcap",)], [("mask",)])
def test_a_group_whose_heads_share_their_rules(device: Device, option: str) -> None:
    call = device.call(group=2, size=128)
    shared = {"softcap": 5.0, "mask": visible_in(call, "band")[:, :1]}
    check(call, causal=True, **{option: shared[option]})


@on_both
def test_a_block_mask_without_query_heads(device: Device) -> None:
    call = device.call(queries=1100, keys=256, group=0)
    results = run(
        call, incoming_for(call), block_mask=call["k"].new_ones(1100, 4, dtype=BOOL), block_size=(1, 64)
    )
    assert not results["k"].any()


@on("structure,mask_dtype", [("left-padding", BOOL)], [("holes", F16)])
def test_one_row_of_padding_for_each_sequence(
    device: Device, structure: str, mask_dtype: torch.dtype
) -> None:
    call = device.call(203, 270, batch=2)
    check(call, mask=in_type(visible_in(call, structure)[:, :1, :1], mask_dtype), causal=True)


@on("mask_dtype", [(F32,)], [(F16,)])
def test_a_row_of_only_the_lowest_number_sees_every_key(device: Device, mask_dtype: torch.dtype) -> None:
    call = device.call()
    visible = visible_in(call, "triangle")
    visible[:, :, :70] = False
    out = check(call, mask=in_type(visible, mask_dtype, torch.finfo(mask_dtype).min))["out"]
    assert out[:, :70].any(-1).all()


@on("dtype,size", [(BF16, 128), (F32, 64)], [(F16, 128), (BF16, 256)])
def test_other_types_and_head_sizes(device: Device, dtype: torch.dtype, size: int) -> None:
    call = device.call(dtype=dtype, size=size)
    check(call, mask=in_type(visible_in(call, "documents"), dtype), **random_blocks(call, (128, 64)))


@on("kind", [("mask",)], [("block_mask",)])
def test_heads_of_a_group_with_masks_of_their_own(device: Device, kind: str) -> None:
    call = device.call(201, 210, group=3)
    own = {"mask": visible_in(call, "documents")} if kind == "mask" else random_blocks(call, (64, 64))
    check(call, **own)


@on("lengths,top_left", [((210, 390), False)], [((390, 210), True)])
def test_causality_beside_a_mask(device: Device, lengths: tuple[int, int], top_left: bool) -> None:
    call = device.call(*lengths)
    check(call, mask=visible_in(call, "holes"), causal=True, causal_top_left=top_left)


@on_both
def test_a_bias_with_hidden_blocks_and_its_gradient(device: Device) -> None:
    call = device.call()
    visible = visible_in(call, "band")
    mask = in_type(visible, F16)
    mask[..., 100:140, 90:110] += device.backend.randn(40, 20, dtype=F16)
    assert not check(call | {"mask": mask})["mask"][~visible].any()


@on("mask_dtype", [(BOOL,)], [(F16,)])
def test_the_strides_of_a_mask_change_no_bit(device: Device, mask_dtype: torch.dtype) -> None:
    call = device.call(233, 208)
    mask, incoming = in_type(visible_in(call, "documents"), mask_dtype), incoming_for(call)
    expected = check(call, incoming, mask=mask)
    for other in (torch.cat([mask[..., :1], mask], -1)[..., 1:], mask.mT.contiguous().mT):
        assert_same_bits(run(call, incoming, mask=other), expected)


@on("kind", [("bool",), ("blocks",)], [("additive",)])
def test_nan_in_keys_that_no_query_sees_changes_no_bit(device: Device, kind: str) -> None:
    call = device.call(203, 270)
    # A whole block of keys, and parts of its neighbours.
    hidden, incoming = slice(50, 150), incoming_for(call, with_lse=True)
    if kind == "blocks":
        fixed = random_blocks(call, (64, 50))
        fixed["block_mask"][..., 1:3] = False
    else:
        visible = visible_in(call, "all-true")
        visible[..., hidden] = False
        fixed = {"mask": in_type(visible, BOOL if kind == "bool" else F32)}
    expected = check(call, incoming, **fixed)
    call["k"][:, hidden] = call["v"][:, hidden] = math.nan
    assert_same_bits(run(call, incoming, **fixed), expected)


@on("name", [("mask",)], [("block_mask",)])
def test_a_mask_changed_in_place_between_calls(device: Device, name: str) -> None:
    call = device.call()
    fixed = {"mask": visible_in(call, "triangle")} if name == "mask" else random_blocks(call, (64, 64))
    run(call, incoming_for(call), **fixed)
    # Through `data`, not even its version tells of the change.
    fixed[name].data.logical_not_()
    check(call, **fixed)


@on("block_size", [((64, 64),), ((37, 5),), ((2**40, 128),)], [((128, 128),), ((1, 100),)])
def test_block_masks(device: Device, block_size: tuple[int, int]) -> None:
    call = device.call(233, 270)
    check(call, incoming_for(call, with_lse=True), **random_blocks(call, block_size))


@on_both
def test_a_block_mask_beside_every_other_option(device: Device) -> None:
    call, backend = device.call(210, 270), device.backend
    heads = call["q"].size(2)
    call |= random_blocks(call, (64, 64))
    call |= {"seqlens_q": int32([201], backend), "seqlens_k": int32([255], backend), "window_left": 150}
    call |= {"alibi_slopes": backend.randn(heads).abs() / 8, "sinks": backend.randn(heads)}
    check(call | {"mask": backend.randn(210, 270), "causal": True, "softcap": 5.0, "dropout_p": 0.2})


@pytest.mark.exhaustive
@on_every_target
@parametrize("mask_dtype", [BOOL, "q's", F32])
@parametrize("structure", STRUCTURES)
def test_every_structure_in_every_type(device: Device, structure: str, mask_dtype: Any) -> None:
    pick = random.Random(f"{structure} {mask_dtype} {device}").choice
    dtype, size = pick([(F16, 64), (BF16, 128)])
    lengths = pick([(333, 333), (210, 390), (390, 257)])
    call = device.call(*lengths, **pick([{"batch": 2}, {"group": 2}]), dtype=dtype, size=size)
    mask = in_type(visible_in(call, structure, seed=1), dtype if mask_dtype == "q's" else mask_dtype)
    mask = mask[pick([(...,), (...,), (slice(1),), (slice(None), slice(1))])]
    check(call, incoming_for(call, with_lse=True), mask=mask, causal=pick([False, False, True]))


@pytest.mark.exhaustive
@on_every_target
@parametrize(
    "block_size", [(64, 64), (128, 128), (64, 192), (256, 64), (1, 64), (64, 1), (63, 65), (100, 2**31)]
)
@parametrize("causal", [False, True])
def test_every_block_size(device: Device, block_size: tuple[int, int], causal: bool) -> None:
    dtype, size = (BF16, 128) if causal else (F16, 64)
    call = device.call(333, 390, group=2, dtype=dtype, size=size) | {"causal": causal}
    blocks = random_blocks(call, block_size)
    blocks["block_mask"] = blocks["block_mask"].mT.contiguous().mT
    dense = as_dense(blocks["block_mask"], block_size, 333, 390)
    check_gradients(
        call, function=partial(flash_attn, **blocks), reference=partial(accuracy.attention, mask=dense)
    )
