"""Each kind of fault in working with torch and in choosing a path, on every op that it can apply to."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode

import hipattn
from hipattn import _C
from hipattn._cli.faults import _SCALAR_CPU_CODE
from tests.contracts.properties.case import dense_copies
from tests.contracts.properties.memory import bits
from tests.contracts.properties.samples import ALL, ATTENTION, sample
from tests.ops.indexer.helpers import assert_same

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32

every_op = pytest.mark.parametrize("op", ALL)
on_kernels = pytest.mark.parametrize("backend", ["gfx942", "gpu", "gpu-portable"], indirect=True)


def tensors_of(case):
    return case.draw_values().tensors


def plans_of(function, *args):
    first = hipattn.explain(function, *args)
    return first, *first.later_calls


def paths_of(function, *args):
    return {plan.path for plan in plans_of(function, *args)}


STAYING_ATTENTION = ["HopperAttentionForward", "HopperAttentionBackward", "HopperAttentionBackward"]


@pytest.mark.parametrize(
    ("op", "bodies"),
    [
        ("tall-attention", STAYING_ATTENTION),
        ("tall-varlen", STAYING_ATTENTION),
        ("paged-varlen", ["HopperCompactForward"]),
        ("paged-kv-cache", ["HopperCompactForward"]),
        ("large-conv1x1", ["HopperConv1x1"] * 2),
        ("indexer", ["HopperIndexerScores"] * 2),
        ("paged-indexer", ["HopperIndexerScores"] * 2),
        ("packed-indexer", ["HopperIndexerScores"] * 2),
    ],
)
@pytest.mark.parametrize("gpu", ["gpu"], indirect=True)
def test_the_samples_meet_hoppers_own_kernels(gpu, op, bodies):
    if _C.gpu_device(torch.cuda.current_device())["target"] != "sm_90" or "sm_90" not in _C.TARGETS:
        pytest.skip("needs Hopper")
    case = sample(op, gpu)
    kernels = [launch.kernel for plan in plans_of(case.run, tensors_of(case)) for launch in plan.launches]
    assert [kernel.split("<")[0] for kernel in kernels if kernel.startswith("Hopper")] == bodies


@pytest.mark.parametrize("op", [op for op in ALL if op != "packed-indexer"])
@pytest.mark.parametrize("types", [(F32, BF16), (BF16, F32)], ids=str)
def test_mixed_types_under_autocast(one_of_each, op, types):
    """They give the bits of inputs converted by hand, and each gradient has its input's type."""
    case = sample(op, one_of_each, dtype=F16)
    tensors = tensors_of(case)
    names = [name for name in ("q", "k", "v", "mask", "x", "weight", "bias") if name in tensors]
    floats = [name for name in names if tensors[name].is_floating_point()]
    mixed = {name: tensors[name].to(types[index % 2]) for index, name in enumerate(floats)}
    expected = case.run({**dense_copies(tensors), **{name: x.to(F16) for name, x in mixed.items()}})
    with torch.autocast(one_of_each.device.type, F16):
        results = case.run({**tensors, **mixed})
    for name in mixed:
        if f"d{name}" in expected:
            expected[f"d{name}"] = expected[f"d{name}"].to(mixed[name].dtype)
    assert_same(results, expected)


@every_op
def test_fake_results_have_the_real_types_and_strides(one_of_each, op):
    for dtype in (F16, BF16, F32) if op != "packed-indexer" else (torch.float8_e4m3fn,):
        case = sample(op, one_of_each, dtype=dtype, wanted=())
        tensors, real = tensors_of(case), {}
        hipattn.explain(lambda: real.update(case.run(tensors)))  # noqa: B023
        with FakeTensorMode() as mode:
            fake = case.run({name: mode.from_tensor(x) for name, x in tensors.items()})
        for name, x in real.items():
            assert (fake[name].dtype, fake[name].shape, fake[name].stride()) == (x.dtype, x.shape, x.stride())
        assert "lse" not in real or real["lse"].dtype == F32


@on_kernels
def test_strides_that_inductor_chooses(backend, fresh_compiler):
    """It may leave out a `.contiguous()`, or lay its result out otherwise. One graph holds all the ops."""
    cases = [
        sample(op, backend, wanted=()) for op in ("varlen", "paged-kv-cache", "indexer", "paged-indexer")
    ]

    def run_all(swapped):
        calls = [{**given, "q": given["q"].transpose(0, 1).contiguous()} for given in swapped]
        return [
            case.forward(call) if hasattr(case, "forward") else case.run(call)
            for case, call in zip(cases, calls, strict=True)
        ]

    def inputs():
        return [{**given, "q": given["q"].transpose(0, 1).contiguous()} for given in map(tensors_of, cases)]

    compiled = torch.compile(run_all, fullgraph=True, options=_SCALAR_CPU_CODE)
    with torch.inference_mode():
        assert_same(compiled(inputs()), run_all(inputs()))


@every_op
def test_capability_is_for_each_type(kernel_backend, op):
    family = (_C.emulated_device() or _C.gpu_device(torch.cuda.current_device()))["family"]
    for dtype in (F16, BF16, F32) if op != "packed-indexer" else (torch.float8_e4m3fn,):
        has_units = family.startswith("cdna") if dtype == F32 else not family.startswith("scalar")
        case = sample(op, kernel_backend, dtype=dtype)
        assert paths_of(case.run, tensors_of(case)) == {"matrix" if has_units else "scalar"}


@on_kernels
@every_op
def test_a_forced_path_is_taken_or_refused(backend, op):
    case = sample(op, backend)
    with hipattn.kernel_path("scalar"):
        assert paths_of(case.run, tensors_of(case)) == {"scalar"}
    if "indexer" not in op:
        with hipattn.kernel_path("rocwmma"), pytest.raises(RuntimeError, match="only indexer_scores has"):
            case.run(tensors_of(case))


@every_op
@pytest.mark.parametrize("backend", ["cpu", "gfx942", "gfx1030", "gfx1151"], indirect=True)
def test_the_portable_path_is_the_default_off_hopper(backend, op):
    case = sample(op, backend)

    def choices():
        return [(plan.path, plan.launches, plan.tiles) for plan in plans_of(case.run, tensors_of(case))]

    with hipattn.kernel_path("portable"):
        portable = choices()
    assert portable == choices()


@every_op
@pytest.mark.parametrize("gpu", ["gpu-portable"], indirect=True)
def test_the_portable_path_takes_none_of_hoppers_kernels(gpu, op):
    case = sample(op, gpu)
    kernels = [launch.kernel for plan in plans_of(case.run, tensors_of(case)) for launch in plan.launches]
    assert any(", matrix, " in kernel for kernel in kernels) or case.dtype == F32
    assert not any("Hopper" in kernel for kernel in kernels)


@on_kernels
@pytest.mark.parametrize("op", [op for op in ATTENTION if "wanted" in ALL[op][1]])
def test_backward_keeps_a_path_whose_context_has_ended(backend, op):
    case = sample(op, backend)
    tensors = tensors_of(case)

    def step():
        with hipattn.kernel_path("scalar"):
            out = case.forward({**tensors, "q": tensors["q"].requires_grad_()})["out"]
        out.backward(tensors["grad_out"])

    assert hipattn.explain(step).later_calls
    assert paths_of(step) == {"scalar"}


@every_op
def test_a_replayed_graph_sees_new_values_lengths_and_pages(gpu, op):
    case = sample(op, gpu)
    captured, later = tensors_of(case), tensors_of(replace(case, seed=5))
    case.run(captured)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = case.run(captured)
    for name, tensor in captured.items():
        bits(tensor).copy_(bits(later[name]))
    graph.replay()
    assert_same(results, case.run(later))
    for name in case.written:
        assert_same(captured[name], later[name])
