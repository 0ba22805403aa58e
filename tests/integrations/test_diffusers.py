import pytest
import torch

import hipattn
from tests.integrations.diffusers_helpers import diffusers, flux, output_and_gradients, wan
from tests.integrations.model_helpers import (
    assert_all_near,
    assert_near,
    import_optional,
    on_kernels,
    profiled_ops,
)
from tests.integrations.ranks import run_ranks

dispatch = import_optional("diffusers.models.attention_dispatch")


@pytest.fixture(autouse=True)
def registered():
    hipattn.register_diffusers()
    with dispatch.attention_backend("native"):  # restores what a model's `set_attention_backend` may change
        yield


@on_kernels
@torch.no_grad()
def test_unet_matches_under_patch(backend):
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=16,
        attention_head_dim=2,
    ).to(backend.device)
    inputs = backend.randn(2, 4, 8, 8), 10, backend.randn(2, 7, 16)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = unet(*inputs).sample
        with hipattn.patch() as patch:
            assert_near(unet(*inputs).sample, expected)
    assert patch.report().taken == {"conv2d": 13, "scaled_dot_product_attention": 8}
    assert list(patch.report().left) == [("conv2d", "the kernel is not 1x1")]


@on_kernels
@pytest.mark.parametrize("make", [flux, wan])
def test_a_model_trains_as_with_the_native_backend(backend, make):
    model, inputs = make()
    model, inputs = model.to(backend.device), {name: x.to(backend.device) for name, x in inputs.items()}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = output_and_gradients(model, inputs)
        model.set_attention_backend("hipattn")
        with profiled_ops() as ops:
            assert_all_near(output_and_gradients(model, inputs), expected)
    assert ops.count("hipattn::_flash_attn_backward") >= 2
    assert "aten::scaled_dot_product_attention" not in ops


@torch.no_grad()
def test_a_model_compiles_whole():
    model, inputs = flux()
    expected = model(**inputs).sample
    model.set_attention_backend("hipattn")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_near(compiled(**inputs).sample, expected)
    with profiled_ops() as ops:
        compiled(**inputs)
    assert "hipattn::_flash_attn" in ops


@pytest.mark.parametrize(
    ("key_heads", "options"),
    [
        (4, {"is_causal": True, "scale": 0.7}),
        (2, {"enable_gqa": True}),
        (4, {"attn_mask": torch.arange(9) < torch.tensor([[4], [8]])}),
        (4, {"attn_mask": torch.linspace(-3, 3, 5 * 9).view(5, 9)}),
        (4, {"attn_mask": torch.linspace(-3, 3, 2 * 4 * 9).view(2, 4, 1, 9)}),
    ],
)
def test_options_mean_what_they_do_in_the_native_backend(key_heads, options):
    q, (k, v) = torch.randn(2, 5, 4, 16), torch.randn(2, 2, 9, key_heads, 16)
    expected = dispatch.dispatch_attention_fn(q, k, v, **options)
    with dispatch.attention_backend("hipattn"):
        assert_near(dispatch.dispatch_attention_fn(q, k, v, **options), expected)


@pytest.mark.parametrize(("query_batch", "key_batch"), [(2, 1), (1, 2)])
def test_a_batch_of_one_broadcasts(query_batch, key_batch):
    q, (k, v) = torch.randn(query_batch, 5, 4, 16), torch.randn(2, key_batch, 9, 4, 16)
    mask = torch.arange(9) < 4 + torch.arange(query_batch)[:, None]
    expected = dispatch.dispatch_attention_fn(q, k, v, mask)
    assert_near(dispatch.dispatch_attention_fn(q, k, v, mask, backend="hipattn"), expected)


def test_diffusers_checks_find_no_argument_to_drop(monkeypatch):
    warnings = []
    monkeypatch.setattr(dispatch._AttentionBackendRegistry, "_checks_enabled", True)
    monkeypatch.setattr(dispatch.logger, "warning", warnings.append)
    dispatch.dispatch_attention_fn(*torch.ones(3, 1, 2, 1, 16), backend="hipattn")
    assert not warnings


def test_lse_is_in_the_layout_of_the_queries():
    q, k, v = torch.randn(3, 2, 5, 4, 16)
    _, lse = dispatch.dispatch_attention_fn(q, k, v, attention_kwargs={"return_lse": True}, backend="hipattn")
    assert_near(lse, (torch.einsum("bshd,bnhd->bshn", q, k) / 4).logsumexp(-1))


@pytest.mark.emulated
def test_context_parallelism_on_gloo_ranks(tmp_path):
    """Three, since a ring of two is the same in both directions."""
    assert run_ranks("diffusers_rank", 3, tmp_path / "store") == [0, 0, 0]
