"""One of the two ranks of test_diffusers.py."""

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


def check_gradients(mask=None):
    def own(x):
        return None if x is None else x.chunk(2, 1)[rank].detach().clone()

    *whole, grad_out = (torch.randn(2, 12, 2, 16, requires_grad=True) for _ in range(4))
    out = dispatch_attention_fn(*whole, mask, scale=0.7, backend="native")
    expected = out, *torch.autograd.grad(out, whole, grad_out)
    parts = [own(x).requires_grad_() for x in whole]
    out = attend(*parts, own(mask), scale=0.7)
    assert_all_near((out, *torch.autograd.grad(out, parts, own(grad_out))), list(map(own, expected)))


if __name__ == "__main__":
    rank = int(sys.argv[1])
    timeout = datetime.timedelta(seconds=500)
    dist.init_process_group("gloo", f"file://{sys.argv[2]}", timeout, world_size=2, rank=rank)
    torch.accelerator.device_count = lambda: 1  # diffusers divides by it
    torch.manual_seed(0)
    hipattn.register_diffusers()
    x = torch.ones(2, 6, 2, 16)
    with hipattn.testing.emulate("gfx942"):
        check_model(wan, ring_degree=2)
        config = check_model(flux, ring_degree=2)
        check_gradients()
        with pytest.raises(ValueError, match="attn_mask must be None with ring"):
            attend(x, x, x, torch.ones(2, 6, dtype=torch.bool))

        check_model(wan, ulysses_degree=2)
        config = check_model(flux, ulysses_degree=2)
        check_gradients()
        check_gradients(torch.rand(2, 12) < 0.7)
        with pytest.raises(ValueError, match="dropout_p must be 0"):
            attend(x, x, x, dropout_p=0.1)
        with pytest.raises(ValueError, match="attn_mask requires grad"):
            attend(x, x, x, torch.ones(2, 6, requires_grad=True))
    dist.destroy_process_group()
