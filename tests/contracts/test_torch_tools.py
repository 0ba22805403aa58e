"""FlopCounterMode, torch.export, activation checkpointing and vmap."""

import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import hipattn
from hipattn._ops.attention import derivatives as attention_derivatives
from hipattn._ops.attention.inputs import Inputs
from tests.integrations.model_helpers import assert_all_near, assert_near, emulated, on_kernels, profiled_ops


def flops(function, *args, **kwargs):
    with FlopCounterMode(display=False) as counter:
        function(*args, **kwargs)
    return counter.get_total_flops()


def with_backward(function):
    return lambda *args, **kwargs: function(*args, **kwargs).sum().backward()


def test_attention_flops_are_torchs():
    shapes = (2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 16)
    q, k, v = (torch.randn(shape, requires_grad=True) for shape in shapes)
    attend = partial(hipattn.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    forward, backward = sdpa_flop_count(*shapes), sdpa_backward_flop_count((2, 4, 5, 16), *shapes)
    assert flops(with_backward(attend), q, k[:, :2], v[:, :2]) == forward + backward
    with torch.inference_mode():
        assert flops(attend, q, k, v) == forward


def test_the_flops_of_a_second_derivative_are_those_of_its_products():
    q, k, v = (torch.randn(1, *size, requires_grad=True) for size in [(5, 4, 8), (7, 2, 8), (7, 2, 16)])
    (gradient,) = torch.autograd.grad(hipattn.flash_attn_func(q, k, v).sum(), q, create_graph=True)
    arguments = (
        *Inputs(q, k, v),
        torch.ones(1, 5, 4, 16),
        None,
        q,
        None,
        None,
        None,
        None,
        [True] * 3 + [False] * 4,
    )
    with FlopCounterMode(display=False) as counter:
        gradient.sum().backward()
    counted = counter.get_flop_counts()["Global"][torch.ops.hipattn._flash_attn_double_backward]
    with torch.no_grad():
        assert counted == flops(attention_derivatives._compute, *arguments) > 0


def test_packed_flops_are_those_of_each_sequence():
    x, offsets = torch.randn(9, 2, 8, requires_grad=True), torch.tensor([0, 2, 9], dtype=torch.int32)
    each = [flops(with_backward(hipattn.flash_attn_func), *[part[None]] * 3) for part in x.split([2, 7])]
    assert (
        flops(with_backward(hipattn.flash_attn_varlen_func), x, x, x, offsets, offsets, 7, 7) == sum(each) > 0
    )


def test_cache_flops_count_the_whole_cache():
    q, new, (k, v) = torch.randn(2, 1, 4, 8), torch.randn(2, 1, 2, 8), torch.randn(2, 2, 32, 2, 8)
    expected = flops(hipattn.flash_attn_func, q, k, v)
    assert flops(hipattn.flash_attn_with_kvcache, q, k, v, new, new, cache_seqlens=3) == expected > 0
    pages, table = k.view(4, 16, 2, 8), torch.arange(4, dtype=torch.int32).view(2, 2)
    assert flops(hipattn.flash_attn_with_kvcache, q, pages, pages, block_table=table) == expected


@pytest.mark.parametrize("x_needs_grad", [False, True])
def test_convolution_flops_are_torchs(x_needs_grad):
    x, weight = (
        torch.randn(2, 3, 5, 4, requires_grad=x_needs_grad),
        torch.randn(7, 3, 1, 1, requires_grad=True),
    )
    ours, torchs = (flops(with_backward(conv), x, weight, stride=2) for conv in (hipattn.conv1x1, F.conv2d))
    assert ours == torchs > 0


def test_indexer_flops():
    q, k, weights = torch.randn(2, 3, 4, 8), torch.randn(2, 11, 8), torch.randn(2, 3, 4)
    expected = flops(torch.einsum, "bthd,bnd->bthn", q, k)
    assert flops(hipattn.indexer_scores, q, k, weights) == expected
    assert flops(hipattn.indexer_topk, q, k, weights, 5) == expected


class Model(torch.nn.Module):
    def __init__(self, conv=hipattn.conv1x1, attend=hipattn.scaled_dot_product_attention):
        super().__init__()
        self.weight, self.conv, self.attend = torch.nn.Parameter(torch.randn(16, 8, 1, 1) / 3), conv, attend

    def forward(self, x):
        tokens = self.conv(x, self.weight).permute(0, 2, 3, 1)
        return self.attend(tokens, tokens, tokens, is_causal=True)


def our_ops(program):
    return [str(node.target) for node in program.graph.nodes if str(node.target).startswith("hipattn")]


@on_kernels
@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_length(backend, strict, fresh_compiler):
    model = Model().to(backend.device)
    dynamic = ({3: torch.export.Dim("length", min=2, max=4096)},)
    program = torch.export.export(model, (backend.randn(2, 8, 2, 5),), dynamic_shapes=dynamic, strict=strict)
    assert our_ops(program) == ["hipattn.conv1x1.default", "hipattn.flash_attn.default"]
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    x = backend.randn(2, 8, 2, 9)
    for each in (torch.export.load(file), program.run_decompositions()):
        assert torch.equal(each.module()(x), model(x))


@emulated
@pytest.mark.parametrize("strict", [False, True])
def test_export_under_patch(backend, strict, fresh_compiler):
    model = Model(lambda *args: F.conv2d(*args), lambda *a, **k: F.scaled_dot_product_attention(*a, **k))
    x = backend.randn(2, 8, 2, 5)
    with hipattn.patch():
        program = torch.export.export(model, (x,), strict=strict)
    assert len(our_ops(program)) == 2
    assert_near(program.module()(x), model(x))


def keep_hipattn_outputs(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op.namespace == "hipattn" else CheckpointPolicy.PREFER_RECOMPUTE


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "plain": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": partial(create_selective_checkpoint_contexts, keep_hipattn_outputs),
    },
}


@on_kernels
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpoint_gives_the_same_bits_with_dropout(backend, kind):
    model = Model(attend=partial(hipattn.scaled_dot_product_attention, dropout_p=0.25)).to(backend.device)
    x = backend.randn(2, 8, 2, 9)
    gradients = []
    for run in (model, partial(checkpoint, model, **CHECKPOINTS[kind])):
        leaf = x.clone().requires_grad_()
        torch.manual_seed(1)
        out = run(leaf)
        with profiled_ops() as ops:
            out.square().sum().backward()
        gradients.append(leaf.grad)
    assert "hipattn::_flash_attn_backward" in ops
    assert torch.equal(*gradients)


def test_selective_checkpoint_does_not_attend_again():
    model, x = Model(), torch.randn(2, 8, 2, 9, requires_grad=True)
    costs = {
        kind: flops(with_backward(partial(checkpoint, model, **CHECKPOINTS[kind])), x)
        for kind in ("plain", "selective")
    }
    assert costs["plain"] == costs["selective"] + flops(model, x)
    assert costs["selective"] == flops(with_backward(model), x)


@on_kernels
def test_vmap_trains_as_a_loop_does(backend):
    model, x = Model().to(backend.device), backend.randn(3, 2, 8, 2, 5).requires_grad_()
    mapped, looped = (
        (out, *torch.autograd.grad(out.square().sum(), (x, model.weight)))
        for out in (torch.vmap(model)(x), torch.stack([model(entry) for entry in x]))
    )
    assert_all_near(mapped, looped)


def dense_dropout(x):
    return hipattn.flash_attn_func(x[None], x[None], x[None], dropout_p=0.5)


def packed_dropout(x):
    offsets = torch.tensor([0, len(x)], dtype=torch.int32)
    return hipattn.flash_attn_varlen_func(x, x, x, offsets, offsets, len(x), len(x), dropout_p=0.5)


@pytest.mark.parametrize("attend", [dense_dropout, packed_dropout])
@pytest.mark.parametrize("is_mapped", [True, False])
def test_vmap_draws_a_mask_for_each_entry_or_refuses(attend, is_mapped):
    twice = torch.randn(9, 2, 8).expand(2, -1, -1, -1)

    def run(randomness):
        return torch.vmap(lambda x: attend(x if is_mapped else twice[0]), randomness=randomness)(twice)

    assert not torch.equal(*run("different"))
    for randomness in ("same", "error"):
        with pytest.raises(ValueError, match=f"must be 'different', but is '{randomness}'"):
            run(randomness)
