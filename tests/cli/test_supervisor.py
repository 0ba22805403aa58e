"""The commands survive a worker that dies, hangs or loses its GPU, and name what it was doing."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from functools import partial

import pytest
import torch

import hipattn
from hipattn._cli import faults, main, saving, supervisor, tasks

OPTIONAL = tasks.Phase("a peer", is_optional=True)
MESSAGE = "Memory access fault by GPU node-1"
together = threading.Barrier(2)


@pytest.fixture(autouse=True)
def plant(monkeypatch):
    """Has each worker run a function of this file first."""
    no_core = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    program = supervisor._PROGRAM
    monkeypatch.setattr(supervisor, "_PROGRAM", f"{no_core}; {program}")
    return lambda function: monkeypatch.setattr(
        supervisor, "_PROGRAM", f"{no_core}; import {__name__}; {__name__}.{function.__name__}(); {program}"
    )


def abort(*args):
    print(MESSAGE, file=sys.stderr, flush=True)
    os.abort()


def spoil_the_gpu():
    """As a kernel does: the error comes with the next wait, and with each one after it."""

    def synchronize():
        raise RuntimeError("HIP error: an illegal memory access was encountered")

    tasks._synchronize = synchronize


def during(phase, fault):
    if failure := tasks.failure_of(phase):
        return f"did without: {failure}"
    with tasks.in_phase(phase):
        return fault()


def outcomes_of(*runs, timeout=60, **options):
    found = {}
    supervisor.run([tasks.Task(run, **options) for run in runs], timeout, found.__setitem__)
    return [found[index] for index in range(len(runs))]


def compile_a_kernel(folder):
    os.environ["HIPATTN_CACHE_DIR"] = str(folder)
    print("a warning", file=sys.stderr, flush=True)
    with hipattn.testing.emulate("gfx1030"):
        hipattn.merge_attention(*[torch.ones(1, 1, 1, 8), torch.ones(1, 1, 1)] * 2)
    return len(list(folder.rglob("*.so")))


def test_a_worker_is_heard_except_when_the_emulator_compiles(tmp_path, capsys):
    assert outcomes_of(partial(compile_a_kernel, tmp_path), timeout=600) == [1]
    assert capsys.readouterr().err == "a warning\n"


def test_one_process_serves_until_a_fault_and_each_fault_has_its_cause():
    first, second, sticky, third, peer, killed = outcomes_of(
        os.getpid,
        os.getpid,
        partial(during, tasks.KERNELS, spoil_the_gpu),
        os.getpid,
        partial(during, OPTIONAL, partial(signal.raise_signal, signal.SIGSEGV)),
        partial(during, tasks.KERNELS, partial(signal.raise_signal, signal.SIGKILL)),
    )
    assert first == second != third != os.getpid()
    assert (sticky.is_ours, "illegal memory access" in str(sticky)) == (True, True)
    assert peer.startswith("did without: the process died of signal 11")
    assert (killed.is_ours, "out of memory" in str(killed)) == (False, True)


def test_a_fault_has_its_own_lines_however_far_the_worker_runs_ahead():
    def record(index, outcome):
        found.append(outcome)
        time.sleep(0.5)

    found = []
    runs = partial(os.write, 2, b"an earlier\nwarning"), partial(during, tasks.KERNELS, abort)
    supervisor.run(list(map(tasks.Task, runs)), 60, record)
    assert (MESSAGE in str(found[1]), "earlier" in str(found[1]), "warning" in str(found[1])) == (
        True,
        False,
        False,
    )


def test_a_hang_ends_its_process_and_a_gpu_that_stays_lost_fails_nothing(monkeypatch):
    def record(index, outcome):
        found.append(outcome)
        monkeypatch.setattr(supervisor, "_PROGRAM", "raise SystemExit('no device')")

    found = []
    runs = [partial(during, tasks.KERNELS, partial(time.sleep, 600)), os.getpid, os.getpid]
    supervisor.run(list(map(tasks.Task, runs)), 2, record)
    assert [(failure.is_ours, "hung" in str(failure), "no device" in str(failure)) for failure in found] == [
        (True, True, False),
        *[(False, False, True)] * 2,
    ]


def meet_and_then(action):
    if threading.current_thread() is not threading.main_thread():
        together.wait()
        if action is not abort:
            time.sleep(600)
    return action()


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two threads")
def test_a_fault_among_threads_is_traced_to_its_task():
    runs = (partial(during, tasks.KERNELS, partial(meet_and_then, action)) for action in (str, abort))
    innocent, guilty = outcomes_of(*runs, on_gpu=False, can_share=True)
    assert (innocent, guilty.is_ours) == ("", True)


def plant_an_abort():
    hipattn.conv1x1 = abort


def plant_a_gpu_fault():
    def index_past_the_end(x, *rest):
        return x.flatten()[torch.tensor([x.numel()], device=x.device)]

    hipattn.conv1x1 = index_past_the_end


def check_with_a_fault(target, tmp_path, capsys):
    path = tmp_path / "report.json"
    assert main(["check", "tail-over-read", "--target", target, "--json", str(path)], supervised=True) == 1
    assert "5 passed, 1 failed" in capsys.readouterr().out
    report = json.loads(path.read_text())
    (failed,) = (case for case in report["check"]["cases"] if case["failure"])
    assert (failed["case"], "unfinished" in report) == ("tail-over-read: conv1x1", False)
    return failed["failure"]


def test_check_names_the_case_that_aborted_and_goes_on(plant, monkeypatch, tmp_path, capsys):
    plant(plant_an_abort)
    in_turn = [replace(case, traces=True) for case in faults.FAULTS["tail-over-read"]]
    monkeypatch.setitem(faults.FAULTS, "tail-over-read", in_turn)
    assert MESSAGE in check_with_a_fault("gfx942", tmp_path, capsys)


@pytest.mark.parametrize("gpu", ["gpu"], indirect=True)
def test_check_survives_a_real_gpu_fault(gpu, plant, tmp_path, capsys):
    plant(plant_a_gpu_fault)
    check_with_a_fault("gpu", tmp_path, capsys)


def test_a_save_that_is_killed_leaves_the_old_file_and_frees_the_lock(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    script = f"""
import os, pathlib, runpy
os.fsync = lambda descriptor: os.kill(os.getpid(), 9)
runpy.run_path({saving.__file__!r})["replace"](pathlib.Path({str(path)!r}), lambda: b"new")
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    saving.replace(path, lambda: path.read_bytes() + b", and more")
    assert path.read_text() == "old, and more"
