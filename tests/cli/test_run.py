"""`python -m hipattn run`, beside what Python alone gives the same program."""

import os
import subprocess
import sys

import pytest

from hipattn._cli import main

PROGRAM = """
import os, sys, threading, torch, hipattn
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
ARGUMENTS = ["-m", "--", "--help", "--he", "run", ""]


def run(*command, folder):
    # Without the working folder, so that the program's own must be added.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    options = {"cwd": folder, "env": environment, "input": "typed\n", "text": True, "capture_output": True}
    return subprocess.run([sys.executable, "-m", "hipattn", "run", *command], **options)


@pytest.mark.emulated
@pytest.mark.parametrize(("start", "inside"), [(["app/program.py"], "."), (["-m", "program"], "app")])
def test_the_program_is_patched_and_otherwise_runs_as_usual(start, inside, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/neighbour.py").touch()
    (tmp_path / "app/program.py").write_text(PROGRAM, "utf-8-sig", newline="\r\n")
    result = run(*start, *ARGUMENTS, folder=tmp_path / inside)
    assert (result.returncode, result.stdout) == (7, f"__main__ True {ARGUMENTS} typed\n"), result.stderr
    assert result.stderr.endswith("hipattn:\n     1 taken  scaled_dot_product_attention\n")


def test_an_error_is_the_programs_own(tmp_path):
    (tmp_path / "program.py").write_text("open('missing')")
    result = run("program.py", folder=tmp_path)
    assert result.returncode == 1
    assert "Traceback" in result.stderr and "FileNotFoundError" in result.stderr
    assert result.stderr.endswith("no calls of scaled_dot_product_attention or conv2d\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "required: PROGRAM"), (["-m"], "required: PROGRAM"), (["missing.py"], "no file missing.py")],
)
def test_a_missing_program_is_named(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    assert message in capsys.readouterr().err
