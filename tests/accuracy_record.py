"""Judges errors against PyTorch's own, and prints the worst at the end of a run."""

import math

_PROPERTY = "accuracy"
_judged = []


def judge(what, dtype, error, torch_error, slack=0.0):
    """Asserts that `error` is at most twice PyTorch's, plus `slack`."""
    __tracebackhide__ = True
    limit = 2 * torch_error + slack
    assert error <= limit < math.inf, f"{what}: the error is {error:.3g}, and PyTorch's {torch_error:.3g}"
    # Where torch is all but exact, only the slack is left, and there is no ratio.
    ratio, share = (error / bound if bound > 1e-12 else 0.0 for bound in (torch_error, limit))
    _judged.append((what, str(dtype).removeprefix("torch."), ratio, share))


def take(place):
    """What was judged since the last call, as properties of a test report. These also cross processes."""
    properties = [(_PROPERTY, (place, *row)) for row in _judged]
    _judged.clear()
    return properties


def summarize(terminal):
    groups = {}
    for report in terminal.getreports(""):
        for name, value in getattr(report, "user_properties", ()):
            if name == _PROPERTY:
                place, what, dtype, ratio, share = value
                groups.setdefault((place, what, dtype), []).append((ratio, share, report.nodeid))
    if groups:
        terminal.section("attention's worst error: as a multiple of PyTorch's, and as a share of the limit")
    for (place, what, dtype), rows in sorted(groups.items()):
        ratio, _, test = max(rows)
        share = max(row[1] for row in rows)
        terminal.line(f"{place:9}{what:15}{dtype:9}{ratio:6.2f}{share:6.0%}  {test.partition('::')[2]}")
