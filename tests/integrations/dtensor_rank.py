"""One of the two ranks of test_dtensor.py."""

import datetime
import sys
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.debug import CommDebugMode

import hipattn

WHOLE = Replicate()


def check(function, shapes, placements, out_placement, grad_placements=None):
    """With `out_placement`, neither pass may communicate."""
    whole = [torch.randn(shape, requires_grad=True) for shape in shapes]
    expected = function(*whole)
    grad_out = torch.randn_like(expected)
    sharded = [distribute_tensor(x, mesh, [place]) for x, place in zip(whole, placements, strict=True)]
    sharded_grad_out = distribute_tensor(grad_out, mesh, [out_placement or WHOLE])
    with CommDebugMode() as traffic:
        out = function(*sharded)
        grads = torch.autograd.grad(out, sharded, sharded_grad_out)
    if out_placement:
        assert out.placements == (out_placement,)
        assert [grad.placements[0] for grad in grads] == (grad_placements or placements)
        assert traffic.get_total_counts() == 0
    torch.testing.assert_close(out.full_tensor(), expected)
    torch.testing.assert_close(
        [grad.full_tensor() for grad in grads],
        torch.autograd.grad(expected, whole, grad_out),
        rtol=1e-5,
        atol=1e-5,
    )
    with torch.no_grad():
        torch.testing.assert_close(function(*sharded).full_tensor(), expected)


def with_sinks(q, k, v, sinks):
    return hipattn.flash_attn_func(q, k, v, causal=True, sinks=sinks)


def with_blocks(block_mask: torch.Tensor, placement: Placement, *qkv: torch.Tensor) -> torch.Tensor:
    if isinstance(qkv[0], DTensor):
        block_mask = distribute_tensor(block_mask, mesh, [placement], src_data_rank=None)
    return hipattn.flash_attn_func(*qkv, block_mask=block_mask, block_size=(2, 3))


def check_all():
    sdpa = partial(hipattn.scaled_dot_product_attention, enable_gqa=True)
    batch, heads = Shard(0), Shard(1)
    q, kv = (3, 4, 5, 16), (3, 2, 7, 16)
    check(sdpa, [q, kv, kv, (5, 7)], [batch] * 3 + [WHOLE], batch, [batch] * 3 + [Partial()])
    check(sdpa, [q, kv, kv, (4, 5, 7)], [heads] * 3 + [Shard(0)], heads)
    check(sdpa, [q, *[(3, 1, 7, 16)] * 2], [heads, WHOLE, WHOLE], heads, [heads, Partial(), Partial()])
    check(with_sinks, [(2, 5, 4, 16), *[(2, 7, 2, 16)] * 2, (4,)], [Shard(2)] * 3 + [Shard(0)], Shard(2))
    for size, of_mask, of_qkv in (
        ((2, 1, 3, 3), batch, batch),
        ((4, 3, 3), Shard(0), Shard(2)),
        ((3, 3), WHOLE, batch),
    ):
        attend = partial(with_blocks, torch.rand(size) < 0.6, of_mask)
        check(attend, [(2, 5, 4, 16), *[(2, 7, 2, 16)] * 2], [of_qkv] * 3, of_qkv)
    check(
        hipattn.conv1x1,
        [(3, 4, 2, 5), (6, 4), (6,)],
        [batch, WHOLE, WHOLE],
        batch,
        [batch, Partial(), Partial()],
    )
    # A group of heads that would straddle the ranks, and a sharded length, are redistributed.
    check(sdpa, [(1, 6, 5, 16), *[(1, 3, 7, 16)] * 2], [heads] * 3, None)
    check(sdpa, [q, kv, kv], [Shard(2)] * 3, None)


store = dist.FileStore(sys.argv[3], 2)
dist.init_process_group(
    "gloo", store=store, rank=int(sys.argv[1]), world_size=2, timeout=datetime.timedelta(minutes=5)
)
mesh = init_device_mesh("cpu", (2,))
if dist.get_rank() == 0:  # The first call loads the sharding rules. On this rank, autograd does not see it.
    with torch.inference_mode():
        x = DTensor.from_local(torch.ones(1, 5, 2, 16), mesh, [Shard(0)])
        assert hipattn.flash_attn_func(x, x, x).placements == (Shard(0),)
torch.manual_seed(0)
check_all()
with hipattn.testing.emulate("gfx942"):
    check_all()
dist.destroy_process_group()
