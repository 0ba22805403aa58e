"""A changed output gives the right gradient, and a changed input the right one or an error."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.autograd.graph import allow_mutation_on_saved_tensors, save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import hipattn
from tests.ops.attention.helpers import assert_same_bits, int32

F16 = torch.float16
sdpa = hipattn.scaled_dot_product_attention


def gradient(function, x):
    torch.manual_seed(1)
    leaf = x.detach().requires_grad_()
    function(leaf).square().sum().backward()
    return leaf.grad


def within(context):
    def run(function, x):
        with context():
            return function(x)

    return run


def unchanged(x):
    return x


RUNNERS = {
    "plainly": lambda function, x: function(x),
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "reentrant checkpoint": partial(checkpoint, use_reentrant=True),
    "hooks that alias": within(partial(saved_tensors_hooks, torch.Tensor.detach, unchanged)),
    "hooks that copy": within(partial(saved_tensors_hooks, torch.clone, unchanged)),
    "save_on_cpu": within(save_on_cpu),
    "mode": within(partial(FlopCounterMode, display=False)),
}


def residual_block(x, in_place, attend=sdpa):
    out = attend(x * 1, x * 0.5, x * 2, dropout_p=0.25)
    return (out.add_(x) if in_place else out + x).sin()


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("leading", [(), (2,), (2, 2), (2, 1, 2)], ids=str)
def test_a_changed_output(one_of_each, leading, runner):
    x = one_of_each.randn(*leading, 9, 64, dtype=F16)
    changed, expected = (
        gradient(partial(RUNNERS[runner], partial(residual_block, in_place=each)), x)
        for each in (True, False)
    )
    assert_same_bits(changed, expected)


def test_a_changed_output_of_packed_sequences(one_of_each):
    offsets, x = int32([0, 4, 9], one_of_each), one_of_each.randn(9, 2, 64, dtype=F16)
    attend = partial(
        hipattn.flash_attn_varlen_func,
        cu_seqlens_q=offsets,
        cu_seqlens_k=offsets,
        max_seqlen_q=5,
        max_seqlen_k=5,
    )
    assert_same_bits(*(gradient(partial(residual_block, in_place=each, attend=attend), x) for each in (1, 0)))


@pytest.mark.parametrize("backend", ["gfx942", "gpu"], indirect=True)
@pytest.mark.parametrize("runner", ["plainly", "hooks that copy"])
def test_only_a_changed_output_is_computed_again(backend, runner):
    x = backend.randn(2, 9, 64, dtype=F16).requires_grad_()
    for in_place, ops in [(False, ["flash_attn_backward"]), (True, ["flash_attn", "flash_attn_backward"])]:
        out = RUNNERS[runner](partial(residual_block, in_place=in_place), x)
        first = hipattn.explain(torch.autograd.grad, out, x, x)
        assert [plan.op for plan in (first, *first.later_calls)] == ops


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", ["gfx942", "gpu"], indirect=True)
def test_a_changed_output_under_torchs_compilers_and_transforms(backend):
    x, block = backend.randn(2, 9, 64, dtype=F16), partial(residual_block, in_place=True)
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    expected = gradient(partial(residual_block, in_place=False), x)
    assert_same_bits(gradient(compiler(block), x), expected)
    torch.manual_seed(1)
    assert_same_bits(torch.func.grad(lambda x: block(x).square().sum())(x), expected)
    # Both steps have one graph of autograd's.
    for in_place in (False, True):
        torch.manual_seed(1)
        leaf = x.clone().requires_grad_()
        loss = residual_block(leaf, in_place).square().sum()
        with torch._dynamo.compiled_autograd._enable(compiler):
            loss.backward()
        assert_same_bits(leaf.grad, expected)


def attention_inputs(x):
    return sdpa, [x * 1, x * 0.5, x * 2, x.detach()[0, 0, :, :5] * 1]


def convolution_inputs(x):
    return hipattn.conv1x1, [x * 1, x[0, :, 0, :2] * 1]


def changing_input(make, place, changes, x):
    function, inputs = make(x)
    out = function(*inputs)
    inputs[place].mul_(3) if changes else None
    return out.sin()


each_input = pytest.mark.parametrize(
    ("make", "place"),
    [*((attention_inputs, i) for i in range(4)), *((convolution_inputs, i) for i in range(2))],
)


@each_input
@pytest.mark.parametrize("runner", ["plainly", "checkpoint", "hooks that alias"])
def test_a_changed_input_is_refused(make, place, runner):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(
            partial(RUNNERS[runner], partial(changing_input, make, place, True)), torch.randn(2, 2, 5, 8)
        )


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", ["cpu", "gpu"], indirect=True)
@pytest.mark.parametrize("make", [attention_inputs, convolution_inputs])
@pytest.mark.parametrize("runner", ["checkpoint", "hooks that alias"])
def test_compiled_autograd_checks_the_inputs_of_each_step(backend, make, runner):
    x = backend.randn(2, 2, 5, 8)

    def step(changes):
        leaf = x.clone().requires_grad_()
        loss = RUNNERS[runner](partial(changing_input, make, 1, changes), leaf).square().sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            loss.backward()
        return leaf.grad

    torch.testing.assert_close(step(False), gradient(partial(changing_input, make, 1, False), x))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        step(True)


@each_input
def test_an_input_may_change_once_a_hook_has_copied_it(make, place):
    x, changing = torch.randn(2, 2, 5, 8), partial(changing_input, make, place, True)
    expected = gradient(partial(changing_input, make, place, False), x)
    assert_same_bits(gradient(partial(RUNNERS["hooks that copy"], changing), x), expected)
    with allow_mutation_on_saved_tensors():
        assert_same_bits(gradient(changing, x), expected)


def test_checkpoints_may_fill_one_buffer_in_turn():
    mask, x = torch.empty(5, 5), torch.randn(1, 2, 5, 8)

    def layer(x, buffer):
        return sdpa(x, x, x, buffer.copy_(x.detach()[0, 0, :, :5]))

    def checkpointed(x):
        return checkpoint(partial(layer, buffer=mask), x, use_reentrant=False)

    expected = gradient(lambda x: layer(layer(x, mask.clone()), mask.clone()), x)
    assert_same_bits(gradient(lambda x: checkpointed(checkpointed(x)), x), expected)


def test_a_frozen_convolution_needs_no_input_in_a_checkpoint():
    weight, x = torch.randn(2, 2, 1, 1), torch.randn(2, 2, 5, 8)

    def block(convolve, x):
        hidden = x * 1
        return hidden.add_(convolve(hidden, weight)).sin()

    torch.testing.assert_close(
        *(
            gradient(partial(RUNNERS["checkpoint"], partial(block, each)), x)
            for each in (hipattn.conv1x1, F.conv2d)
        )
    )


def test_a_checkpoint_of_fake_tensors():
    with FakeTensorMode():
        x = torch.randn(2, 9, 8)
        assert (
            gradient(partial(RUNNERS["checkpoint"], partial(residual_block, in_place=True)), x).shape
            == x.shape
        )
