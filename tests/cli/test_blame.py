"""`check` blames the kernels for nothing that torch, the driver or the machine did."""

import ctypes
import gc
import json
from types import SimpleNamespace

import pytest
import torch

import hipattn
from hipattn._cli import calls, check, faults, main, reference, tasks
from hipattn._testing import accuracy, gpu_guard_pages, guard_pages

EMULATED = "gfx942"


def row_of(fault, case, target=EMULATED):
    return check.run_job(next(job for job in check.jobs_for([fault], [target]) if job.case_name == case))


def raising(error):
    def function(*args, **kwargs):
        raise error

    return function


def test_without_inductor_the_compiled_cases_still_run(monkeypatch, fresh_compiler):
    from torch._inductor import compile_fx

    monkeypatch.setattr(compile_fx, "compile_fx", raising(RuntimeError("Cannot find a working triton")))
    row = row_of("compiled-strides", "permute")
    assert (row.verdict, row.note.startswith("compiled with aot_eager")) == ("ok", True)


def test_without_a_compiler_the_emulator_is_refused_at_once(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert main(["check", "--target", EMULATED]) == 1
    out, err = capsys.readouterr()
    assert (out, "there is no no-such-compiler" in err) == ("", True)


def test_a_compiler_that_does_not_work_is_no_failure(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setenv("HIPATTN_CACHE_DIR", str(tmp_path))
    assert main(["check", "zero-head-size", "--target", EMULATED], supervised=True) == 3
    assert "0 passed, 0 failed, 1 skipped" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("place", "error"),
    [
        ((hipattn, "conv1x1"), torch.OutOfMemoryError("Tried to allocate 2 GiB")),
        ((hipattn, "conv1x1"), RuntimeError("launching Conv1x1 failed: out of memory")),
        ((calls.Random, "__call__"), RuntimeError("HIP error: invalid device function")),
        ((torch.nn.functional, "linear"), RuntimeError("HIPBLAS_STATUS_NOT_SUPPORTED")),
    ],
)
def test_a_case_that_can_not_run_is_skipped_and_replaces_no_result(place, error, monkeypatch, tmp_path):
    def run(*arguments):
        status = main(["check", *arguments, "--target", EMULATED, "--json", str(tmp_path / "report.json")])
        section = json.loads((tmp_path / "report.json").read_text())["check"]
        return status, section["passed"], section["failed"], section["skipped"]

    monkeypatch.setitem(faults.FAULTS, "tail-over-read", faults.FAULTS["tail-over-read"][1:2])
    assert run("zero-head-size") == (0, 1, 0, 0)
    with monkeypatch.context() as patch:
        patch.setattr(*place, raising(error))
        assert run("tail-over-read") == (3, 1, 0, 1)
    assert run("tail-over-read") == (0, 2, 0, 0)
    monkeypatch.setattr(*place, raising(error))
    assert run("tail-over-read") == (3, 2, 0, 0)


def test_an_output_of_the_wrong_shape_is_a_failure(monkeypatch):
    right = hipattn.conv1x1
    monkeypatch.setattr(hipattn, "conv1x1", lambda *args: right(*args)[:1])
    assert "has shape" in row_of("tail-over-read", "conv1x1").failure


@pytest.mark.parametrize("backend", [EMULATED, "gpu"], indirect=True)
@pytest.mark.parametrize("change", [lambda out: out * 1.5, lambda out: out * torch.nan, lambda out: 1 / 0])
@pytest.mark.parametrize(
    "case", [("single-query-gqa", "flash_attn"), ("backend-switch", "backward")], ids=str
)
def test_where_torch_is_wrong_on_the_gpu_the_cpu_judges(case, change, backend, monkeypatch):
    def attention(*args, **kwargs):
        out, lse = right(*args, **kwargs)
        is_moved = any(
            isinstance(mode, reference._OnCpu) for mode in torch.overrides._get_current_function_mode_stack()
        )
        return (out if is_moved else change(out)), lse

    right = accuracy.attention
    monkeypatch.setattr(accuracy, "attention", attention)
    monkeypatch.setattr(reference, "_is_on_gpu", lambda outputs: True)
    row = row_of(*case, backend.name)
    assert (row.verdict, row.note.startswith("judged on the CPU")) == ("ok", True), row


@pytest.mark.parametrize("case", ["flash_attn", "conv1x1", "indexer_scores"])
def test_each_op_can_be_judged_on_the_cpu(case, gpu, monkeypatch):
    monkeypatch.setattr(tasks, "failure_of", lambda phase: "planted" * (phase == reference._FIRST_REFERENCE))
    row = row_of("tail-over-read", case, "gpu")
    assert (row.verdict, row.note.startswith("judged on the CPU")) == ("ok", True), row


@pytest.mark.parametrize("backend", [EMULATED, "gpu"], indirect=True)
def test_a_wrong_kernel_fails_before_both_judges(backend, monkeypatch):
    right = hipattn.conv1x1
    monkeypatch.setattr(hipattn, "conv1x1", lambda *args: right(*args).mul_(1.5))
    monkeypatch.setattr(reference, "_is_on_gpu", lambda outputs: True)
    row = row_of("tail-over-read", "conv1x1", backend.name)
    assert ("the limit is" in row.failure, row.note) == (True, "")


def test_guard_pages_that_fail_are_left_out(monkeypatch):
    monkeypatch.setattr(guard_pages, "guarded", raising(RuntimeError("HIP error: invalid argument")))
    row = row_of("tail-over-read", "conv1x1")
    assert (row.verdict, row.note.startswith("ran without guard pages")) == ("ok", True)


@pytest.fixture
def hip(monkeypatch):
    """Stands in for HIP's virtual memory, and for the clock."""
    hip = SimpleNamespace(calls=[], failing=None, last_error=0, seconds=0, mapped_at=None, loses_writes=False)

    def call(name, *args):
        hip.calls.append(name)
        if name == "GetLastError":
            hip.last_error = 0
        elif name == hip.failing:
            hip.last_error = 1
            return 1
        elif name == "MemGetAllocationGranularity":
            ctypes.cast(args[0], ctypes.POINTER(ctypes.c_size_t))[0] = 4096
        elif name == "MemSetAccess":
            hip.mapped_at = hip.seconds
        return 0

    def view(mapping, device):
        class Memory(torch.Tensor):
            def data_ptr(self):
                return mapping.address

            def fill_(self, byte):
                is_visible = hip.seconds - hip.mapped_at >= 0.002 and not hip.loses_writes
                return super().fill_(byte) if is_visible else self

        return torch.zeros(mapping.__cuda_array_interface__["shape"], dtype=torch.uint8).as_subclass(Memory)

    def sleep(seconds):
        hip.seconds += seconds

    monkeypatch.setattr(torch.version, "hip", "7.2.0")
    monkeypatch.setattr(torch, "as_tensor", view)
    monkeypatch.setattr(gpu_guard_pages, "time", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(gpu_guard_pages, "_finish_work", lambda device: None)
    monkeypatch.setattr(gpu_guard_pages, "_driver_function", lambda name: lambda *args: call(name, *args))
    yield hip
    gc.collect()  # A mapping calls the driver as it goes.


def fenced_bytes():
    return gpu_guard_pages.fenced_bytes(100, torch.device("cuda", 0))


@pytest.mark.parametrize("name", ["MemAddressReserve", "MemCreate", "MemMap", "MemSetAccess"])
def test_a_failed_mapping_leaves_no_error_for_torchs_next_launch(name, hip):
    hip.failing = name
    with pytest.raises(OSError, match=name):
        fenced_bytes()
    assert hip.last_error == 0


def test_a_mapping_settles_before_its_use_and_its_addresses_are_not_used_again(hip):
    hip.failing = "MemUnmap"
    assert len(fenced_bytes()) == 8192
    gc.collect()
    assert (hip.calls[-3:], hip.last_error) == (["MemUnmap", "GetLastError", "MemRelease"], 0)


def test_a_mapping_that_loses_writes_is_refused(hip):
    hip.loses_writes = True
    with pytest.raises(OSError, match="does not keep"):
        fenced_bytes()
