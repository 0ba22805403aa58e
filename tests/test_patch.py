"""`hipattn.patch()`, with torch's own modules."""

import threading

import pytest
import torch
import torch.nn.functional as F
from model_helpers import (
    assert_all_near,
    assert_near,
    emulated,
    on_kernels,
    output_and_gradients,
    profiled_ops,
    runs_our_attention,
)
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as imported_early
from torch.utils.checkpoint import checkpoint

import hipattn

SDPA = "scaled_dot_product_attention"


@pytest.fixture(autouse=True)
def _exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.qkv, self.mix, self.dropout = nn.Conv2d(8, 48, 1), nn.Conv2d(16, 8, 3), dropout

    def forward(self, x):
        q, k, v = self.qkv(x).view(x.size(0), 3, 1, 16, -1).mT.contiguous().unbind(1)
        out = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout)
        return self.mix(out.mT.reshape(x.size(0), 16, x.size(2), x.size(3)))


def block_and_input(backend, **options):
    return Block(**options).to(backend.device), backend.randn(2, 8, 4, 5)


def attend(x):
    return F.scaled_dot_product_attention(x, x, x)


@on_kernels
def test_training_matches_torch_and_is_reported(backend):
    block, x = block_and_input(backend)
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
    before = dict(vars(F)), imported_early
    first = hipattn.patch().enable().enable()
    with pytest.raises(ZeroDivisionError), hipattn.patch() as second:
        attend(x)
        first.disable()
        kept = F.scaled_dot_product_attention
        assert runs_our_attention(imported_early, x, x, x)
        raise ZeroDivisionError
    first.disable()
    assert (first.report().taken, second.report().taken) == ({SDPA: 1}, {SDPA: 2})
    assert (vars(F), imported_early) == before
    assert torch.backends.mha.get_fastpath_enabled()
    assert not runs_our_attention(kept, x, x, x)


def test_other_threads_are_reached_and_cpu_tensors_are_left():
    x = torch.randn(1, 1, 4, 16)
    with hipattn.patch() as patch:
        thread = threading.Thread(target=attend, args=(x,))
        thread.start()
        thread.join()
    assert patch.report() == hipattn.PatchReport({}, {(SDPA, "the tensors are not on a GPU"): 1})


def in_math_context(x):
    with sdpa_kernel(SDPBackend.MATH):
        return attend(x)


def nested(x):
    packed = torch.nested.nested_tensor([x[0].transpose(0, 1)] * 2, layout=torch.jagged).transpose(1, 2)
    return in_math_context(packed).values()


LEFT = {
    "sdpa_kernel": in_math_context,
    "head size": lambda x: attend(x.repeat(1, 1, 1, 33)),
    "type": lambda x: attend(x.double()),
    "torch.func": lambda x: torch.func.grad(lambda x: F.conv2d(x, x[..., :1, :1]).sum())(x),
    "not a plain tensor": nested,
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
def test_causal_bias_is_taken_or_left_whole(backend, fresh_compiler):
    q, k = backend.randn(1, 2, 3, 16), backend.randn(1, 2, 7, 16)
    expected = F.scaled_dot_product_attention(q, k, k, torch.ones(3, 7).tril(4).bool())

    def run(q, k, bias):
        return F.scaled_dot_product_attention(q, k, k, bias)

    bias = causal_lower_right(3, 7)
    with hipattn.patch() as patch:
        assert_near(run(q.double(), k.double(), bias), expected)  # torch compares its functions by identity
        assert_near(run(q, k, bias), expected)
        assert_near(torch.compile(run, fullgraph=True, backend="aot_eager")(q, k, bias), expected)
    assert patch.report().taken == {SDPA: 2}
    assert list(patch.report().left) == [(SDPA, "the type is not float16, bfloat16 or float32")]


def test_patch_that_ends_during_a_call_on_a_subclass():
    class Ending(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            patch.disable()

    patch = hipattn.patch().enable()
    attend(torch.ones(1, 1, 1, 1).as_subclass(Ending))
    assert F.conv2d is torch.conv2d


IMAGES = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "tokens": lambda x: x.new_empty_strided((1, 8, 4, 5), (8, 1, 40, 8)).copy_(x[:1]),
    "transposed": lambda x: x.contiguous(memory_format=torch.channels_last).mT,
    "unbatched": lambda x: x[0],
}


@on_kernels
@pytest.mark.parametrize("image", IMAGES)
def test_convolution_has_torchs_strides(backend, image):
    x = IMAGES[image](backend.randn(2, 8, 4, 5))
    for options in ({}, {"stride": (2, 1), "dilation": 2}, {"padding": "same"}, {"padding": "valid"}):
        for layout in (torch.contiguous_format, torch.channels_last):
            conv = nn.Conv2d(8, 6, 1, **options).to(backend.device, memory_format=layout)
            expected = conv(x)
            with hipattn.patch() as patch:
                out = conv(x)
            assert patch.report().taken == {"conv2d": 1}
            assert_near(out, expected)
            assert out.squeeze().stride() == expected.squeeze().stride()


def encoder(backend):
    layer = nn.TransformerEncoderLayer(32, 2, 16, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 1).to(backend.device), backend.randn(2, 9, 32)


@on_kernels
def test_transformer_encoder(backend):
    model, x = encoder(backend)
    padding = torch.arange(9, device=x.device) >= torch.tensor([[9], [5]], device=x.device)
    expected = output_and_gradients(model, x, src_key_padding_mask=padding)
    with hipattn.patch() as patch:
        assert_all_near(output_and_gradients(model, x, src_key_padding_mask=padding), expected)
        with torch.inference_mode():  # where torch has its fast path
            assert_near(model.eval()(x, src_key_padding_mask=padding), expected[0])
    assert patch.report() == hipattn.PatchReport({SDPA: 2}, {})


@emulated
def test_attention_weights_are_left_to_torch(backend):
    attention, x = nn.MultiheadAttention(32, 2), backend.randn(9, 2, 32)
    with hipattn.patch() as patch:
        out, weights = attention(x, x, x)
        assert_near(attention(x, x, x, need_weights=False)[0], out)
    assert weights.shape == (2, 9, 9)
    assert patch.report().taken == {SDPA: 1}
    assert ["need_weights" in reason for _, reason in patch.report().left] == [True]


@on_kernels
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_recomputes_with_hipattn_after_the_patch(backend, reentrant):
    block, x = block_and_input(backend, dropout=0.25)
    gradients = []
    for run in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        leaf = x.clone().requires_grad_()
        torch.manual_seed(1)
        with hipattn.patch():
            out = run(leaf)
        out.sum().backward()
        gradients.append(leaf.grad)
    assert_near(*gradients, tolerance=1e-6)
    assert F.conv2d is torch.conv2d


@on_kernels
def test_compiled_training_follows_the_switch(backend, fresh_compiler):
    block, x = block_and_input(backend)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    expected = output_and_gradients(compiled, x)
    with hipattn.patch() as patch, profiled_ops() as ops:
        assert_all_near(output_and_gradients(compiled, x), expected)
    assert {"hipattn::_flash_attn_backward", "hipattn::_conv1x1_backward"} <= set(ops)
    assert patch.report().taken == {"conv2d": 1, SDPA: 1}
    with torch.compiler.set_stance("fail_on_recompile"):
        assert not runs_our_attention(compiled, x.requires_grad_())
        with hipattn.patch():
            assert runs_our_attention(compiled, x)


@on_kernels
def test_compiled_encoder_follows_the_switch_with_torchs_caches_on(backend):
    model, x = encoder(backend)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: model.layers[0].self_attn(x, x, x, need_weights=False)[0],
        fullgraph=True,
        backend="inductor" if backend.is_gpu else "aot_eager",
    )
    with torch.no_grad():
        model.eval()
        expected = compiled(x)
        with hipattn.patch() as patch:
            assert_near(compiled(x), expected)
            assert runs_our_attention(compiled, x)
        assert not runs_our_attention(compiled, x)
    assert patch.report().taken == {SDPA: 1}


def test_compiled_cpu_calls_follow_emulate(fresh_compiler):
    compiled, x = torch.compile(attend, fullgraph=True, backend="eager"), torch.randn(1, 1, 4, 16)
    with hipattn.patch():
        assert not runs_our_attention(compiled, x)
        with hipattn.testing.emulate("gfx942"):
            assert runs_our_attention(compiled, x)
            assert not runs_our_attention(torch.compile(in_math_context, fullgraph=True, backend="eager"), x)
        assert not runs_our_attention(compiled, x)


@emulated
def test_patch_inside_a_compiled_function(backend, fresh_compiler):
    @torch.compile(fullgraph=True, backend="eager")
    def both(x):
        with hipattn.patch():
            ours = attend(x)
        return ours, attend(x)

    x = backend.randn(1, 1, 4, 16)
    assert_near(*both(x))
    with profiled_ops() as ops:
        both(x)
    assert (ops.count("hipattn::_flash_attn"), ops.count(f"aten::{SDPA}")) == (1, 1)
    assert not runs_our_attention(attend, x)


@emulated
def test_patch_around_a_graph_break(backend, fresh_compiler):
    def breaking(x):
        torch._dynamo.graph_break()
        return attend(x).sin()

    @torch.compile(backend="eager")
    def run(x):
        with hipattn.patch() as patch:
            return checkpoint(breaking, x, use_reentrant=False), patch

    x = backend.randn(1, 1, 4, 16).requires_grad_()
    out, patch = run(x)
    assert patch.report().taken == {SDPA: 1}
    assert_all_near(*(torch.autograd.grad(each.sum(), x) for each in (out, breaking(x))))
    assert F.conv2d is torch.conv2d


@emulated
def test_enable_and_disable_inside_a_compiled_function(backend, fresh_compiler):
    @torch.compile(backend="eager")
    def run(x):
        patch = hipattn.patch().enable()
        out = attend(x)
        patch.disable()
        return out

    x = backend.randn(1, 1, 4, 16)
    assert runs_our_attention(run, x)
    assert not runs_our_attention(attend, x)


@emulated
def test_compiled_checkpoint(backend, fresh_compiler):
    block, x = block_and_input(backend)
    compiled = torch.compile(
        lambda x: checkpoint(block, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    expected = torch.autograd.grad(block(x.requires_grad_()).sum(), x)
    with hipattn.patch():
        out = compiled(x)
    with profiled_ops() as ops:
        assert_all_near(torch.autograd.grad(out.sum(), x), expected)
    assert "hipattn::_flash_attn_backward" in ops


@emulated
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_gets_torchs_functions(backend):
    for model, x in (block_and_input(backend), encoder(backend)):
        with hipattn.patch():
            scripted = torch.jit.script(model)
        assert_near(scripted(x), model(x))
