"""`hipattn.patch()` with torch.compile and torch.export."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import hipattn
from tests.contracts.helpers import Model, our_ops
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
    encoder,
    exact_convolutions,
    in_math_context,
)


@pytest.fixture(autouse=True)
def _exact_convolutions():
    with exact_convolutions():
        yield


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
@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_patch_inside_a_compiled_function(backend, compiler, fresh_compiler):
    @torch.compile(fullgraph=True, backend=compiler)
    def both(x):
        with hipattn.patch():
            ours = attend(x)
        return ours, attend(x + 0)

    x = backend.randn(1, 1, 4, 16)
    assert_near(*both(x))
    with profiled_ops() as ops:
        both(x)
    assert ops.count("hipattn::_flash_attn") == 1
    assert sum(op.startswith("aten::_scaled_dot_product_flash") for op in ops) == 1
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
    assert not runs_our_attention(attend, x)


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


@on_kernels
@pytest.mark.parametrize(
    "options", [{"norm_first": False}, {"norm_first": True, "activation": "gelu"}], ids=str
)
@torch.inference_mode()
def test_compiled_fast_path_follows_the_switch(backend, options, fresh_compiler):
    model, x = encoder(backend, **options)
    padding = torch.arange(9, device=x.device) >= torch.tensor([[9], [5]], device=x.device)
    compiled = torch.compile(model.eval(), fullgraph=True, backend="aot_eager")
    expected = compiled(x, src_key_padding_mask=padding)
    with hipattn.patch() as patch:
        assert_near(compiled(x, src_key_padding_mask=padding), expected)
        assert runs_our_attention(compiled, x, src_key_padding_mask=padding)
    assert not runs_our_attention(compiled, x, src_key_padding_mask=padding)
    assert patch.report() == hipattn.PatchReport({SDPA: 1}, {})


@on_kernels
@pytest.mark.parametrize("in_checkpoint", [False, True])
def test_disk_caches_keep_on_and_off_apart(backend, in_checkpoint):
    def function(*qkv):
        if in_checkpoint:
            return checkpoint(F.scaled_dot_product_attention, *qkv, use_reentrant=False)
        return F.scaled_dot_product_attention(*qkv)

    qkv = [backend.randn(1, 1, 4, 16).requires_grad_() for _ in range(3)]
    for is_on in (True, False, True):
        torch.compiler.reset()
        patch = hipattn.patch().enable() if is_on else hipattn.patch()
        try:
            compiled = torch.compile(function, fullgraph=True)
            compiled(*qkv).backward(qkv[0])
            assert runs_our_attention(compiled, *qkv) == is_on
        finally:
            patch.disable()


@emulated
@pytest.mark.parametrize("is_on", [False, True])
def test_another_thread_switches_during_compilation(backend, is_on, fresh_compiler):
    patch, x = hipattn.patch(), backend.randn(1, 1, 4, 16)
    before, during = (patch.enable, patch.disable) if is_on else (patch.disable, patch.enable)

    def compiler(graph, inputs):
        thread = threading.Thread(target=during)
        thread.start()
        thread.join()
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(attend, fullgraph=True, backend=compiler)
    try:
        before()
        compiled(x)
        before()
        with torch.compiler.set_stance("fail_on_recompile"):
            assert runs_our_attention(compiled, x) == is_on
    finally:
        patch.disable()


@on_kernels
def test_kernel_path_outside_and_inside_a_compiled_function(backend, fresh_compiler):
    def forced(x):
        with hipattn.kernel_path("matrix"), hipattn.kernel_path("scalar"):
            return attend(x)

    x = backend.randn(1, 1, 4, 16, dtype=torch.float16)
    plain, inside = (torch.compile(each, fullgraph=True, backend="aot_eager") for each in (attend, forced))
    with hipattn.patch():
        assert hipattn.explain(plain, x).path == "matrix"
        assert [hipattn.explain(each, x).path for each in (forced, inside)] == ["scalar"] * 2
        with hipattn.kernel_path("scalar"):
            assert hipattn.explain(plain, x).path == "scalar"


@on_kernels
@pytest.mark.parametrize("strict", [False, True])
def test_export_under_autocast_with_a_dynamic_batch(backend, strict, fresh_compiler):
    class Model(torch.nn.Module):
        def forward(self, x, weight):
            with torch.autocast(x.device.type, torch.float16):
                return attend(F.conv2d(x, weight)[:, 0]), F.conv2d(x, weight, padding=1)

    x = backend.randn(3, 8, 4, 16).contiguous(memory_format=torch.channels_last)
    weight, dynamic = backend.randn(8, 8, 1, 1) / 8, ({0: torch.export.Dim("batch", min=2, max=64)}, None)
    with hipattn.patch() as patch:
        program = torch.export.export(Model(), (x, weight), dynamic_shapes=dynamic, strict=strict)
    assert patch.report() == hipattn.PatchReport({"conv2d": 1, SDPA: 1}, {("conv2d", "it has padding"): 1})
    with profiled_ops() as ops:
        outputs = program.module()(x[:2], weight)
    assert {"hipattn::_flash_attn", "hipattn::_conv1x1"} <= set(ops)
    for out, expected in zip(outputs, Model()(x[:2], weight), strict=True):
        assert out.dtype == expected.dtype
        assert_near(out, expected, tolerance=2**-8)


@emulated
@pytest.mark.parametrize("strict", [False, True])
def test_export_under_patch(backend, strict, fresh_compiler):
    model = Model(lambda *args: F.conv2d(*args), lambda *a, **k: F.scaled_dot_product_attention(*a, **k))
    x = backend.randn(2, 8, 2, 5)
    with hipattn.patch():
        program = torch.export.export(model, (x,), strict=strict)
    assert len(our_ops(program)) == 2
    assert_near(program.module()(x), model(x))
