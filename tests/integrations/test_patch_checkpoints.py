"""A checkpoint recomputes each call as it first ran, wherever the patch begins or ends."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import hipattn
from tests.integrations.model_helpers import assert_near, emulated, on_kernels
from tests.integrations.patch_helpers import SDPA, block_and_input


class OwnCheckpoint(torch.autograd.Function):
    """As training libraries write theirs."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x, ctx.seed = function, x, int(torch.randint(1000, ()))
        torch.manual_seed(ctx.seed)
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.x.detach().requires_grad_()
        torch.manual_seed(ctx.seed)
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.function(x), x, grad)


KINDS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "plain": partial(checkpoint, use_reentrant=False),
}
each_kind = pytest.mark.parametrize("run", KINDS.values(), ids=KINDS)
OFF = contextlib.nullcontext


def directly(function, x):
    return function(x)


def drop(x):
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5).tanh()


def gradient(forward, x, in_backward=OFF):
    leaf = x.clone().requires_grad_()
    torch.manual_seed(1)
    out = forward(leaf)
    with in_backward():
        out.square().sum().backward()
    return leaf.grad


def check_against_no_checkpoint(forward, run, x):
    """`forward(run, x)` calls `run(function, x)` for each checkpoint."""
    expected = gradient(partial(forward, directly), x)
    for in_backward in (OFF, hipattn.patch):
        assert_near(gradient(partial(forward, run), x, in_backward), expected, tolerance=1e-5)


@on_kernels
@each_kind
@pytest.mark.parametrize(
    "contexts", [[OFF], [hipattn.patch], [OFF, hipattn.patch, OFF, hipattn.patch]], ids=len
)
def test_checkpoints_on_each_side_of_the_switch(backend, run, contexts):
    def forward(run, x):
        for context in contexts:
            with context():
                x = run(lambda x: drop(drop(x)), x)
        return x

    check_against_no_checkpoint(forward, run, backend.randn(1, 2, 8, 16))


@on_kernels
@each_kind
def test_the_report_tells_what_a_checkpoint_repeats(backend, run):
    block, x = block_and_input(backend)
    before = run(block, x.requires_grad_())
    with hipattn.patch():
        under = run(block, x)
    for out, taken in ((before, {}), (under, {"conv2d": 1, SDPA: 1})):
        with hipattn.patch() as patch:
            out.sum().backward()
        assert patch.report().taken == taken
        assert ((SDPA, "it repeats a call that was made without the patch") in patch.report().left) != bool(
            taken
        )


@on_kernels
@each_kind
@pytest.mark.parametrize("is_compiled", [False, True])
def test_patch_inside_the_checkpoint(backend, run, is_compiled, fresh_compiler):
    step = torch.compile(drop, backend="aot_eager") if is_compiled else drop

    def partly_patched(x):
        x = step(x)
        with hipattn.patch():
            x = step(step(x))
        return step(x)

    check_against_no_checkpoint(lambda run, x: run(partly_patched, x), run, backend.randn(1, 2, 8, 16))


@on_kernels
@each_kind
def test_another_thread_enables_the_patch_midway(backend, run):
    def forward(run, x):
        patch = hipattn.patch()
        threads = [threading.Thread(target=patch.enable)]

        def interrupted(x):
            x = drop(x)
            while threads:
                threads[0].start()
                threads.pop().join()
            return drop(x)

        try:
            return run(interrupted, x)
        finally:
            patch.disable()

    check_against_no_checkpoint(forward, run, backend.randn(1, 2, 8, 16))


@on_kernels
@each_kind
@pytest.mark.parametrize("inner", KINDS.values(), ids=KINDS)
def test_nested_checkpoints(backend, run, inner):
    def forward(run, x):
        nest = directly if run is directly else inner
        for context in (OFF, hipattn.patch, OFF):
            with context():
                x = run(lambda x: drop(nest(drop, drop(x))), x)
        return x

    check_against_no_checkpoint(forward, run, backend.randn(1, 2, 8, 16))


@emulated
@each_kind
def test_sdpa_kernel_around_the_forward_pass_alone(backend, run):
    def forward(run, x):
        with hipattn.patch(), sdpa_kernel(SDPBackend.MATH):
            return run(drop, x)

    check_against_no_checkpoint(forward, run, backend.randn(1, 2, 8, 16))


@on_kernels
@pytest.mark.parametrize("context", [OFF, hipattn.patch])
def test_another_librarys_checkpoint(backend, context):
    def forward(x):
        with context():
            return OwnCheckpoint.apply(drop, x)

    x = backend.randn(1, 2, 8, 16)
    other = hipattn.patch if context is OFF else OFF
    assert torch.equal(gradient(forward, x, other), gradient(forward, x, context))


@emulated
@each_kind
def test_a_retained_graph_is_recomputed_twice(backend, run):
    x = backend.randn(1, 2, 8, 16).requires_grad_()
    with hipattn.patch():
        out = run(drop, x).sum()
    run(drop, x)
    out.backward(retain_graph=True)
    first = x.grad.clone()
    out.backward()
    assert torch.equal(x.grad, 2 * first)


def test_a_checkpoint_too_old_to_be_known_raises():
    def call_often(x):
        empty, weight = torch.empty(0, 1, 1, 1), torch.empty(1, 1, 1, 1)
        for _ in range(2**18):
            F.conv2d(empty, weight)
        return x + 0

    def run():
        x = torch.randn(1, 2, 8, 16, requires_grad=True)
        with hipattn.testing.emulate("gfx942"), hipattn.patch():
            out = checkpoint(drop, x, use_reentrant=True)
        OwnCheckpoint.apply(call_often, x)
        with pytest.raises(RuntimeError, match="not known which of its calls"):
            out.sum().backward()

    with ThreadPoolExecutor(1) as pool:  # whose thread has a history of its own
        pool.submit(run).result()
