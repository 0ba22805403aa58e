"""`python -m hipattn bench`. Most tests run it on small CPU tensors, with a clock that gives set times."""

import contextlib
import importlib.util
import json
import os
import re
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch

import hipattn
from hipattn._cli import (
    calls,
    implementations,
    machine,
    main,
    tasks,
    worker,
    workloads,
)
from hipattn._cli.workloads import Attention, Conv, Indexer

CPU = torch.device("cpu")
draws = pytest.mark.skipif(not importlib.util.find_spec("matplotlib"), reason="needs matplotlib")


def shrunk(workload):
    small = {"batch": 2, "queries": 20, "keys": 20, "tokens": 7, "height": 5, "width": 6, "pos0": 30}
    if getattr(workload, "page_size", 0):
        small["page_size"] = 4
    if getattr(workload, "topk", 0):
        small["topk"] = 6
    return replace(workload, **{name: size for name, size in small.items() if hasattr(workload, name)})


def test_runs_on_the_gpu(gpu, run_bench):
    report = run_bench("--path", gpu.path)
    assert report.status == 0, report.out
    for name in report.rows:
        assert report.rows[name]["microseconds"] > 0
        assert report.rows[name]["peers"], report.rows[name]["absent_peers"]
    with contextlib.suppress(ImportError):
        import triton  # noqa: F401

        assert "triton" in report.rows["indexer"]["peers"], report.rows["indexer"]["absent_peers"]


@pytest.mark.parametrize(
    ("name", "workload"),
    [row[1:] for row in workloads.select([]) if row[0] not in ("serving", "sparse")],
    ids=lambda x: str(x)[:16],
)
def test_peers_compute_what_we_do(name, workload):
    ours, peers = implementations.implementations_for(shrunk(workload), CPU)
    if isinstance(workload, Attention):
        peers = {"flash": peers["flash"]}  # torch has no other fused back end on the CPU
    assert not ours.accuracy(ours.run()).complaint
    for peer in peers.values():
        assert not ours.accuracy(
            peer(), lambda expected: 0.03 * calls.largest_finite(expected.value)
        ).complaint


@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_list_of_keys_is_judged_by_its_scores(is_sorted):
    ours, _ = implementations.implementations_for(Indexer(1, 2, 40, topk=6, sorted=is_sorted), CPU)
    [keys] = ours.run()
    assert bool(ours.accuracy([keys.flip(2)]).complaint) == is_sorted
    for wrong in ((keys + 1) % 40, keys[..., [0, 0, 2, 3, 4, 5]], keys - 40):
        assert ours.accuracy([wrong]).complaint


@pytest.mark.parametrize(
    ("workload", "flops"),
    [
        (Attention(2, 4, 2, 3, 5, 8), 4 * 2 * 4 * 15 * 8),
        (Attention(1, 1, 1, 3, 5, 8, causal=True), 4 * (3 + 4 + 5) * 8),
        (Attention(1, 1, 1, 5, 2, 8, causal=True, backward=True), 14 * (1 + 2) * 8),
        (Conv(2, 3, 5, 4, 7, stride=2), 2 * 2 * 3 * (3 * 2) * 7),
        (Indexer(1, 4, 3, causal=True, ratio=2, pos0=4), 2 * (2 + 3 + 3 + 3) * 64 * 128),
    ],
)
def test_flops_count_visible_scores(workload, flops):
    assert workload.flops == flops


def test_ratios_and_means(times, run_bench):
    times += [10.0, 20.0, 40.0, 5.0, 40.0]
    report = run_bench("others")
    assert report.status == 0
    assert report.rows["conv"]["ratios"] == {"fastest": 2, "conv2d": 2, "gemm": 4}
    assert report.rows["conv"]["tflops"] == pytest.approx(2 * 60 * 16 * 8 / 10e-6 / 1e12)
    assert report.groups["others"]["fastest"] == {"ratio": pytest.approx(4), "rows": 2}
    assert "conv2d 20.0 (2.00), gemm 40.0 (4.00)" in report.out
    assert "fastest 4.00, conv2d 2.00 (1 of 2 rows)" in report.out
    assert "Stand-in (gfx942)" in report.out
    assert report.out.endswith("It gains most on indexer, where it is 8.0 times as fast as eager.\n")


@pytest.mark.parametrize(("gemm", "copy", "share"), [(0.1, 0.1, 0.0768), (0.01, 1.0, 0.1968)])
def test_a_row_is_held_against_its_nearer_ceiling(gemm, copy, share, times, run_bench):
    """The row is 15,360 FLOP and 3,152 bytes, and the ceilings' are 2,000 and 1,600."""
    times += [10.0, 20.0, 40.0, gemm, copy]
    report = run_bench("conv")
    assert report.rows["conv"]["share_of_ceiling"] == pytest.approx(share, rel=0.01)
    assert f" {share:.0%} " in report.out


def test_peers_that_the_device_lacks_are_left_out(times, run_bench):
    report = run_bench("attend")
    assert report.status == 0
    for row in report.rows.values():
        assert (list(row["peers"]), list(row["absent_peers"])) == (["flash"], ["cudnn", "efficient"])


def test_the_table_has_a_column_for_flash(times, run_bench):
    times += [10.0, 12.5]
    heading, row = (
        line for line in run_bench("causal").out.splitlines() if line.startswith(("work", "causal"))
    )
    assert row[: heading.index("flash") + len("flash")].endswith(" 1.25")


@draws
def test_a_path_reaches_the_ops_the_report_and_the_chart(times, run_bench, tmp_path):
    with hipattn.testing.emulate("gfx942"):
        report = run_bench("conv", "--path", "scalar", "--chart", str(tmp_path / "chart.svg"))
    assert (report.status, report.rows["conv"]["path"]) == (0, "scalar")
    assert json.loads((tmp_path / "report.json").read_text())["kernel_path"] == "scalar"
    for heading in (report.out, (tmp_path / "chart.svg").read_text()):
        assert "(gfx942), on the scalar path" in heading


def test_rocm_gets_its_hidden_back_ends_and_else_unfused_attention(times, run_bench, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.delitem(implementations._SDPA_BACK_ENDS, "flash")
    assert list(run_bench("causal").rows["causal"]["peers"]) == ["math"]
    assert os.environ["TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"] == "1"


def test_check_and_bench_share_a_report_of_one_gpu(times, run_bench, monkeypatch, tmp_path):
    path = tmp_path / "report.json"
    assert main(["check", "zero-head-size", "--target", "gfx1030", "--json", str(path)]) == 0
    run_bench("conv")
    report = json.loads(path.read_text())
    assert (report["versions"]["torch"], report["device"]["target"]) == (torch.__version__, "gfx942")
    assert report["check"]["passed"] == len(report["check"]["cases"]) > 0
    assert {(case["target"], case["emulated"]) for case in report["check"]["cases"]} == {("gfx1030", True)}
    assert [row["name"] for row in report["workloads"]] == ["conv"]


def refusal_of(capsys, folder, *arguments):
    """The command must stop before any work, and change no file."""

    def files():
        return {path: path.is_file() and path.read_bytes() for path in folder.iterdir()}

    capsys.readouterr()
    before = files()
    assert main(list(map(str, arguments))) == 1
    out, err = capsys.readouterr()
    assert (out, files()) == ("", before)
    return err


COMMANDS = [("bench", "conv"), ("check", "zero-head-size", "--target", "gfx1030")]


@pytest.mark.parametrize("command", COMMANDS)
@draws
def test_another_machines_report_and_chart_are_kept(command, times, run_bench, monkeypatch, tmp_path, capsys):
    run_bench("conv", "--chart", str(tmp_path / "chart.svg"))
    monkeypatch.setattr(machine, "current_gpu", lambda: {"target": "gfx1201"})
    err = refusal_of(capsys, tmp_path, *command, "--json", tmp_path / "report.json")
    assert all(part in err for part in ("another machine", "gfx942", "gfx1201"))
    assert "another GPU" in refusal_of(capsys, tmp_path, "bench", "--chart", tmp_path / "chart.svg")


@pytest.mark.parametrize("command", COMMANDS)
@draws
def test_another_paths_report_and_chart_are_kept(command, times, run_bench, tmp_path, capsys):
    run_bench("conv", "--path", "portable", "--chart", str(tmp_path / "chart.svg"))
    assert "`--path portable`" in refusal_of(capsys, tmp_path, *command, "--json", tmp_path / "report.json")
    assert "or path" in refusal_of(capsys, tmp_path, "bench", "--chart", tmp_path / "chart.svg")


@pytest.mark.parametrize(
    "content", [b"notes", b"[]", b"null", b'{"name": 1}', b'{"versions": {"hip', b"\xff\x00", b"<svg />"]
)
def test_any_other_file_is_kept(content, times, run_bench, tmp_path, capsys):
    run_bench("conv")
    other = tmp_path / "other"
    other.write_bytes(content)
    for command in COMMANDS:
        assert "not a report" in refusal_of(capsys, tmp_path, *command, "--json", other)
    for source in (("--json", tmp_path / "new.json"), ("--from", tmp_path / "report.json")):
        assert "not a chart" in refusal_of(capsys, tmp_path, "bench", *source, "--chart", other)


@pytest.mark.parametrize("option", ["--from", "--json"])
def test_two_options_can_not_name_one_file(option, times, run_bench, tmp_path, capsys):
    run_bench("conv")
    report = tmp_path / "report.json"
    (tmp_path / "soft").symlink_to(report)
    (tmp_path / "hard").hardlink_to(report)
    (tmp_path / "dangling").symlink_to(tmp_path / "new")
    pairs = [(report, report), (report, "soft"), (report, "hard"), ("new", "new"), ("new", "dangling")]
    for first, second in pairs:
        err = refusal_of(capsys, tmp_path, "bench", option, tmp_path / first, "--chart", tmp_path / second)
        assert f"{option} and --chart both name" in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@draws
def test_a_run_adds_to_a_report_of_the_first_release(encoding, times, run_bench, tmp_path):
    times += [10.0, 20.0, 40.0]
    run_bench("conv", "causal")
    path = tmp_path / "report.json"
    earlier = json.loads(path.read_text()) | {"remark": "fan at full speed"}
    for row in earlier["workloads"]:
        del row["skipped"]
    del earlier["kernel_path"]
    path.write_text(json.dumps(earlier, indent=2), encoding, newline="\r\n")
    assert main(["bench", "--from", str(path), "--chart", str(tmp_path / "chart.svg")]) == 0

    report = run_bench("masked", "indexer", "--chart", str(tmp_path / "chart.svg"))
    assert list(report.rows) == ["causal", "masked", "conv", "indexer"]
    assert [report.rows["causal"], report.rows["conv"]] == earlier["workloads"]
    assert report.groups["attend"]["fastest"] == {"ratio": pytest.approx(2**0.5), "rows": 2}
    assert json.loads(path.read_text())["remark"] == "fan at full speed"


def test_a_failure_is_kept_when_its_row_is_run_again(times, run_bench, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(hipattn, "conv1x1", lambda *args: 1 / 0)
        failed = run_bench("conv").rows["conv"]
    assert run_bench("conv").rows["conv"]["failure"] == ""
    assert json.loads((tmp_path / "report.json").read_text())["earlier_failures"] == [failed]


def test_an_interrupted_run_keeps_its_rows_and_names_the_rest(times, run_bench, monkeypatch, tmp_path):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(hipattn, "indexer_scores", interrupt)
        with pytest.raises(KeyboardInterrupt):
            run_bench("others")
    report = json.loads((tmp_path / "report.json").read_text())
    assert ([row["name"] for row in report["workloads"]], report["unfinished"]) == (["conv"], ["indexer"])
    run_bench("indexer")
    assert "unfinished" not in json.loads((tmp_path / "report.json").read_text())


def test_a_disk_that_fills_up_keeps_the_report_and_the_table(times, run_bench, monkeypatch, tmp_path, capsys):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    def fill_the_disk(*args):
        monkeypatch.setattr(os, "fsync", fail)
        return right(*args)

    run_bench("causal")
    right = hipattn.conv1x1
    monkeypatch.setattr(hipattn, "conv1x1", fill_the_disk)
    report = run_bench("conv")
    assert (report.status, list(report.rows), "conv2d 1.0" in report.out) == (1, ["causal"], True)
    assert sorted(os.listdir(tmp_path)) == [".report.json.lock", "report.json"]


@pytest.mark.parametrize("place", [(hipattn, "conv1x1"), (calls, "limit_for")], ids=["kernel", "reference"])
@draws
def test_a_lack_of_memory_is_no_failure(place, times, run_bench, monkeypatch, tmp_path):
    def exhaust(*args):
        raise torch.OutOfMemoryError("HIP out of memory")

    monkeypatch.setattr(*place, exhaust)
    report = run_bench("others", "--chart", str(tmp_path / "chart.svg"))
    assert (report.status, report.rows["conv"]["failure"], "FAIL" in report.out) == (3, "", False)
    assert "out of memory" in report.rows["conv"]["skipped"]
    assert ">skipped<" in (tmp_path / "chart.svg").read_text()


def test_a_peer_that_spoils_the_gpu_is_named_and_costs_no_other(times, run_bench, monkeypatch):
    def fault(*args):
        spoilt.append(True)
        raise RuntimeError("HIP error: an illegal memory access was encountered")

    def in_new_process(*args, work=worker.work):
        spoilt.clear()
        return work(*args)

    spoilt = []
    monkeypatch.setattr(tasks, "gpu_is_lost", lambda: bool(spoilt))
    monkeypatch.setattr(worker, "work", in_new_process)
    monkeypatch.setattr(torch.nn.functional, "conv2d", fault)
    report = run_bench("conv")
    assert (report.status, list(report.rows["conv"]["peers"]), spoilt) == (0, ["gemm"], [])
    assert "illegal memory access" in report.rows["conv"]["absent_peers"]["conv2d"]


@draws
def test_chart_shows_each_ratio_and_can_be_drawn_again(times, run_bench, tmp_path):
    times += [10.0, 40.0, 50.0, 10.0, 5.0]
    drawn, again = tmp_path / "drawn.svg", tmp_path / "again.svg"
    run_bench("others", "--chart", str(drawn))
    svg = ElementTree.parse(drawn)
    assert {"others: conv", "4.00", "10.0, conv2d 40.0", "0.50"} <= set(svg.getroot().itertext())
    (left, right), (start, end) = (
        map(float, re.findall(r"[ML] (\S+)", bar.get("d"))[:2])
        for bar in svg.findall(".//{*}path[@clip-path]")
    )
    assert (start, right - left) == pytest.approx((left, 2 * (start - end)), abs=0.2)

    assert main(["bench", "--from", str(tmp_path / "report.json"), "--chart", str(again)]) == 0
    assert again.read_bytes() == drawn.read_bytes()


@draws
def test_a_chart_of_the_first_release_is_drawn_over(times, run_bench, tmp_path):
    path = tmp_path / "chart.svg"
    path.write_text(
        '<svg xmlns="http://www.w3.org/2000/svg">\r\n<text>hipattn on Stand-in (gfx942)</text>\r\n'
        "<text>The fastest peer&#x27;s time over hipattn&#x27;s. Above 1, hipattn is faster.</text></svg>",
        "utf-8-sig",
    )
    assert run_bench("conv", "--chart", str(path)).status == 0
    assert "others: conv" in path.read_text("utf-8")


def test_a_chart_without_matplotlib_is_refused_before_any_timing(times, monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in refusal_of(
        capsys, tmp_path, "bench", "--chart", tmp_path / "chart.svg"
    )


@pytest.mark.parametrize("content", ["", "[]", '{"check": {}}'])
def test_chart_of_another_file_is_refused(content, tmp_path, capsys):
    (tmp_path / "other.json").write_text(content)
    assert main(["bench", "--from", str(tmp_path / "other.json"), "--chart", str(tmp_path / "out.svg")]) == 1
    assert "holds no results" in capsys.readouterr().err
    assert not (tmp_path / "out.svg").exists()


def test_backward_rows_check_gradients(times, run_bench, monkeypatch):
    assert run_bench("backward").status == 0
    right = torch.autograd.grad

    def doubled(out, *args):
        """Spares the references, which take one sequence."""
        return [grad * out.size(0) for grad in right(out, *args)]

    monkeypatch.setattr(torch.autograd, "grad", doubled)
    assert "the limit is" in run_bench("backward").rows["backward"]["failure"]


def test_wrong_peer_is_left_out(times, run_bench, monkeypatch):
    monkeypatch.setattr(torch, "baddbmm", lambda bias, weight, x: weight @ x * 2)
    row = run_bench("conv").rows["conv"]
    assert list(row["peers"]) == ["conv2d"]
    assert "the limit is" in row["absent_peers"]["gemm"]


@pytest.mark.parametrize("change", [lambda out: out + 1, lambda out: out * torch.nan, lambda out: 1 / 0])
def test_failing_row_has_no_ratio_and_stops_no_other(change, times, run_bench, monkeypatch):
    right = hipattn.conv1x1
    monkeypatch.setattr(hipattn, "conv1x1", lambda *args: change(right(*args)))
    report = run_bench("others")
    assert report.status == 1
    assert report.rows["conv"]["failure"] in report.out
    assert report.rows["conv"]["ratios"] == {}
    assert report.groups["others"]["fastest"]["rows"] == 1


def test_unwritable_json_fails_before_any_timing(times, tmp_path, capsys):
    assert main(["bench", "--json", str(tmp_path / "missing" / "report.json")]) == 1
    out, err = capsys.readouterr()
    assert (out, "missing" in err) == ("", True)


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench"]) == 1
    assert "there is no GPU" in capsys.readouterr().err
