"""flash-attn and aiter as peers of `python -m hipattn bench`, on stand-ins."""

import sys
from dataclasses import replace

import pytest
import torch

from hipattn._cli import calls, implementations, packages, workloads
from hipattn._cli.masks import Mask
from hipattn._cli.workloads import Attention, Paged, Sparse
from tests import PROJECT
from tests.cli import stand_ins

CPU = torch.device("cpu")
FLASH, AITER, TRITON = packages.MODULES
BASE = Attention(2, 4, 2, 11, 19, 16)
DECODE = replace(BASE, queries=1, causal=True)
PADDING, DOCUMENTS = Mask("padding", 0.6), Mask("documents", 7)
DENSE = {
    "plain": replace(BASE, layout="bhds"),
    "causal": replace(BASE, causal=True),
    "more-queries": replace(BASE, queries=23, causal=True),
    "window": replace(BASE, window=(3, 1)),
    "alibi": replace(BASE, alibi=True, causal=True),
    "causal-mask": replace(BASE, mask=Mask("causal")),
    "padding": replace(BASE, mask=PADDING),
    "documents": replace(BASE, mask=DOCUMENTS, window=(3, -1), alibi=True),
    "documents-more-queries": replace(BASE, mask=DOCUMENTS, queries=23),
    "decode": replace(DECODE, window=(5, 0), alibi=True, layout="bhds"),
    "padded-decode": replace(DECODE, mask=PADDING),
    "documents-decode": replace(DECODE, mask=DOCUMENTS),
}
PAGED = Paged((1, 1, 1), (300, 21, 3), 4, 2, 16, page_size=256)
FP8 = replace(PAGED, cache_dtype=torch.float8_e4m3fn)
MLA = Sparse("flash_mla_with_kvcache", 2, 1, 70, 2, topk=0)
ALIGNMENT = "align to another key"
# Each shape, and for each peer the words of its refusal, if it refuses.
CASES = {
    **{name: (shape, {FLASH: "", AITER: ""}) for name, shape in DENSE.items()},
    **{
        f"train-{name}": (replace(shape, backward=True), {FLASH: "", AITER: ""})
        for name, shape in DENSE.items()
    },
    "softcap": (replace(BASE, softcap=0.5, causal=True), {FLASH: "", AITER: ""}),
    "softcap-decode": (replace(DECODE, softcap=0.5), {FLASH: "", AITER: ""}),
    "train-softcap": (replace(BASE, softcap=0.5, backward=True), {FLASH: "", AITER: "has no softcap"}),
    "shared-bias": (replace(BASE, mask=Mask("shared-bias")), {FLASH: "no mask", AITER: ""}),
    "capped-bias": (replace(BASE, mask=Mask("shared-bias"), softcap=9), {AITER: "no mask"}),
    **{
        kind: (replace(BASE, mask=Mask(kind, 0.5)), {FLASH: "no mask", AITER: "no mask"})
        for kind in ("random", "blocks", "bias")
    },
    "padded-causal": (replace(BASE, mask=PADDING, causal=True), {FLASH: ALIGNMENT, AITER: ALIGNMENT}),
    "padded-window": (replace(DECODE, mask=PADDING, window=(9, 0)), {FLASH: ALIGNMENT, AITER: ALIGNMENT}),
    "padded-alibi": (replace(BASE, mask=PADDING, alibi=True), {FLASH: ALIGNMENT, AITER: ALIGNMENT}),
    "paged": (PAGED, {FLASH: "", AITER: "", TRITON: ""}),
    "speculative": (replace(PAGED, queries=(3, 3, 3)), {FLASH: "", AITER: "one query", TRITON: ""}),
    "mixed": (replace(PAGED, queries=(1, 5, 2)), {FLASH: "", AITER: "one query", TRITON: ""}),
    "small-pages": (replace(PAGED, page_size=16), {FLASH: "multiple of 256", AITER: "", TRITON: ""}),
    "odd-pages": (replace(PAGED, page_size=48), {AITER: "divide 256", TRITON: ""}),
    "fp8": (FP8, {FLASH: "no fp8", AITER: "", TRITON: ""}),
    "mla": (MLA, {AITER: ""}),
    "sparse-prefill": (Sparse("flash_mla_sparse_fwd", 1, 3, 70, 2, topk=9), {AITER: ""}),
    "records": (replace(MLA, topk=9, has_records=True), {AITER: "plain keys"}),
    "train-sparse": (Sparse("sparse_attention", 1, 3, 70, 2, topk=9, backward=True), {AITER: "forward"}),
}


@pytest.fixture(autouse=True)
def no_packages(monkeypatch):
    """In place of the usual one, so that a test can add packages, which this then forgets."""

    def take():
        names = [name for name in sys.modules if name.partition(".")[0] in packages.MODULES.values()]
        return {name: sys.modules.pop(name) for name in names}

    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    earlier = take()
    yield
    take()
    sys.modules.update(earlier)


@pytest.fixture
def installed(no_packages):
    sys.modules.update(stand_ins.flash_attn() | stand_ins.aiter())


@pytest.fixture
def run_shape(times, run_bench, monkeypatch):
    def run(shape, *arguments):
        monkeypatch.setattr(workloads, "GROUPS", {"group": {"row": shape}})
        report = run_bench(*arguments)
        assert report.status == 0, report.out
        return report.rows["row"], report.out

    return run


def complaint(shape, peer):
    ours, peers = implementations.implementations_for(shape, CPU)
    outputs = peers[peer]()
    assert len(outputs) == 4 or not getattr(shape, "backward", False)
    return ours.accuracy(outputs, lambda expected: 0.02 * calls.largest_finite(expected.value)).complaint


@pytest.mark.parametrize(("shape", "refusals"), CASES.values(), ids=CASES)
def test_a_peer_computes_the_row_or_refuses_it(shape, refusals, installed):
    for peer, words in refusals.items():
        if words:
            with pytest.raises((NotImplementedError, AssertionError), match=words):
                complaint(shape, peer)
        else:
            assert not complaint(shape, peer), peer


@pytest.mark.parametrize("peer", [AITER, TRITON])
def test_aiter_keeps_the_rows_fp8_where_that_is_its_own(peer):
    sys.modules.update(stand_ins.aiter(torch.float8_e4m3fn))
    assert not complaint(FP8, peer)


@pytest.mark.parametrize("peer", [FLASH, AITER])
@pytest.mark.parametrize("mask", [None, DOCUMENTS])
def test_dropout_reaches_the_peer(peer, mask, installed, monkeypatch):
    seen = set()
    monkeypatch.setattr(torch, "dropout", lambda x, p, train: seen.add(p) or x)
    implementations.implementations_for(replace(DECODE, mask=mask, dropout=0.25), CPU).peers[peer]()
    assert seen == {0.25}


def test_an_earlier_report_gains_the_peers_once_they_are_installed(times, run_bench):
    earlier = run_bench("conv", "backward", "--peers", "gemm").rows
    sys.modules.update(stand_ins.flash_attn() | stand_ins.aiter())
    times += [10.0, 40.0, 20.0, 5.0]
    report = run_bench("causal")
    assert report.rows["causal"]["ratios"] == {"fastest": 0.5, "flash": 4, FLASH: 2, AITER: 0.5}
    assert {name: report.rows[name] for name in earlier} == earlier
    assert report.out.splitlines()[-3:] == [
        "It loses most on causal, where aiter is 2.0 times as fast.",
        "Beside flash-attn, hipattn is faster on 1 of 1 workloads, slower on 0, and within 10% on 0.",
        "Beside aiter, hipattn is faster on 0 of 1 workloads, slower on 1, and within 10% on 0.",
    ]


def test_a_missing_package_is_mentioned_only_if_it_is_asked_for(run_shape):
    sys.modules.update(flash_attn=None, aiter=None)
    assert "aiter" not in str(run_shape(BASE))
    assert "aiter is left out of row (ModuleNotFoundError" in run_shape(BASE, "--peers", "aiter")[1]


def test_a_package_that_fails_to_import_costs_only_its_column(run_shape, tmp_path, monkeypatch):
    (tmp_path / "aiter.py").write_text("raise OSError('no libamdhip64.so\\nmore')")
    monkeypatch.syspath_prepend(tmp_path)
    sys.modules.update(stand_ins.flash_attn())
    row, out = run_shape(BASE)
    assert list(row["peers"]) == ["flash", FLASH]
    assert out.endswith("aiter is left out of row (OSError: no libamdhip64.so).\n")


@pytest.mark.parametrize("shape", [BASE, PAGED])
@pytest.mark.parametrize("arguments", [[], ["--peers", FLASH]])
def test_our_own_flash_attn_is_never_timed(shape, arguments, run_shape, monkeypatch):
    monkeypatch.syspath_prepend(PROJECT / "drop-in")
    row, _ = run_shape(shape, *arguments)
    assert FLASH not in row["peers"]
    assert "hipattn's own stand-in" in row["absent_peers"][FLASH]


def test_a_build_that_ignores_the_softcap_is_left_out(installed, run_shape):
    package, shape = sys.modules["flash_attn"], replace(BASE, softcap=50.0)
    assert FLASH in run_shape(shape)[0]["peers"]
    right = package.flash_attn_func
    package.flash_attn_func = lambda *operands, softcap, **options: right(*operands, **options)
    assert "with a softcap of 0.5, the error is" in run_shape(shape)[0]["absent_peers"][FLASH]
