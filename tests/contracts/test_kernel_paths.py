"""Which kernel path a call takes, and `kernel_path`, `explain` and `emulate`."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch._dynamo.utils import counters
from torch.fx.experimental.proxy_tensor import make_fx

import hipattn
from hipattn import _C, explain, kernel_path
from hipattn.testing import emulate
from tests.contracts.helpers import (
    BF16,
    F16,
    F32,
    every_op,
    every_op_with_products,
    on_both_gpu_paths,
    plans_of,
    tensors_of,
)
from tests.contracts.properties.samples import ALL, ATTENTION, ONLY_FP8, SPARSE, sample
from tests.ops.attention.helpers import assert_same_bits, flash_attn, make_qkv, run_and_check

WITH_MATRIX_UNITS = pytest.mark.parametrize("backend", ["gfx942", "gpu"], indirect=True)


def small(dtype=torch.float16):
    return [torch.ones(1, 4, 2, 64, dtype=dtype)] * 3


def path_of(function, *args):
    return explain(function, *args).path


@WITH_MATRIX_UNITS
def test_a_forced_path_is_the_one_that_runs(backend):
    qkv = make_qkv(backend)
    results = {}
    for path in ("matrix", "scalar"):
        with kernel_path(path):
            assert f", {path}, " in explain(flash_attn, *qkv).kernel
            results[path] = run_and_check(*qkv)[0]
    assert_same_bits(flash_attn(*qkv)[0], results["matrix"])
    assert not torch.equal(results["scalar"], results["matrix"])


@pytest.mark.parametrize(
    ("backend", "dtype", "path", "reason"),
    [
        ("gfx1030", torch.float16, "matrix", "on gfx1030: .*no matrix units"),
        ("gfx1151", torch.float32, "matrix", "on gfx1151: .*fp32"),
        ("gfx942", torch.float16, "rocwmma", "on gfx942: only indexer_scores"),
        ("cpu", torch.float32, "scalar", "on cpu: .*emulate"),
    ],
    indirect=["backend"],
)
def test_a_forced_path_is_refused_with_the_reason(backend, dtype, path, reason):
    for function in (
        flash_attn,
        flash_attn.default,
        hipattn.flash_attn_func,
        hipattn.scaled_dot_product_attention,
    ):
        with kernel_path(path), pytest.raises(RuntimeError, match=f'forced path "{path}" {reason}'):
            function(*small(dtype))


def test_unknown_names_are_refused():
    with pytest.raises(ValueError, match="'matrix', 'scalar' or 'rocwmma', but is 'wmma'"):
        kernel_path("wmma")
    for target in ("gfx999", None):
        with pytest.raises(ValueError, match=f"gfx942.*but is {target!r}"), emulate(target):
            pass
    assert explain(flash_attn, *small()).target == "cpu"


def test_contexts_nest_and_end_with_an_exception():
    def state():
        explanation = explain(flash_attn, *small())
        return explanation.target, explanation.path

    with emulate("gfx942"), kernel_path("scalar"):
        with pytest.raises(KeyError), emulate("gfx1201"), kernel_path("auto"):
            inner = state()
            raise KeyError
        assert (inner, state()) == (("gfx1201", "matrix"), ("gfx942", "scalar"))
    assert state() == ("cpu", "aten")


def test_contexts_do_not_reach_other_threads():
    def emulated_path():
        with emulate("gfx90a"):
            return path_of(flash_attn, *small())

    with emulate("gfx942"), kernel_path("scalar"), ThreadPoolExecutor(1) as other:
        assert other.submit(path_of, flash_attn, *small()).result() == "aten"
        assert other.submit(emulated_path).result() == "matrix"
        assert explain(flash_attn, *small()).target == "gfx942"


def test_a_forced_path_reaches_calls_that_torch_function_modes_miss():
    with emulate("gfx942"), kernel_path("scalar"), torch._C.DisableTorchFunction():
        assert path_of(flash_attn, *small()) == "scalar"


@WITH_MATRIX_UNITS
def test_the_private_op_keeps_its_path_after_the_context_ends(backend):
    qkv = make_qkv(backend)
    with kernel_path("scalar"):
        traced = make_fx(lambda *x: flash_attn(*x), tracing_mode="fake")(*qkv)
    with kernel_path("matrix"):
        assert path_of(traced, *qkv) == "scalar"


def call_the_op(q, k, v):
    return flash_attn(q, k, v)[0]


@pytest.mark.usefixtures("fresh_compiler")
@WITH_MATRIX_UNITS
@pytest.mark.parametrize("function", [call_the_op, hipattn.scaled_dot_product_attention])
def test_a_compiled_function_follows_the_context_around_it(backend, function):
    qkv = make_qkv(backend, 9, 9)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for forced in ("scalar", "matrix", "scalar"):
        with kernel_path(forced):
            assert path_of(compiled, *qkv) == forced
        assert path_of(compiled, *qkv) == "matrix"


@pytest.mark.usefixtures("fresh_compiler")
@WITH_MATRIX_UNITS
@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_portable_path_reaches_both_passes(backend, is_compiled):
    qkv = [x.requires_grad_() for x in make_qkv(backend, 512, 512, batch=4, heads=8, size=128)]
    function = torch.compile(call_the_op, backend="aot_eager", fullgraph=True) if is_compiled else call_the_op

    def step():
        with kernel_path("portable"):
            out = function(*qkv)
        out.sum().backward()

    forward = explain(step)
    (backward,) = forward.later_calls
    for plan in (forward, backward):
        assert (plan.path, plan.passed_over["scalar"]) == ("matrix", 'the path "portable" is forced')
        assert not any("Hopper" in launch.kernel for launch in plan.launches)


def test_the_portable_path_takes_the_scalar_body_where_there_is_no_other():
    with emulate("gfx1151"), kernel_path("portable"):
        assert path_of(flash_attn, *small(torch.float32)) == "scalar"


def switch_inside(q, k, v):
    with kernel_path("scalar"):
        first = call_the_op(q, k, v)
        with kernel_path("auto"):
            second = hipattn.flash_attn_func(q[:, :2], k, v[..., :8].repeat(1, 1, 1, 16))
    return first, second, call_the_op(q[:, :, :1], k[:, :, :1], v[:, :, :1])


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(("outer", "last"), [("auto", "matrix"), ("scalar", "scalar")])
def test_contexts_inside_a_compiled_function(outer, last):
    compiled = torch.compile(switch_inside, backend="aot_eager", fullgraph=True)
    with emulate("gfx942"), kernel_path(outer):
        explanation = explain(compiled, *small())
    assert [call.path for call in (explanation, *explanation.later_calls)] == ["scalar", "matrix", last]


@pytest.mark.usefixtures("fresh_compiler")
def test_contexts_survive_a_graph_break():
    @torch.compile(backend="aot_eager")
    def function(q, k, v):
        with emulate("gfx1201"), kernel_path("scalar"):
            q = q + 1
            torch._dynamo.graph_break()
            return call_the_op(q, k, v)

    explanation = explain(function, *small())
    assert (explanation.target, explanation.path) == ("gfx1201", "scalar")
    assert path_of(flash_attn, *small()) == "aten"


@pytest.mark.usefixtures("fresh_compiler")
def test_the_disk_caches_never_serve_another_path(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    counters.clear()
    with emulate("gfx942"), torch._functorch.config.patch(enable_autograd_cache=True):
        for forced, expected in [("scalar", "scalar"), (None, "matrix")] * 2:
            torch.compiler.reset()
            with kernel_path(forced) if forced else nullcontext():
                assert path_of(torch.compile(call_the_op, fullgraph=True), *small()) == expected
    assert counters["aot_autograd"]["autograd_cache_hit"] == 2


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_function_follows_emulate():
    compiled = torch.compile(call_the_op, backend="aot_eager", fullgraph=True)
    for target in ("gfx942", "gfx1030"):
        with emulate(target):
            assert explain(compiled, *small()).target == target
        assert explain(compiled, *small()).target == "cpu"


def test_explain_prints_the_plan_and_launches_nothing(monkeypatch, tmp_path):
    # No kernel could be compiled, nor found compiled.
    monkeypatch.setenv("HIPATTN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "false")
    q, k = torch.empty(1, 1, 8, 128, dtype=torch.bfloat16), torch.empty(1, 8192, 2, 128, dtype=torch.bfloat16)
    with emulate("gfx1151"):
        explanation = explain(hipattn.flash_attn_func, q, k, k, causal=True)
    assert (explanation.op, explanation.target, explanation.path) == ("flash_attn", "gfx1151", "matrix")
    assert explanation.kernel.startswith("AttentionForward<bf16, matrix, 128")
    assert len(explanation.launches) == 2
    assert set(explanation.passed_over) == {"scalar", "rocwmma"}
    assert explanation.tiles
    facts = [
        explanation.kernel,
        explanation.workspace_bytes,
        *explanation.tiles,
        *explanation.passed_over.values(),
    ]
    assert all(str(fact) in str(explanation) for fact in facts)


def test_ops_compute_again_after_explain_fails(one_of_each):
    q, k, v = make_qkv(one_of_each)
    with pytest.raises(ValueError, match="v must have"):
        explain(flash_attn, q, k, q)
    with pytest.raises(ValueError, match="must call one of hipattn's ops"):
        explain(torch.neg, q)
    run_and_check(q, k, v)


def paths_of(function, *args):
    return {plan.path for plan in plans_of(function, *args)}


@pytest.mark.core
@every_op_with_products
def test_matrix_units_are_used_for_each_type_that_they_take(kernel_backend, op):
    target = (_C.emulated_device() or _C.gpu_device(torch.cuda.current_device()))["target"]
    for dtype in (F16, BF16, F32) if op not in ONLY_FP8 else (torch.float8_e4m3fn,):
        has_units = not target.startswith("gfx10")
        if dtype == F32 and not op.startswith("fp8"):
            has_units = target.startswith("gfx9") and op not in SPARSE
        case = sample(op, kernel_backend, dtype=dtype)
        assert paths_of(case.run, tensors_of(case)) == {"matrix" if has_units else "scalar"}


@on_both_gpu_paths
@every_op_with_products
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


@on_both_gpu_paths
@pytest.mark.parametrize("op", [op for op in (*ATTENTION, *SPARSE) if "wanted" in ALL[op][1]])
def test_backward_keeps_a_path_whose_context_has_ended(backend, op):
    case = sample(op, backend)
    tensors = tensors_of(case)

    def step():
        with hipattn.kernel_path("scalar"):
            out = case.forward({**tensors, "q": tensors["q"].requires_grad_()})["out"]
        out.backward(tensors["grad_out"])

    assert hipattn.explain(step).later_calls
    assert paths_of(step) == {"scalar"}
