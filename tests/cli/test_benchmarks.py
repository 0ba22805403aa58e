"""The scripts of benchmarks/ that need a GPU, on CPU tensors with stand-ins for its clock and counts."""

import contextlib
import runpy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from hipattn._cli import machine, timing, workloads
from hipattn._cli.workloads import Attention, Conv, Indexer, Paged, Sparse
from tests import PROJECT

BENCHMARKS = PROJECT / "benchmarks"


@pytest.fixture
def rows_of(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Stand-in")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)

    def run(name, *arguments, **options):
        monkeypatch.setattr("sys.argv", [name, *arguments])
        runpy.run_path(str(BENCHMARKS / name))["main"](**options)
        return [line.split() for line in capsys.readouterr().out.splitlines()[3:]]

    return run


def stand_in_for_graphs(monkeypatch, outputs_of):
    """A call takes as many microseconds as its output has elements."""

    def replay(run):
        outputs = outputs_of(run)
        return SimpleNamespace(outputs=outputs, median_microseconds=lambda flush: outputs[0].numel())

    shapes = {"a": Attention(1, 2, 2, 4, 9, 32), "c": Conv(1, 8, 2, 2, 16), "i": Indexer(1, 1, 10)}
    monkeypatch.setattr(workloads, "GROUPS", {"all": shapes})
    monkeypatch.setattr(timing, "timing_stream", lambda: contextlib.nullcontext(torch.empty(0)))
    monkeypatch.setattr(timing, "Replay", replay)


def test_cliffs_sets_each_neighbour_beside_its_workload(rows_of, monkeypatch):
    stand_in_for_graphs(monkeypatch, lambda run: run())
    *rows, _, median = rows_of("cliffs.py")
    assert " ".join(median) == "The median of 6 changes costs +5%."
    costs = [(row[0], row[-1]) for row in rows]
    assert costs == [("a", "+25%"), ("a", "-25%"), ("c", "+0%"), ("c", "+50%"), ("i", "+10%"), ("i", "+0%")]


def test_cliffs_can_take_its_own_shapes_in_place_of_the_workloads(rows_of, monkeypatch):
    stand_in_for_graphs(monkeypatch, lambda run: run())
    *rows, _, _ = rows_of("cliffs.py", "--others", others={"other": Conv(1, 8, 2, 2, 32)})
    assert [(row[0], row[-1]) for row in rows] == [("other", "+0%"), ("other", "+25%")]


def test_cliffs_lengthens_each_paged_sequence():
    neighbours = runpy.run_path(str(BENCHMARKS / "cliffs.py"))["neighbours"]
    assert dict(neighbours(Paged((1, 4), (16, 9)))) == {
        "1 more token": Paged((1, 4), (17, 10)),
        "head size 8 less": Paged((1, 4), (16, 9), size=120),
    }


def test_cliffs_keeps_the_head_size_of_a_sparse_row():
    neighbours = runpy.run_path(str(BENCHMARKS / "cliffs.py"))["neighbours"]
    shape = Sparse("flash_mla_with_kvcache", 2, 1, 64, 16, has_records=True)
    assert dict(neighbours(shape)) == {"1 more token": replace(shape, keys=65)}


def test_cliffs_times_no_wrong_result(rows_of, monkeypatch):
    stand_in_for_graphs(monkeypatch, lambda run: [output + 1 for output in run()])
    with pytest.raises(SystemExit, match="the error is"):
        rows_of("cliffs.py")


def test_host_time_runs_each_pair(rows_of):
    rows = rows_of("host_time.py", "--rounds=1", "--calls=1", device="cpu")
    assert [row[0] for row in rows] == ["sdpa", "flash_attn_func", "sdpa", "conv1x1", "conv1x1"]


def test_memory_growth_runs_each_op_at_both_lengths(rows_of, monkeypatch):
    def size_of_output(call):
        result = call()
        return result, (result if isinstance(result, torch.Tensor) else result[0]).numel() << 20

    monkeypatch.setattr(machine, "with_extra_memory", size_of_output)
    rows = rows_of("memory_growth.py", "--tokens=3", device="cpu")
    assert [float(row[-1]) / float(row[-2]) for row in rows] == [10, 10, 1, 10, 100, 10]
