"""`bench` with masks, biases and dropout, with chosen peers, and with a shape of the user's own."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from hipattn._cli import calls, flex_peer, implementations, main, sdpa_peer, workloads
from hipattn._cli.masks import BLOCK, Mask
from hipattn._cli.scoring import Scoring
from hipattn._cli.workloads import Attention

CPU = torch.device("cpu")
OPTIONS = workloads.GROUPS["options"]
BASE = Attention(2, 4, 2, 150, 280, 16, torch.float32)
SHAPE = ["--batch", "2", "--queries", "24", "--heads", "4", "--key-heads", "2", "--head-size", "16"]
VARIANTS = {
    "causal": replace(BASE, causal=True),
    "more-queries": replace(BASE, queries=290, causal=True),
    "one-query": replace(BASE, queries=1, causal=True, mask=Mask("padding", 0.5)),
    "window": replace(BASE, window=(40, 7)),
    "padded-causal": replace(BASE, causal=True, mask=Mask("padding", 0.3)),
    "causal-mask": replace(BASE, mask=Mask("causal")),
    "documents": replace(BASE, mask=Mask("documents", 70)),
    "random": replace(BASE, mask=Mask("random", 0.5)),
    "alibi": replace(BASE, alibi=True),
    "biases": replace(BASE, causal=True, alibi=True, mask=Mask("bias")),
    "softcap": replace(BASE, softcap=2.0, mask=Mask("shared-bias")),
}
SPARSE = replace(BASE, causal=True, mask=Mask("blocks", 0.6))
variants = pytest.mark.parametrize("shape", VARIANTS.values(), ids=VARIANTS)


@pytest.fixture(autouse=True)
def no_inductor(monkeypatch):
    """Dynamo still traces FlexAttention's rules."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))


def scoring_of(shape):
    return implementations._scoring(shape, calls.Random(CPU), CPU)


def visible_in(shape):
    sizes = shape.batch, shape.heads, shape.queries, shape.keys
    mask = scoring_of(shape).as_mask(shape.keys - shape.queries, shape.dtype, *map(torch.arange, sizes))
    return (mask if mask.dtype == torch.bool else mask.isfinite()).expand(sizes)


def complaint_of_peer(shape, name):
    ours, peers = implementations.implementations_for(shape, CPU)
    with implementations.peer_settings():
        return ours.accuracy(peers[name](), lambda expected: 1e-4).complaint


def only_row(report):
    (row,) = report.rows.values()
    return row


@variants
@pytest.mark.parametrize("backward", [False, True])
def test_the_reference_agrees_with_the_op_in_parts(shape, backward, monkeypatch):
    monkeypatch.setattr(calls, "_SAMPLED_ROWS", 50)
    monkeypatch.setattr(calls, "_MOST_HELD_SCORES", 30_000)
    ours = implementations.implementations_for(replace(shape, backward=backward), CPU).ours
    assert ours.accuracy(ours.run()).error < 1e-4


@pytest.mark.parametrize("name", [*(name for name in VARIANTS if name != "softcap"), "sparse"])
def test_sdpa_computes_what_we_do(name):
    assert not complaint_of_peer(replace(VARIANTS.get(name, SPARSE), backward=True), "math")


@pytest.mark.parametrize("name", ["window", "padded-causal", "documents", "biases", "softcap", "sparse"])
def test_flex_computes_what_we_do(name):
    assert not complaint_of_peer(VARIANTS.get(name, SPARSE), "flex")


@pytest.mark.parametrize("shape", [VARIANTS["padded-causal"], VARIANTS["window"], SPARSE])
def test_flex_gets_the_blocks_that_torch_would_find(shape):
    shape = replace(shape, queries=400, keys=700)
    rule = scoring_of(shape).visibility(300)
    ours = flex_peer.block_mask(rule, torch.empty(2, 4, 400, 0), 700)
    torchs = create_block_mask(rule, 2, 4, 400, 700, "cpu")
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        expected = getattr(torchs, name)
        assert torch.equal(getattr(ours, name).expand_as(expected), expected), name


@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "random"])
def test_flops_count_what_the_options_leave_visible(name):
    assert VARIANTS[name].flops == 4 * 16 * visible_in(VARIANTS[name]).sum()


def test_the_masks_of_the_group():
    def lengths(name):
        return scoring_of(OPTIONS[name]).mask.sum(3).flatten()[[0, -1]].tolist()

    assert (lengths("padded-causal"), lengths("bert-padded")) == ([4096, 3800], [512, 300])
    documents = scoring_of(OPTIONS["documents-as-mask"]).mask
    assert documents[[0, 699, 700, 1500]].sum(1).tolist() == [1, 700, 1, 101]
    blocks = scoring_of(OPTIONS["block-sparse"]).blocks
    assert blocks.shape == (1, 16, 256, 256)
    assert blocks.float().mean() == pytest.approx(0.2, abs=0.005)
    assert not torch.equal(blocks[0, 0], blocks[0, 1])


def test_a_block_mask_stands_for_its_dense_mask():
    shape = replace(SPARSE, causal=False)
    dense = scoring_of(shape).blocks.repeat_interleave(BLOCK, 2).repeat_interleave(BLOCK, 3)
    assert torch.equal(visible_in(shape), dense[..., :150, :280])


@pytest.mark.parametrize("more", [[], ["--backward", "--causal"]])
def test_block_sparse_rows_run(more, times, run_bench):
    report = run_bench(*SHAPE, "--queries", "300", "--mask", "blocks:0.6", "--peers", "flash", *more)
    assert report.status == 0, report.out
    assert (only_row(report)["multiple_of_plain"], list(only_row(report)["peers"])) == (1, ["flash"])


def test_the_group_runs_only_when_named():
    assert "options" not in {group for group, _, _ in workloads.select([])}
    assert [name for _, name, _ in workloads.select(["train-alibi"])] == ["train-alibi"]
    assert len(workloads.select(["options"])) == 24
    assert len(set(workloads.names())) == len(workloads.names())


@pytest.mark.parametrize("name", [name for name in OPTIONS if "block-sparse" not in name])
def test_each_row_of_the_group_runs(name, times, run_bench, monkeypatch):
    small = replace(OPTIONS[name], batch=2, queries=20, keys=20)
    monkeypatch.setattr(workloads, "GROUPS", {"options": {name: small}})
    report = run_bench("options", "--peers", "math")
    assert report.status == 0, report.out
    row = report.rows[name]
    assert (row["multiple_of_plain"] is None) == ("plain" in name)
    assert list(row["absent_peers"] if "softcap" in name else row["peers"]) == ["math"]


def test_a_causal_mask_is_held_against_the_causal_call():
    for name in ("padded-causal", "causal-as-mask", "documents-as-mask", "softcap", "alibi"):
        assert OPTIONS[f"train-{name}"].plain == OPTIONS["train-plain-causal"]
    assert OPTIONS["random-mask"].plain == replace(OPTIONS["plain-causal"], causal=False)
    for name in ("bert-padded", "bert-dropout", "t5-bias"):
        assert OPTIONS[name].plain == OPTIONS["bert-plain"]


def test_a_row_shows_its_multiple_of_the_plain_call(times, run_bench):
    times += [30.0, 20.0, 60.0]
    report = run_bench("masked")
    row = report.rows["masked"]
    assert (row["plain_microseconds"], row["multiple_of_plain"], row["ratios"]["flash"]) == (20, 1.5, 2)
    heading, line = (line for line in report.out.splitlines() if line.startswith(("work", "masked")))
    assert line[: heading.index("x plain") + len("x plain")].split()[-3:] == ["30.0", "20.0", "1.50"]


@pytest.mark.parametrize("more", [[], ["--backward"]])
@pytest.mark.parametrize(
    "option", ["--mask=padding", "--softcap=1", "--alibi", "--dropout=0.1", "--window 3 3"]
)
def test_a_call_that_ignores_its_option_fails(option, more, times, run_bench, monkeypatch):
    monkeypatch.setattr(Scoring, "attend", lambda self, *operands: torch.ops.hipattn.flash_attn(*operands))
    report = run_bench(*SHAPE, *option.split(), *more, "--peers", "none")
    assert (report.status, only_row(report)["multiple_of_plain"]) == (1, None)
    assert "the limit is" in only_row(report)["failure"]


def test_a_wrong_plain_call_fails_the_row(times, run_bench, monkeypatch):
    right = Scoring.attend
    monkeypatch.setattr(Scoring, "attend", lambda self, *operands: right(Scoring(softcap=1.0), *operands))
    row = only_row(run_bench(*SHAPE, "--softcap", "1", "--peers", "none"))
    assert row["failure"].startswith("without its options, the error is")


def test_a_nan_in_a_timed_call_with_dropout_is_not_run_away():
    ours = implementations.implementations_for(replace(BASE, dropout=0.5), CPU).ours
    assert "NaN" in ours.accuracy(ours.repeatable([x * torch.nan for x in ours.run()])).complaint


def test_a_wrong_peer_with_dropout_is_left_out(times, run_bench, monkeypatch):
    monkeypatch.setattr(sdpa_peer, "prepare", lambda *_: lambda q, k, v: q)
    row = only_row(run_bench(*SHAPE, "--dropout", "0.1", "--peers", "math,flex"))
    assert "the limit is" in row["absent_peers"]["math"]
    assert "no dropout" in row["absent_peers"]["flex"]


def test_sdpa_gets_no_huge_mask(times, run_bench, monkeypatch):
    monkeypatch.setattr(sdpa_peer, "_MOST_MASK_ELEMENTS", 2000)
    row = only_row(run_bench(*SHAPE, "--alibi", "--peers", "flash"))
    assert "a mask of 2,304 elements" in row["absent_peers"]["flash"]


@pytest.mark.parametrize(
    ("arguments", "peers"),
    [
        (["causal", "--peers", "none"], []),
        (["causal", "--peers", "math,flash,gemm"], ["flash", "math"]),
        (["causal", "--peers", "flex"], ["flex"]),
        (["conv", "--peers", "gemm"], ["gemm"]),
        (SHAPE, ["flash", "flex"]),
    ],
)
def test_peers_can_be_chosen(arguments, peers, times, run_bench):
    report = run_bench(*arguments)
    assert (report.status, list(only_row(report)["peers"])) == (0, peers)


def test_every_peer_can_be_named():
    shapes = [BASE, workloads.Conv(1, 8, 2, 2, 8), workloads.Indexer(1, 1, 4)]
    shapes.append(replace(shapes[-1], dtype=torch.float8_e4m3fn))
    shapes.append(replace(shapes[-2], topk=2))
    shapes.append(workloads.Paged((1,), (4,)))
    found = {name for shape in shapes for name in implementations.implementations_for(shape, CPU).peers}
    assert found | {"triton"} == set(implementations.PEERS)


def test_a_report_collects_own_shapes(times, run_bench, monkeypatch):
    right, seen = Scoring.attend, []
    monkeypatch.setattr(Scoring, "attend", lambda *args: seen.append(args) or right(*args))
    flags = (
        "--keys 40 --dtype fp16 --causal --window 9 -1 --softcap 5 --alibi --dropout 0.2 --mask documents:16"
    )
    assert run_bench(*SHAPE, *flags.split(), "--backward", "--peers", "none").status == 0
    scoring, q, k, _ = seen[0]
    assert (q.shape, k.shape, q.dtype) == ((2, 24, 4, 16), (2, 40, 2, 16), torch.float16)
    assert (scoring.causal, scoring.window, scoring.softcap, scoring.dropout) == (True, (9, -1), 5, 0.2)
    assert (scoring.slopes.tolist(), scoring.mask.shape) == ([2**-2, 2**-4, 2**-6, 2**-8], (24, 40))

    report = run_bench("--queries", "5", "--heads", "2", "--head-size", "8", "--peers", "none")
    assert list(report.groups) == ["custom"]
    assert list(report.rows) == [
        "train-b2-q24-k40-h4-hk2-d16-fp16-causal-window:9,-1-softcap:5-alibi-dropout:0.2-mask:documents:16",
        "b1-q5-k5-h2-hk2-d8-bf16",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--causal", "--heads", "2"], "also needs --queries, --head-size"),
        (["llama-4k", "--backward"], "--backward describes a shape of your own"),
        (["--from", "a.json", "--chart", "a.svg", "--alibi"], "can't go with --from"),
        (["--from", "a.json", "--chart", "a.svg", "--peers", "none"], "takes neither"),
        ([*SHAPE, "--key-heads", "3"], "--heads 4 is not a multiple of --key-heads 3"),
        (["--batch", "0"], "'0' is not a positive whole number"),
        (["--keys", "4k"], "'4k' is not a positive whole number"),
        (["--head-size", "513"], "from 1 to 512"),
        (["--dtype", "fp8"], "invalid choice"),
        (["--window", "-2", "0"], "or -1 for no limit"),
        (["--softcap", "nan"], "not a positive number"),
        (["--dropout", "1"], "below 1"),
        (["--mask", "holes"], "'holes' is not one of padding"),
        (["--mask", "causal:2"], "causal takes no amount"),
        (["--mask", "documents:0.5"], "whole number"),
        (["--mask", "blocks:20"], "at most 1"),
        (["--peers", "none,flex"], "none by itself"),
    ],
)
def test_bad_input_is_refused_with_its_reason(arguments, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["bench", *arguments])
    assert (stop.value.code, message in capsys.readouterr().err) == (2, True)


def test_options_run_on_the_gpu(gpu, run_bench):
    for flags in ("--dropout 0.1", "--dropout 0.1 --backward", "--causal --alibi --mask padding --backward"):
        report = run_bench(*SHAPE, *flags.split(), "--path", gpu.path, "--peers", "math")
        assert report.status == 0, report.out
    assert all(row["peers"] and row["multiple_of_plain"] > 0 for row in report.rows.values()), report.rows
