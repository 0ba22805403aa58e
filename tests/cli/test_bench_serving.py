"""The group `serving` of `python -m hipattn bench`, on small workloads."""

from dataclasses import replace

import pytest
import torch

import hipattn
from hipattn._cli import calls, implementations, machine, packages, paged_step, workloads
from hipattn._cli.workloads import Paged

CPU = torch.device("cpu")
SERVING = workloads.GROUPS["serving"]
MIXED = Paged((1, 5, 1), (300, 21, 3), 4, 2, 16, page_size=4)
SMALL = {
    "mixed": MIXED,
    "decode": replace(MIXED, queries=(1, 1, 1), page_size=1),
    "fp8": replace(MIXED, cache_dtype=torch.float8_e4m3fn),
}


@pytest.fixture
def run_serving(run_bench, monkeypatch):
    monkeypatch.setattr(workloads, "GROUPS", {"serving": SMALL})
    return run_bench


def test_runs_on_the_gpu(gpu, run_serving):
    report = run_serving("--path", gpu.path)
    assert report.status == 0, report.out
    for row in report.rows.values():
        assert set(row["peers"]) - {"bf16"}, row["absent_peers"]
    assert "bf16" in report.rows["fp8"]["peers"]


@pytest.mark.parametrize("name", SERVING)
def test_peers_compute_what_we_do(name):
    shape = SERVING[name]
    ends = (shape.queries[0], min(shape.queries[-1], 9))
    ours, peers = implementations.implementations_for(replace(shape, queries=ends, keys=(37, 18)), CPU)
    assert not ours.accuracy(ours.run()).complaint
    for peer in peers.keys() - {"varlen", *packages.MODULES}:  # These have kernels only for GPUs.
        found = ours.accuracy(peers[peer](), lambda expected: 0.03 * calls.largest_finite(expected.value))
        assert not found.complaint, peer


@pytest.mark.parametrize("name", SMALL)
def test_varlen_gets_each_sequence_packed(name, times, run_serving, monkeypatch):
    def packed(q, k, v, starts, longest, causal):
        assert longest == tuple(each.diff().max() for each in starts)
        return hipattn.flash_attn_varlen_func(q, k, v, *starts, *longest, causal=causal)

    monkeypatch.setattr(paged_step, "packed_flash_attention", packed)
    row = run_serving(name, "--peers", "varlen").rows[name]
    assert list(row["peers"]) == ["varlen"], row["absent_peers"]


def test_work_counts_visible_scores_and_cached_tokens():
    shape = Paged((1, 3), (7, 5), 4, 2, 8)
    assert shape.flops == 4 * 4 * (7 + 3 + 4 + 5) * 8
    q_and_out, k_and_v = 2 * 4 * 4 * 8, 2 * 12 * 2 * 8
    assert shape.traffic == 2 * q_and_out + 2 * k_and_v
    assert replace(shape, cache_dtype=torch.float8_e4m3fn).traffic == 2 * q_and_out + k_and_v


def test_a_row_has_the_fields_and_figures_of_any_other(times, run_bench, monkeypatch):
    other = run_bench("conv").rows["conv"]
    monkeypatch.setattr(workloads, "GROUPS", {"serving": SMALL})
    times += [10.0, 30.0, 15.0, 100.0, 0.1]
    row = run_bench("fp8").rows["fp8"]
    assert row.keys() == other.keys()
    assert row["ratios"] == {"fastest": 1.5, "flash": 3, "bf16": 1.5}
    assert row["gigabytes_per_second"] == pytest.approx(SMALL["fp8"].traffic / 10e3)
    assert row["share_of_ceiling"] > 0


def test_the_cache_is_paged_as_the_row_says(monkeypatch):
    right, seen = hipattn.flash_attn_varlen_func, []
    monkeypatch.setattr(
        hipattn,
        "flash_attn_varlen_func",
        lambda *args, **kw: seen.append((args[1], kw)) or right(*args, **kw),
    )
    implementations.implementations_for(SMALL["fp8"], CPU).ours.run()
    ((k, options),) = seen
    assert (k.shape, k.dtype) == ((75 + 6 + 1, 4, 2, 16), torch.float8_e4m3fn)
    table = options["block_table"].tolist()
    pages = table[0] + table[1][:6] + table[2][:1]
    assert pages != sorted(pages) == list(range(len(k)))


def test_a_long_sequence_is_held_to_its_own_limit():
    ours = implementations.implementations_for(MIXED, CPU).ours
    long, *others = ours.run()
    assert ours.accuracy([long + ours.expected[-1].limit / 2, *others]).complaint


@pytest.mark.parametrize("name", ["block_table", "k_descale", "v_descale"])
def test_a_kernel_that_misreads_an_argument_fails(name, times, run_serving, monkeypatch):
    def misread(*args, right=hipattn.flash_attn_varlen_func, **options):
        return right(*args, **options | {name: torch.ones_like(options[name])})

    monkeypatch.setattr(hipattn, "flash_attn_varlen_func", misread)
    report = run_serving("fp8", "--peers", "none")
    assert (report.status, "the limit is" in report.rows["fp8"]["failure"]) == (1, True)


def test_outputs_that_share_memory_count_once(monkeypatch):
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda: {"requested_bytes.all.peak": 100})
    assert machine.with_extra_memory(lambda: torch.zeros(10).split(2))[1] == 60
