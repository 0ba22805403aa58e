"""The group `sparse` of `python -m hipattn bench`, on small workloads."""

from dataclasses import replace

import pytest
import torch

import hipattn
from hipattn._cli import calls, fp8_records, gathering, implementations, workloads
from hipattn._cli.workloads import Sparse

CPU = torch.device("cpu")
SMALL = {
    name: replace(
        shape,
        batch=min(shape.batch, 2),
        queries=min(shape.queries, 5),
        keys=70,
        heads=3,
        topk=min(shape.topk, 19),
    )
    for name, shape in workloads.GROUPS["sparse"].items()
}
TRAIN = "train-sparse-h128"


@pytest.fixture
def run_sparse(run_bench, monkeypatch):
    monkeypatch.setattr(workloads, "GROUPS", {"sparse": SMALL})
    return run_bench


def test_runs_on_the_gpu(gpu, run_sparse):
    report = run_sparse("--path", gpu.path)
    assert report.status == 0, report.out
    for row in report.rows.values():
        assert list(row["peers"]) == ["eager"], row["absent_peers"]


def test_each_row_is_right_on_the_emulator_and_so_is_its_peer(times, run_sparse):
    with hipattn.testing.emulate("gfx942"):
        report = run_sparse()
    assert (report.status, list(report.rows)) == (0, list(SMALL)), report.out
    for row in report.rows.values():
        assert (row["path"], list(row["peers"])) == ("matrix", ["eager"]), row["absent_peers"]
        assert 0 < row["error"] <= row["limit"]


@pytest.mark.parametrize("name", ["mla-decode-h16", "sparse-decode-h128", TRAIN])
def test_chunks_and_samples_give_the_same_results(name, monkeypatch):
    monkeypatch.setattr(gathering, "_MOST_GATHERED_BYTES", 2 * 19 * 576 * 2)
    monkeypatch.setattr(calls, "_SAMPLED_ROWS", 3)
    ours, peers = implementations.implementations_for(SMALL[name], CPU)
    assert len(ours.expected[0].value) == min(3, SMALL[name].batch * SMALL[name].queries)
    assert not ours.accuracy(ours.run()).complaint
    found = ours.accuracy(peers["eager"](), lambda expected: 0.03 * calls.largest_finite(expected.value))
    assert not found.complaint


@pytest.mark.parametrize(("name", "count"), [("sparse-decode-h128", 2), ("sparse-prefill-v4", 2), (TRAIN, 3)])
def test_each_output_is_judged(name, count):
    ours = implementations.implementations_for(SMALL[name], CPU).ours
    outputs = ours.run()
    assert len(outputs) == count
    for wrong in outputs:
        assert ours.accuracy([1.1 * each if each is wrong else each for each in outputs]).complaint


def test_training_shows_its_multiple_of_the_forward(times, run_sparse):
    times += [5.0, 50.0, 42.0, 10.0, 84.0]
    report = run_sparse("sparse-prefill-h128", TRAIN)
    prefill, train = report.rows.values()
    assert (prefill["multiple_of_plain"], prefill["ratios"]["eager"]) == (None, 10)
    assert (train["plain_microseconds"], train["multiple_of_plain"], train["ratios"]["eager"]) == (10, 4.2, 2)
    assert " 4.20 " in report.out


def test_a_wrong_forward_gives_no_multiple(times, run_sparse, monkeypatch):
    def wrong_lse(*args, right=hipattn.sparse_attention, return_lse=False):
        out, lse = right(*args, return_lse=True)
        return (out, lse + 1) if return_lse else out

    monkeypatch.setattr(hipattn, "sparse_attention", wrong_lse)
    row = run_sparse(TRAIN, "--peers", "none").rows[TRAIN]
    assert row["failure"].startswith("without its backward pass, the error is")
    assert row["multiple_of_plain"] is None


def pages_in_order(q, cache, table, *rest):
    return q, cache, table.flatten().sort().values.view(table.shape), *rest


def one_scale(q, cache, *rest):
    cache = cache.clone()
    cache[..., 516:528] = cache[..., 512:516].repeat(1, 1, 1, 3)
    return q, cache, *rest


@pytest.mark.parametrize(
    ("name", "misread"), [("mla-decode-h16", pages_in_order), ("sparse-decode-h64", one_scale)]
)
def test_a_kernel_that_misreads_the_cache_fails(name, misread, times, run_sparse, monkeypatch):
    right = hipattn.flash_mla_with_kvcache
    monkeypatch.setattr(hipattn, "flash_mla_with_kvcache", lambda *args, **kw: right(*misread(*args), **kw))
    report = run_sparse(name, "--peers", "none")
    assert (report.status, "the limit is" in report.rows[name]["failure"]) == (1, True)


def test_records_hold_normal_keys():
    keys = fp8_records.keys_of(fp8_records.random(calls.Random(CPU), 200)).float()
    assert [part.std().item() for part in keys.split(64, 1)] == pytest.approx([1] * 9, abs=0.05)


def test_work_counts_listed_scores_and_each_listed_key_once():
    shape = Sparse("sparse_attention", 3, 2, 8, 5, topk=4)
    assert shape.flops == 2 * 3 * 2 * 5 * 4 * (576 + 512)
    q_and_out, lists, listed_keys = 2 * 5 * 1088 * 2, 2 * 4 * 4, 6
    assert shape.traffic == 3 * (q_and_out + lists + listed_keys * 1152)
    assert replace(shape, has_records=True).traffic == 3 * (q_and_out + lists + listed_keys * 656)
    dense, train = replace(shape, topk=0), replace(shape, backward=True)
    assert (dense.flops, dense.traffic) == (2 * shape.flops, 3 * (q_and_out + 8 * 1152))
    assert (train.flops, train.traffic) == (3.5 * shape.flops, 3 * shape.traffic)
