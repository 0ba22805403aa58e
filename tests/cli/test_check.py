"""The cases of `python -m hipattn check` pass on every target, and fail when their fault is planted."""

import contextlib
import ctypes
import json

import pytest
import torch
from torch._inductor import cpu_vec_isa
from torch._inductor.utils import run_and_get_code
from torch.utils._python_dispatch import TorchDispatchMode

import hipattn
from hipattn import _C
from hipattn._cli import calls, check, faults, main, trial
from hipattn._testing import guard_pages

EMULATED = "gfx942"


@pytest.mark.parametrize("fault", faults.FAULTS)
def test_known_fault_is_absent(fault, kernel_backend):
    _C.set_emulator(None, "")  # A case enters the emulator itself, and needs plain CPU tensors for fp64.
    jobs = check.jobs_for([fault], [kernel_backend.name], kernel_backend.path)
    assert jobs
    rows = list(map(check.run_job, jobs))
    assert [(row.case, row.failure, row.skipped) for row in rows if row.verdict != "ok"] == []
    assert [row.note for row in rows if row.note] == []


def test_gpu_hidden_copy_fails(gpu):
    run = trial.Trial("gpu", "copy")
    x, weight = run.randn(2, 64, 8, 8).mT, run.randn(32, 64, 1, 1)
    call = calls.conv1x1(x, weight, None)
    call.run = lambda: [hipattn.conv1x1(x.contiguous(), weight)]
    with pytest.raises(trial.Failure, match=f"took {x.nbytes} bytes beyond its outputs"):
        run.judge(call)


@pytest.mark.parametrize(("target", "paths"), [("gfx1030", ["scalar"]), ("gfx1151", ["matrix", "scalar"])])
def test_each_path_of_a_device_has_a_row(target, paths):
    assert [job.case.name for job in check.jobs_for(["empty-wmma-body"], [target])] == paths


def failure_of(fault, case):
    (job,) = (job for job in check.jobs_for([fault], [EMULATED]) if job.case.name == case)
    return check.run_job(job).failure


def spoil(monkeypatch, name, change):
    """Passes the result of `hipattn.<name>` through `change`."""
    right = getattr(hipattn, name)
    monkeypatch.setattr(hipattn, name, lambda *args, **kwargs: change(right(*args, **kwargs)))


def test_unwritten_element_fails(monkeypatch):
    def leave_one(scores):
        scores[0, -1, -1] = torch.nan
        return scores

    spoil(monkeypatch, "indexer_scores", leave_one)
    assert "never written" in failure_of("empty-wmma-body", "matrix")


def test_small_error_fails(monkeypatch):
    spoil(monkeypatch, "conv1x1", lambda out: out * (1 + 1e-5))
    assert "the limit is" in failure_of("strided-1x1", "MultiQueryAttention2d")


def test_ignored_strides_fail(monkeypatch):
    right = hipattn.conv1x1
    monkeypatch.setattr(
        hipattn,
        "conv1x1",
        lambda x, *rest: right(x.as_strided(x.shape, torch.empty(x.shape).stride()), *rest),
    )
    assert "the limit is" in failure_of("strided-1x1", "MultiQueryAttention2d")


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        ("flash_attn", torch.bfloat16),
        ("sparse_attention", torch.bfloat16),
        ("sparse_fp8_decode", torch.uint8),
    ],
)
def test_over_read_fails(case, dtype, monkeypatch):
    def guard_too_soon(tensor):
        """The last element lies in the unmapped page."""
        if tensor.dtype != dtype:
            return tensor
        array = guard_pages.guarded_empty([tensor.numel() - 1], [1], tensor.dtype).zero_()
        kept.append(array)
        memory = (ctypes.c_char * tensor.nbytes).from_address(array.data_ptr())
        return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)

    kept = []
    monkeypatch.setattr(guard_pages, "guarded", guard_too_soon)
    assert failure_of("tail-over-read", case).startswith("RuntimeError")


def test_clamped_page_fails(monkeypatch):
    def clamped(q, k, v, block_table, right=hipattn.flash_attn_with_kvcache, **options):
        return right(q, k, v, block_table=block_table.clamp(0, len(k) - 1), **options)

    monkeypatch.setattr(hipattn, "flash_attn_with_kvcache", clamped)
    assert "is not NaN" in failure_of("bad-page", "kv_cache")


def test_hidden_key_that_is_read_fails(monkeypatch):
    def one_more(*args, window_size, right=hipattn.flash_attn_with_kvcache, **options):
        return right(*args, window_size=(window_size[0] + 1, -1), **options)

    monkeypatch.setattr(hipattn, "flash_attn_with_kvcache", one_more)
    assert "is NaN" in failure_of("hidden-nan", "kv_cache")


@pytest.mark.parametrize("op", ["conv1x1", "indexer_scores"])
def test_flushed_subnormals_fail(op, monkeypatch):
    def flushed(first, second, *rest, right=getattr(hipattn, op)):  # noqa: B008
        return right(*(x * (x.abs() >= torch.finfo(x.dtype).tiny) for x in (first, second)), *rest)

    monkeypatch.setattr(hipattn, op, flushed)
    assert "the limit is" in failure_of("flushed-subnormals", op)


def test_ignored_switch_fails(monkeypatch):
    monkeypatch.setattr(hipattn, "kernel_path", lambda path: contextlib.nullcontext())
    assert "the scalar path was forced, but the matrix path ran" in failure_of("backend-switch", "conv1x1")


class SpoiltBackward(TorchDispatchMode):
    """Passes one argument of a backward op through `change`."""

    def __init__(self, name, change, op="_flash_attn_backward"):
        super().__init__()
        self.name, self.change, self.op = name, change, getattr(torch.ops.hipattn, op).default

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is self.op:
            names = [argument.name for argument in func._schema.arguments]
            args = [self.change(x) if name == self.name else x for name, x in zip(names, args, strict=True)]
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("case", "op"), [("backward", "_flash_attn_backward"), ("sparse_backward", "_sparse_backward")]
)
def test_backward_that_chooses_again_fails(case, op):
    with SpoiltBackward("path", lambda path: "auto", op):
        assert "scalar path, but backward the matrix path" in failure_of("backend-switch", case)


def test_sparse_gradients_that_miss_the_last_entry_fail():
    with SpoiltBackward("indices", lambda indices: indices[..., :-1], "_sparse_backward"):
        assert "the limit is" in failure_of("tail-over-read", "sparse_backward")


def test_sparse_attention_that_reads_a_gap_as_a_key_fails(monkeypatch):
    def clamped(q, k, v, indices, right=hipattn.sparse_attention, **options):
        return right(q, k, v, indices.clamp(min=0), **options)

    monkeypatch.setattr(hipattn, "sparse_attention", clamped)
    assert "the limit is" in failure_of("tail-over-read", "sparse_attention")


def test_gradients_from_a_rounded_output_fail():
    with SpoiltBackward("out_residual", torch.zeros_like):
        assert "the limit is" in failure_of("loose-gradients", "flash_attn")


@pytest.mark.parametrize("op", ["conv1x1", "sparse_attention"])
def test_shared_gate_fails(op):
    with hipattn.kernel_path("scalar"):
        assert "fp16 took the scalar path" in failure_of("one-gate-for-all", op)


def test_compiled_bits_that_differ_fail(monkeypatch):
    monkeypatch.setattr(faults, "_compiled", lambda function, _: lambda q, *kv: function(q, *kv[::-1]))
    assert failure_of("compiled-strides", "permute") == "compiled and eager out differ"


def test_compiled_cases_stay_scalar_after_inductor_has_probed_the_cpu(monkeypatch):
    """A process that skips the probe could not compile vector code that it found in inductor's cache."""
    monkeypatch.setattr(cpu_vec_isa, "valid_vec_isa_list", lambda: [cpu_vec_isa.VecAVX2()])
    monkeypatch.setattr(cpu_vec_isa.VecAVX2, "__bool__", lambda self: True)  # as VNNI's remembered probe does
    _, (code,) = run_and_get_code(faults._compiled(lambda x: x + 1, "inductor"), torch.ones(64))
    assert "cpp_fused" in code
    assert "at::vec" not in code


def test_a_case_that_judges_nothing_fails(monkeypatch):
    monkeypatch.setitem(faults.FAULTS, "idle", [faults.Case("idle", lambda trial: None)])
    assert failure_of("idle", "idle") == "nothing was judged"


def test_passing_check_prints_its_table(capsys):
    assert main(["check", "zero-head-size", "--target", EMULATED, "--target", "gfx1030"]) == 0
    out, err = capsys.readouterr()
    rows = [line.split()[2:] for line in out.splitlines() if line.startswith("zero-head-size")]
    assert [(target, path, verdict) for target, path, _, _, verdict in rows] == [
        (EMULATED, "matrix", "ok"),
        ("gfx1030", "scalar", "ok"),
    ]
    assert all(0 < float(error) <= float(limit) for _, _, error, limit, _ in rows)
    assert "2 passed, 0 failed" in out
    assert "[2/2]" in err


@pytest.mark.parametrize(("path", "taken"), [("portable", "matrix"), ("scalar", "scalar")])
def test_check_takes_a_path(path, taken, tmp_path):
    file = tmp_path / "report.json"
    assert main(["check", "zero-head-size", "--target", EMULATED, "--path", path, "--json", str(file)]) == 0
    report = json.loads(file.read_text())
    assert (report["kernel_path"], report["check"]["cases"][0]["paths"]) == (path, [taken])


def test_a_report_can_go_to_a_stdout_that_is_a_file(capfd):
    assert main(["check", "zero-head-size", "--target", "gfx942", "--json", "/dev/stdout"]) == 0
    table, brace, rest = capfd.readouterr().out.partition("{")
    assert "1 passed" in table
    assert json.loads(brace + rest)["check"]["passed"] == 1


def test_a_case_that_raises_is_a_failed_row(monkeypatch, capsys):
    spoil(monkeypatch, "conv1x1", lambda out: 1 / 0)
    assert main(["check", "tail-over-read", "--target", EMULATED]) == 1
    out = capsys.readouterr().out
    assert f"tail-over-read: conv1x1 on {EMULATED}: ZeroDivisionError" in out
    assert "5 passed, 1 failed" in out


def test_default_targets_cover_each_kind_of_unit():
    families = {trial.Trial(target, "").device["family"] for target in check.DEFAULT_TARGETS}
    assert families == {"cdna3", "rdna3", "rdna4", "scalar32"}


def test_a_gpu_without_code_is_not_passed_over(monkeypatch, capsys):
    def refuse(index):
        raise RuntimeError("this GPU is gfx942, but hipattn was built for gfx90a")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(_C, "gpu_device", refuse)
    assert main(["check"]) == 1
    assert "built for gfx90a" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [["nonsense"], ["--target", "gfx1"]])
def test_unknown_name_lists_the_known(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", *arguments])
    error = capsys.readouterr().err.splitlines()[-1]
    assert arguments[-1] in error
    assert "tail-over-read" in error or EMULATED in error
