"""A few random cases of each op, from fixed seeds. run_properties.py runs as many as you like."""

import pytest

import hipattn
from tests.contracts.properties.search import run_round
from tests.contracts.properties.strategies import OPS, Scope


def check_cases(op, scope, rounds):
    for seed in range(rounds):
        run_round(lambda case: case.check(), op, scope, f"{op} {seed}")


@pytest.mark.emulated
@pytest.mark.parametrize("op", OPS)
def test_on_the_emulator(op):
    check_cases(op, Scope(tuple(hipattn.testing.emulated_targets()), few_kernels=True), rounds=3)


@pytest.mark.cpu
@pytest.mark.parametrize("op", OPS)
def test_on_the_cpu(op):
    check_cases(op, Scope(("cpu",)), rounds=1)


@pytest.mark.parametrize("op", OPS)
def test_on_the_gpu(gpu, op):
    check_cases(op, Scope(("gpu",)), rounds=3)
