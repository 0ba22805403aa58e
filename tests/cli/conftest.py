"""Runs `bench` on small workloads, with or without a GPU."""

import contextlib
import json
from types import SimpleNamespace

import pytest
import torch

from hipattn._cli import bench, ceilings, implementations, machine, main, packages, timing, workloads
from hipattn._cli.masks import Mask
from hipattn._cli.workloads import Attention, Conv, Indexer

CPU = torch.device("cpu")
SMALL = {
    "attend": {
        "causal": Attention(2, 4, 2, 400, 400, 16, causal=True),
        "masked": Attention(1, 2, 2, 24, 24, 16, torch.float32, "bhds", mask=Mask("shared-bias")),
    },
    "train": {"backward": Attention(2, 4, 2, 24, 24, 16, causal=True, backward=True)},
    "others": {"conv": Conv(2, 16, 5, 6, 8, "crop"), "indexer": Indexer(2, 5, 9, causal=True, pos0=2)},
}


@pytest.fixture
def no_packages(monkeypatch):
    """So that the peers are the same on every machine."""
    monkeypatch.setattr(packages, "is_installed", lambda peer: False)


@pytest.fixture
def run_bench(monkeypatch, tmp_path, capsys, no_packages):
    monkeypatch.setattr(workloads, "GROUPS", SMALL)

    def run(*names):
        status = main(["bench", *names, "--json", str(tmp_path / "report.json")])
        report = json.loads((tmp_path / "report.json").read_text())
        rows = {row["name"]: row for row in report["workloads"]}
        return SimpleNamespace(status=status, rows=rows, groups=report["groups"], out=capsys.readouterr().out)

    return run


@pytest.fixture
def times(monkeypatch):
    """Stands in for the GPU. Measurements take their times from this list, and then are 1."""
    times = []

    def replay(run):
        return SimpleNamespace(
            outputs=run(), median_microseconds=lambda flush: times.pop(0) if times else 1.0
        )

    monkeypatch.setattr(timing, "Replay", replay)
    monkeypatch.setattr(timing, "timing_stream", lambda: contextlib.nullcontext(torch.empty(0)))
    monkeypatch.setattr(ceilings, "_SIDE", 10)
    monkeypatch.setattr(machine, "current_gpu", lambda: {"target": "gfx942"})
    monkeypatch.setattr(machine, "with_extra_memory", lambda call: (call(), 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Stand-in")
    monkeypatch.setattr(
        bench, "implementations_for", lambda shape, device: implementations.implementations_for(shape, CPU)
    )
    return times
