"""Every op's products are seen by the emulator's model of LDS banks, and lose no cycle in it."""

import re

import pytest

import hipattn
from tests.contracts.helpers import every_op_with_products
from tests.contracts.properties.samples import sample


@every_op_with_products
@pytest.mark.parametrize("backend", ["gfx942", "gfx950"], indirect=True)
def test_operand_reads_are_counted_and_have_no_conflict(backend, op, monkeypatch, capfd):
    monkeypatch.setenv("HIPATTN_EMULATOR_BANKS", "1")
    case = sample(op, backend)
    with hipattn.testing.emulate(backend.name):  # which reads that variable
        case.run(case.draw_values().tensors)
    counts = re.findall(r"matrix.*: (\d+) operand reads, (\d+) bank conflicts", capfd.readouterr().err)
    assert counts
    assert all(int(reads) > 0 and int(conflicts) == 0 for reads, conflicts in counts), counts
