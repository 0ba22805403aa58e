"""Several threads, and on a GPU several streams, in the ops at once."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hipattn
from hipattn.testing import emulate
from tests.ops.attention.helpers import assert_same_bits, flash_attn, make_qkv, run_and_check
from tests.ops.kv_cache.helpers import copy_of, make_call, results_of

THREADS = 4


def in_threads(function, arguments):
    """Calls `function(argument, meet)` in a thread each. `meet()` returns when all have called it."""
    barrier = threading.Barrier(len(arguments), timeout=300)

    def call(argument):
        try:
            return function(argument, barrier.wait)
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(len(arguments)) as pool:
        futures = [pool.submit(call, argument) for argument in arguments]
    # The first failure breaks the barrier for the others.
    for future in futures:
        if not isinstance(future.exception(), threading.BrokenBarrierError):
            future.result()
    return [future.result() for future in futures]


def make_work(backend):
    """A function that runs every op, with each kind of workspace, on inputs of its own."""
    qkv = [x.requires_grad_() for x in make_qkv(backend, batch=1)]
    image = [backend.randn(*size, dtype=torch.float16).requires_grad_() for size in ((2, 40, 6, 8), (24, 40))]
    indexed = [backend.randn(*size, dtype=torch.bfloat16) for size in ((3, 5, 128), (70, 128), (3, 5))]
    cached = make_call(backend, rotary_dim=16, num_splits=2)

    def work():
        out, pixels = flash_attn(*qkv)[0], hipattn.conv1x1(*image)
        gradients = torch.autograd.grad((out, pixels), (*qkv, *image), (out, pixels))
        return (
            out.detach(),
            pixels.detach(),
            *gradients,
            hipattn.indexer_topk(*indexed, 9),
            *results_of(copy_of(cached)),
        )

    return work


def own_place(backend):
    if backend.is_gpu:
        return torch.cuda.stream(torch.cuda.Stream())
    return emulate(backend.name) if backend.is_emulated else contextlib.nullcontext()


def test_threads_on_their_own_streams_get_the_bits_of_one_thread(one_of_each):
    def repeat(work, meet):
        with own_place(one_of_each):
            meet()
            return [work() for _ in range(3)]

    synchronize = torch.cuda.synchronize if one_of_each.is_gpu else torch.cpu.synchronize
    works = [make_work(one_of_each) for _ in range(THREADS)]
    synchronize()
    results = in_threads(repeat, works)
    synchronize()
    for work, repeats in zip(works, results, strict=True):
        assert_same_bits(repeats, [work()] * 3)


@pytest.mark.parametrize("backend", ["gfx942", "gpu"], indirect=True)
def test_each_thread_runs_the_path_that_it_forced(backend):
    qkv = make_qkv(backend)

    def attend(path, meet=lambda: None):
        with emulate("gfx942"), hipattn.kernel_path(path):
            meet()
            out = flash_attn(*qkv)[0]
            meet()
        return out

    paths = ["matrix", "scalar"] * 2
    results = in_threads(attend, paths)
    assert_same_bits(results, [attend(path) for path in paths])
    assert not torch.equal(results[0], results[1])


def test_contexts_that_overlap_in_time_stay_in_their_threads():
    qkv = [torch.ones(1, 4, 2, 64, dtype=torch.float16)] * 3

    def observe(place, meet):
        target, path = place
        with contextlib.nullcontext() if target == "cpu" else emulate(target), hipattn.kernel_path(path):
            meet()
            inside = hipattn.explain(lambda: (meet(), flash_attn(*qkv), meet()))
        after = hipattn.explain(flash_attn, *qkv)
        return inside.target, inside.path, inside.later_calls, after.target

    places = [("gfx942", "scalar"), ("gfx1201", "matrix"), ("gfx1030", "auto"), ("cpu", "auto")]
    taken = ["scalar", "matrix", "scalar", "aten"]
    expected = [(target, path, (), "cpu") for (target, _), path in zip(places, taken, strict=True)]
    assert in_threads(observe, places) == expected


def test_a_thread_computes_while_another_explains_and_fails(one_of_each):
    q, k, v = make_qkv(one_of_each)

    def act(explains, meet):
        def fail():
            meet()
            with pytest.raises(ValueError, match="v must have"):
                flash_attn(q, k, q)
            flash_attn(q, k, v)
            meet()

        with emulate("gfx942") if one_of_each.is_emulated else contextlib.nullcontext():
            if explains:
                return hipattn.explain(fail)
            meet()
            result = flash_attn(q, k, v)
            meet()
            return result

    assert_same_bits(in_threads(act, [True, False])[1], run_and_check(q, k, v))


@pytest.mark.parametrize("backend", ["gfx942"], indirect=True)
def test_threads_that_fill_an_empty_cache_compile_a_kernel_once(backend, monkeypatch, tmp_path, capfd):
    x, weight = backend.randn(1, 8, 4, 4), backend.randn(8, 8)
    expected = hipattn.conv1x1(x, weight)
    monkeypatch.setenv("HIPATTN_CACHE_DIR", str(tmp_path))
    capfd.readouterr()

    def convolve(_, meet):
        with emulate("gfx942"):
            meet()
            return hipattn.conv1x1(x, weight)

    assert_same_bits(in_threads(convolve, range(THREADS)), [expected] * THREADS)
    assert capfd.readouterr().err.count("compiling Conv1x1") == 1
    assert [entry.suffix for entry in (tmp_path / "emulator").iterdir()] == [".so"]
