"""Runs Hypothesis in short rounds.

In a long run, it follows each new case with six near copies, which would cost most of the time and find
little. It starts on that after ten cases.
"""

import hypothesis

from tests.contracts.properties.strategies import OPS

_ROUND = 10


def run_round(function, op, scope, seed, shrinks=True):
    """Calls `function(case)`. If that raises, the error of the simplest such case is raised here."""

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=_ROUND,
        phases=[hypothesis.Phase.generate] + [hypothesis.Phase.shrink] * shrinks,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(OPS[op](scope))
    def run(case):
        function(case)

    run()
