from hipattn._cli.report import Result
from hipattn._cli.verdict import in_words


def row(name, failure="", **peers):
    return Result(name, "group", 1, 1, microseconds=10, peers=peers, failure=failure)


def test_each_row_meets_its_fastest_peer():
    rows = [
        row("small-gain", flash=12),
        row("gain", flash=90, cudnn=25),
        row("near", flash=10.9),
        row("nearly", flash=9.2),
        row("loss", flash=30, cudnn=5),
        row("small-loss", flash=8),
        row("fp8", bf16=1, varlen=20),
        row("alone"),
        row("wrong", "an error of 1", flash=1000),
    ]
    assert in_words(rows).splitlines() == [
        "Beside the fastest peer, hipattn is faster on 3 of 7 workloads, slower on 2, and within 10% on 2.",
        "It gains most on gain, where it is 2.5 times as fast as cudnn.",
        "It loses most on loss, where cudnn is 2.0 times as fast.",
        "There is no comparison for alone.",
        "It failed on wrong, so don't use it for such calls on this GPU.",
    ]


def test_a_package_that_is_left_out_is_named_with_a_reason():
    rows = [row("first", flash=10), row("second", flash=10)]
    for each in rows:
        each.absent_peers = {"cudnn": "none", "aiter": f"no {each.name}"}
    assert in_words(rows).splitlines()[1:] == ["aiter is left out of first (no first) and 1 more."]


def test_hipattn_is_not_its_own_peer():
    assert "no verdict" in in_words([row("fp8", bf16=20)])
