import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace

import torch

from hipattn import _C
from hipattn._cli import main


def line_of(text, start):
    (line,) = (line for line in text.splitlines() if line.startswith(start))
    return line[len(start) :].split()


def test_module_reports_build_and_emulator(tmp_path):
    environment = os.environ | {"HIPATTN_CACHE_DIR": str(tmp_path), "CXX": "no-such-compiler"}
    out = subprocess.check_output([sys.executable, "-m", "hipattn", "info"], env=environment, text=True)
    assert f"torch {torch.__version__}" in out
    assert (_C.TARGETS.split(";")[0] or _C.CPU_REASON) in " ".join(line_of(out, "targets built"))
    assert line_of(out, "emulator cache") == [str(tmp_path)]
    assert "no-such-compiler (not found" in out
    assert line_of(out, "emulated gfx1151") == ["rdna3", *["matrix", "matrix", "scalar"] * 4]
    assert line_of(out, "emulated gfx942") == ["cdna3", *["matrix"] * 11, "scalar"]
    assert line_of(out, "emulated gfx1030") == ["scalar32", *["scalar"] * 12]


def test_gpu_and_its_paths_are_listed(gpu, capsys):
    assert main(["info"]) == 0
    name, paths = (line for line in capsys.readouterr().out.splitlines() if line.startswith("GPU 0"))
    assert torch.cuda.get_device_name(0) in name
    assert paths.split()[2] == _C.gpu_device(0)["family"]


def test_gpu_without_code_is_explained(monkeypatch, capsys):
    def refuse(index):
        raise RuntimeError("this GPU is gfx942, but hipattn was built for gfx90a")

    properties = SimpleNamespace(name="Instinct", total_memory=2**36)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    monkeypatch.setattr(_C, "gpu_device", refuse)
    assert main(["info"]) == 0
    out = capsys.readouterr().out
    assert "Instinct, 64 GiB" in out
    assert "can't be used: this GPU is gfx942, but hipattn was built for gfx90a" in out
    assert "emulated gfx942" in out


def test_bad_emulator_setting_is_explained(monkeypatch, capsys):
    monkeypatch.setenv("HIPATTN_EMULATOR_SEED", "many")
    assert main(["info"]) == 0
    assert "can't be used: HIPATTN_EMULATOR_SEED" in capsys.readouterr().out
