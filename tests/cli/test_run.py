"""`python -m hipattn run`, beside what Python alone gives the same program."""

import os
import py_compile
import subprocess
import sys

import pytest

from hipattn._cli import launcher, main

PROGRAM = """
import os, sys, threading, hipattn, torch
import neighbour

def attend():
    threading.main_thread().join()
    with hipattn.testing.emulate("gfx942"):
        torch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 1, 4, 16))

os.chdir("/")
print(__name__, os.path.exists(__file__), sys.argv[1:], input())
threading.Thread(target=attend).start()
sys.exit(7)
"""
LOADS_TORCH = """
import importlib.util, sys
importlib.util.find_spec("torch")
was_loaded = "torch" in sys.modules
import torch.nn.functional
print(was_loaded, "hipattn" in sys.modules, sys.flags.utf8_mode, sys.stdout.write_through)
open("missing")
"""
LOOKS_AROUND = """
import atexit, io, multiprocessing, pickle, signal, sys
class State: pass
if __name__ == "__main__":
    print(sys.argv, sys.path, __file__, __package__, __builtins__)
    atexit.register(lambda: print(pickle.dumps(State()), sys.argv))
    """
ARGUMENTS = ["-m", "--", "--help", "--he", "run", ""]


def run(*command, folder, start=("-m", "hipattn", "run")):
    # Without the working folder, so that the program's own must be added.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    options = {"cwd": folder, "env": environment, "input": "typed\n", "text": True, "capture_output": True}
    return subprocess.run([sys.executable, *start, *command], **options)


@pytest.mark.emulated
@pytest.mark.parametrize(("start", "inside"), [(["app/program.py"], "."), (["-m", "program"], "app")])
def test_the_program_is_patched_and_otherwise_runs_as_usual(start, inside, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/neighbour.py").touch()
    (tmp_path / "app/program.py").write_text(PROGRAM, "utf-8-sig", newline="\r\n")
    result = run(*start, *ARGUMENTS, folder=tmp_path / inside)
    assert (result.returncode, result.stdout) == (7, f"__main__ True {ARGUMENTS} typed\n"), result.stderr
    assert result.stderr.endswith("hipattn:\n     1 taken  scaled_dot_product_attention\n")


def test_the_program_loads_torch_itself_and_python_keeps_its_flags(tmp_path):
    (tmp_path / "program.py").write_text(LOADS_TORCH)
    result = run("program.py", folder=tmp_path, start=("-u", "-X", "utf8", "-m", "hipattn", "run"))
    assert (result.returncode, result.stdout) == (1, "False True 1 True\n")
    assert "FileNotFoundError" in result.stderr and "runpy" not in result.stderr
    assert result.stderr.endswith("no calls of scaled_dot_product_attention or conv2d\n")


@pytest.mark.parametrize(
    ("command", "ending"),
    [
        (["app/program.py", "a"], "sys.exit('words')"),
        (["app/program.py"], "signal.raise_signal(signal.SIGINT)"),
        (["app/program.py"], "sys.stderr = io.StringIO()"),
        (["app/program.py"], "print(multiprocessing.get_context('spawn').Pool(1).apply(type, [State()]))"),
        (["app/program.py"], "1 / 0"),
        (["app/program.py"], "("),
        (["app/program.pyc"], "pass"),
        (["app", "a"], "pass"),
        (["-m", "app.program", "a"], "pass"),
        (["-m", "app"], "pass"),
        (["-m", "missing"], "pass"),
    ],
)
def test_a_program_sees_and_ends_as_under_python(command, ending, tmp_path):
    """Through the launcher alone, which spares the import of torch."""
    (tmp_path / "app").mkdir()
    for name in ("program", "__main__"):
        (tmp_path / f"app/{name}.py").write_text(LOOKS_AROUND + ending)
    py_compile.compile(tmp_path / "app/program.py", tmp_path / "app/program.pyc", quiet=2)
    plain = run(*command, folder=tmp_path, start=())
    words = ["module", *command[1:]] if command[0] == "-m" else ["path", *command]
    ours = run(*words, folder=tmp_path, start=[launcher.__file__])
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    report = ["hipattn:", "this process did not import torch"]
    last = plain.stderr.splitlines()[-1:] + report
    assert ours.stderr.splitlines()[-len(last) :] == last


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "required: PROGRAM"), (["-m"], "required: PROGRAM"), (["missing.py"], "no file missing.py")],
)
def test_a_missing_program_is_named(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    assert message in capsys.readouterr().err
