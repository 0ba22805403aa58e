"""One rank of test_diffusers.py."""

import datetime
import sys

import pytest
import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig
from diffusers.models.attention_dispatch import dispatch_attention_fn

import hipattn
from tests.integrations.diffusers_helpers import flux, wan
from tests.integrations.model_helpers import assert_all_near, assert_near, profiled_ops


def check_model(make, **degrees):
    model, inputs = make()
    with torch.no_grad():
        expected = model(**inputs).sample
        model.set_attention_backend("hipattn")
        model.enable_parallelism(config=ContextParallelConfig(**degrees))
        with profiled_ops() as ops:
            assert_near(model(**inputs, return_dict=False)[0], expected)
    assert "hipattn::_flash_attn" in ops
    return model._parallel_config


def attend(*arguments, **options):
    return dispatch_attention_fn(*arguments, backend="hipattn", parallel_config=config, **options)


def check_gradients(batch, mask=None, is_shared=False):
    def own(x):
        return None if x is None else x.chunk(ranks, 1)[rank].detach().clone()

    *whole, grad_out = (torch.randn(batch, 12, 6, 16, requires_grad=True) for _ in range(4))
    out = dispatch_attention_fn(*whole, mask, scale=0.7, backend="native")
    expected = out, *torch.autograd.grad(out, whole, grad_out)
    parts = [own(x).requires_grad_() for x in whole]
    out, lse = attend(
        *parts, mask if is_shared else own(mask), scale=0.7, attention_kwargs={"return_lse": True}
    )
    assert_all_near((out, *torch.autograd.grad(out, parts, own(grad_out))), list(map(own, expected)))
    if mask is None:
        assert_near(lse, own((0.7 * torch.einsum("bshd,bnhd->bshn", *whole[:2])).logsumexp(-1)))


if __name__ == "__main__":
    rank, ranks = map(int, sys.argv[1:3])
    timeout = datetime.timedelta(seconds=500)
    dist.init_process_group("gloo", f"file://{sys.argv[3]}", timeout, world_size=ranks, rank=rank)
    torch.accelerator.device_count = lambda: 1  # diffusers divides by it
    torch.manual_seed(0)
    hipattn.register_diffusers()
    x = torch.ones(2, 4, 5, 16)
    with hipattn.testing.emulate("gfx942"):
        for kind in ("ring", "ulysses"):
            degree = {f"{kind}_degree": ranks}
            check_model(wan, **degree)
            config = check_model(flux, **degree)
            check_gradients(1)
            check_gradients(2, torch.rand(2, 12) < 0.7)
            check_gradients(2, torch.rand(2, 12) < 0.7, is_shared=True)
            with pytest.raises(ValueError, match="is_causal must be False"):
                attend(x, x, x, is_causal=True)
        with pytest.raises(ValueError, match="must divide the 5 heads"):
            attend(x, x, x)

        for kind in ("ulysses", "ring"):
            config = check_model(flux, **{f"{kind}_degree": ranks, f"{kind}_anything": True})
            uneven = torch.randn(3, 2, 13, 6, 16)
            expected = dispatch_attention_fn(*uneven, backend="native").tensor_split(ranks, 1)[rank]
            assert_near(attend(*uneven.tensor_split(ranks, 2)[rank]), expected)
            if kind == "ulysses":
                mask = (torch.arange(13) % 3 > 0).expand(2, 13)
                expected = dispatch_attention_fn(*uneven, mask, backend="native").tensor_split(ranks, 1)[rank]
                for given in (mask, mask.tensor_split(ranks, 1)[rank]):
                    assert_near(attend(*uneven.tensor_split(ranks, 2)[rank], given), expected)
                with pytest.raises(ValueError, match="must divide the 2 key heads"):
                    attend(uneven[0], *uneven[1:, :, :, :2])
        with pytest.raises(ValueError, match="attn_mask must be None"):
            attend(x, x, x, torch.ones(2, 4))
    dist.destroy_process_group()
