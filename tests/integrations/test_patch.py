"""`hipattn.patch()`: which calls it takes, its report, and what it leaves alone."""

import math
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn import attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor

import hipattn
from tests.integrations.model_helpers import (
    assert_all_near,
    assert_near,
    emulated,
    on_kernels,
    output_and_gradients,
    profiled_ops,
    runs_our_attention,
)
from tests.integrations.patch_helpers import (
    SDPA,
    attend,
    block_and_input,
    exact_convolutions,
    in_math_context,
)

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


@pytest.mark.core
@on_kernels
def test_training_matches_torch_and_is_reported(backend):
    block, x = block_and_input(backend)
    with exact_convolutions():
        expected = output_and_gradients(block, x)
        with hipattn.patch() as patch, profiled_ops() as ops:
            actual = output_and_gradients(block, x)
    assert_all_near(actual, expected)
    for op in ("_flash_attn", "_flash_attn_backward", "_conv1x1", "_conv1x1_backward"):
        assert f"hipattn::{op}" in ops
    report = patch.report()
    assert report.taken == {"conv2d": 1, SDPA: 1}
    assert report.left == {("conv2d", "the kernel is not 1x1"): 1}
    assert "1 left   conv2d: the kernel is not 1x1" in str(report)


@emulated
def test_patches_overlap_and_are_undone(backend):
    x = backend.randn(1, 1, 4, 16)
    first = hipattn.patch().enable().enable()
    with pytest.raises(ZeroDivisionError), hipattn.patch() as second:
        attend(x)
        first.disable()
        assert runs_our_attention(attend, x)
        raise ZeroDivisionError
    first.disable()
    assert (first.report().taken, second.report().taken) == ({SDPA: 1}, {SDPA: 2})
    assert not runs_our_attention(attend, x)


def test_other_threads_are_reached_and_cpu_tensors_are_left():
    x = torch.randn(1, 1, 4, 16)
    with hipattn.patch() as patch:
        thread = threading.Thread(target=attend, args=(x,))
        thread.start()
        thread.join()
    assert patch.report() == hipattn.PatchReport({}, {(SDPA, "the tensors are not on a GPU"): 1})


def with_tangent(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(F.conv2d(forward_ad.make_dual(x, x), x[..., :1, :1])).tangent


LEFT = {
    "sdpa_kernel": in_math_context,
    "head size": lambda x: attend(x.repeat(1, 1, 1, 33)),
    "type": lambda x: attend(x.double()),
    "torch.func": lambda x: torch.func.grad(lambda x: F.conv2d(x, x[..., :1, :1]).sum())(x),
    "forward-mode": with_tangent,
    "not a plain tensor": lambda x: attend(TwoTensor(x, x)).a,
    "nested": lambda x: attend(torch.nested.nested_tensor([x[0], x[0]]))[0],
    "empty": lambda x: attend(x[:0]),
    "limits": lambda x: F.scaled_dot_product_attention(x, x, x, scale=math.inf).isnan(),
    "rules of its own": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=1.0),
    "not 1x1": lambda x: F.conv2d(x, x[..., :1, :3]),
    "groups": lambda x: F.conv2d(x, x[0, :, None, :1, :1], groups=2),
    "padding": lambda x: F.conv2d(x, x[..., :1, :1], padding=(0, 1)),
}


@emulated
@pytest.mark.parametrize("reason", LEFT)
def test_calls_left_to_torch(backend, reason):
    x = backend.randn(1, 2, 4, 16)
    expected = LEFT[reason](x)
    with hipattn.patch() as patch:
        assert torch.equal(LEFT[reason](x), expected)
    assert not patch.report().taken
    assert any(reason in given for _, given in patch.report().left)


@emulated
def test_causal_bias(backend):
    q, k = backend.randn(1, 2, 3, 16), backend.randn(1, 2, 7, 16)
    expected = F.scaled_dot_product_attention(q, k, k, torch.ones(3, 7).tril(4).bool())
    with hipattn.patch() as patch:
        assert_near(F.scaled_dot_product_attention(q, k, k, causal_lower_right(3, 7)), expected)
    assert patch.report().taken == {SDPA: 1}


@emulated
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_every_way_to_call_torchs_functions_is_reached(backend):
    block, x = block_and_input(backend)
    saved, expected = F.scaled_dot_product_attention, block(x)
    with hipattn.patch():
        programs = torch.jit.script(block), torch.jit.trace(block, x, check_trace=False)
    for program in programs:
        assert "hipattn::" not in str(program.inlined_graph)
        assert_near(program(x), expected)
    with hipattn.patch() as patch:
        assert_near(programs[0](x), expected)
    assert patch.report().taken == {"conv2d": 1, SDPA: 1}
    with hipattn.patch() as patch, torch.inference_mode():
        saved(x, x, x)
        torch.conv2d(x, block.qkv.weight)
    assert patch.report().taken == {"conv2d": 1, SDPA: 1}


FUSED = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


@on_kernels
@pytest.mark.parametrize(
    "allowed, is_taken",
    [
        ([*FUSED, SDPBackend.MATH], True),
        ([SDPBackend.MATH, *FUSED[::-1]], True),
        (FUSED, True),
        ([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH], False),
        ([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH], False),
    ],
)
def test_sdpa_kernel_that_only_sets_an_order(backend, allowed, is_taken):
    x = backend.randn(2, 4, 2, 16).transpose(1, 2)
    with sdpa_kernel(allowed, set_priority=True):
        expected = attend(x)
        with hipattn.patch() as patch:
            out = attend(x)
    assert_near(out, expected)
    assert out.stride() == expected.stride()
    assert bool(patch.report().taken) == is_taken


@on_kernels
@pytest.mark.skipif(not hasattr(attention, "restore_flash_attention_impl"), reason="needs a newer torch")
def test_as_torchs_flash_attention_implementation(backend):
    x = backend.randn(1, 2, 4, 16, dtype=torch.float16)
    expected = attend(x)
    attention.activate_flash_attention_impl("hipattn")
    try:
        with hipattn.patch():
            pass
        assert attention.current_flash_attention_impl() == "hipattn"
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION), profiled_ops() as ops:
            assert_near(attend(x), expected, tolerance=2**-9)
            F.conv2d(x, x[..., :1, :1])
        assert "hipattn::_flash_attn" in ops and "hipattn::_conv1x1" not in ops
        assert not runs_our_attention(in_math_context, x)
    finally:
        attention.restore_flash_attention_impl()
    assert not runs_our_attention(attend, x)


@emulated
def test_torchs_names_and_settings_are_left_alone(backend):
    def state():
        modules = F, torch.backends.mha, torch.utils.checkpoint
        return [dict(vars(each)) for each in modules], torch._C._len_torch_function_stack()

    before = state()
    try:
        with hipattn.patch():
            assert state() == before
            torch.backends.mha.set_fastpath_enabled(False)
        assert not torch.backends.mha.get_fastpath_enabled()
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


@emulated
def test_another_librarys_wrapper_mode_and_subclass_see_torchs_function(backend, monkeypatch):
    original, seen = F.scaled_dot_product_attention, []

    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    def wrapper(*args):
        seen.append(wrapper)
        return original(*args)

    x = backend.randn(1, 1, 4, 16).as_subclass(Subclass)
    with hipattn.patch() as patch, Mode():
        monkeypatch.setattr(F, SDPA, wrapper)
        assert type(attend(x)) is Subclass
    assert seen[:3] == [wrapper, original, original]
    assert patch.report().taken == {SDPA: 1}
    assert F.scaled_dot_product_attention is wrapper


@on_kernels
@pytest.mark.parametrize("key", ["{device}", "Autograd{device}", "CompositeImplicitAutograd"])
def test_another_librarys_kernel_comes_first(backend, key):
    x = backend.randn(1, 1, 4, 16)
    with hipattn.patch(), torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's, about the composite
        library.impl(SDPA, lambda q, *_: q + 1, key.format(device=backend.device.type.upper()))
        assert torch.equal(attend(x), x + 1)
    with hipattn.patch():
        assert runs_our_attention(attend, x)


BEFORE_THE_IMPORT = """
import torch, torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

library = torch.library.Library("aten", "IMPL")
library.impl("conv2d", lambda x, *_: x + 1, "CompositeImplicitAutograd")
x = torch.randn(1, 1, 4, 16, requires_grad=True)
out = checkpoint(F.scaled_dot_product_attention, x, x, x, None, 0.5, use_reentrant=True)

import hipattn

with hipattn.testing.emulate("gfx942"), hipattn.patch() as patch:
    assert torch.equal(F.conv2d(x, x[..., :1, :1]), x + 1)
    out.sum().backward()
assert not patch.report().taken and patch.report().left
"""


def test_a_kernel_and_a_checkpoint_from_before_the_import():
    subprocess.run([sys.executable, "-c", BEFORE_THE_IMPORT], check=True)


@on_kernels
def test_switching_while_other_threads_call(backend):
    x, done = backend.randn(1, 2, 4, 16), threading.Event()
    expected = attend(x)

    def switch():
        while not done.is_set():
            with hipattn.patch():
                pass

    def call(_):
        with hipattn.testing.emulate("gfx942"):
            for _ in range(50):
                assert_near(attend(x), expected)

    with ThreadPoolExecutor(4) as pool:
        switching = [pool.submit(switch) for _ in range(2)]
        try:
            list(pool.map(call, range(2)))
        finally:
            done.set()
    assert [each.exception() for each in switching] == [None, None]
    assert not runs_our_attention(attend, x)
