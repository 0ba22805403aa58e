"""A few random cases of each op from fixed seeds, and proof that their checks can fail.

run_properties.py runs as many cases as you like.
"""

import ctypes
import os
import resource
import signal

import pytest
import torch

import hipattn
from hipattn._testing.guard_pages import FOUR_GIB
from tests.contracts.properties import Layout
from tests.contracts.properties.case import Inaccurate
from tests.contracts.properties.memory import Arena
from tests.contracts.properties.samples import sample, with_layout
from tests.contracts.properties.search import run_round
from tests.contracts.properties.strategies import OPS, Scope


def check_cases(op, scope, rounds):
    for seed in range(rounds):
        run_round(lambda case: case.check(), op, scope, f"{op} {seed}")


@pytest.mark.emulated
@pytest.mark.parametrize("op", OPS)
def test_on_the_emulator(op):
    check_cases(op, Scope(tuple(hipattn.testing.emulated_targets()), few_kernels=True), rounds=3)


@pytest.mark.cpu
@pytest.mark.parametrize("op", OPS)
def test_on_the_cpu(op):
    check_cases(op, Scope(("cpu",)), rounds=1)


@pytest.mark.parametrize("op", OPS)
def test_on_the_gpu(gpu, op):
    check_cases(op, Scope(("gpu",)), rounds=3)


on_kernels = pytest.mark.parametrize("backend", ["gfx942", "gpu"], indirect=True)


emulated = pytest.mark.parametrize("backend", ["gfx942"], indirect=True)


def spoil(monkeypatch, change):
    """`change(out, x)` follows each convolution."""
    right = hipattn.conv1x1

    def spoiled(x, *rest):
        out = right(x, *rest)
        change(out.data, x.data)
        return out

    monkeypatch.setattr(hipattn, "conv1x1", spoiled)


@on_kernels
@pytest.mark.filterwarnings("error:running without guard pages")
def test_outputs_and_workspace_start_as_nan_across_4_gib(backend, monkeypatch):
    right, seen = Arena._output, []

    def record(*arguments):
        new = right(*arguments)
        is_across = new.data_ptr() // FOUR_GIB < (new.data_ptr() + new.nbytes - 1) // FOUR_GIB
        seen.append((new.nbytes, is_across, bool((new.view(torch.uint8) == 0xFF).all())))
        return new

    case = sample("paged-kv-cache", backend, output_side="across")
    tensors = case.draw_values().tensors
    sizes = [x.nbytes for x in case.run(tensors).values()] + [
        hipattn.explain(case.run, tensors).workspace_bytes
    ]
    monkeypatch.setattr(Arena, "_output", record)
    case.check()
    assert seen == [(size, True, True) for size in sizes]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("side", "offset"), [("end", 96), ("start", -1)])
@emulated
def test_the_byte_beside_an_output_faults(backend, side, offset):
    x, weight = backend.randn(1, 8, 2, 3, dtype=torch.float16), backend.randn(8, 8, dtype=torch.float16)
    with Arena(backend.device, side).guarding_outputs():
        out = hipattn.conv1x1(x, weight)
    child = os.fork()
    if child == 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        ctypes.string_at(out.data_ptr() + offset, 1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGSEGV


@emulated
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda out, x: out[-1, -1, -1, -1:].fill_(torch.nan), "out has a wrong NaN"),
        (lambda out, x: ctypes.memset(out.data_ptr() - 1, 0, 1), "memory beside the new torch.float16"),
        (lambda out, x: ctypes.memset(x.data_ptr() + 2, 0, 1), "memory beside x"),
        (lambda out, x: x[0, 0, 0, :1].neg_(), "x was changed"),
    ],
    ids=["unwritten", "before the output", "between elements", "input"],
)
def test_a_wrong_write_fails(backend, monkeypatch, change, message):
    spoil(monkeypatch, change)
    with pytest.raises(AssertionError, match=message):
        with_layout(sample("conv1x1", backend), Layout(gaps=(1,))).check()


@emulated
@pytest.mark.parametrize(
    "sizes", [{}, {"batch": 1, "filters": 4, "height": 1, "width": 1}], ids=["usual", "tiny"]
)
def test_drawing_again_does_not_excuse_an_error_of_two_last_places(backend, monkeypatch, sizes):
    spoil(monkeypatch, lambda out, x: out.view(torch.int16).add_(2))
    with pytest.raises(Inaccurate, match="in 64 draws"):
        sample("conv1x1", backend, wanted=(), **sizes).check()
