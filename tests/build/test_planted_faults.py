"""`make planted-faults` takes minutes. This keeps its edits in step with the source."""

import pytest

from scripts.planted_faults import FAULTS, PROJECT


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_fault_changes_one_place(fault):
    assert (PROJECT / "csrc/hip" / fault.file).read_text().count(fault.right) == 1
    assert fault.wrong != fault.right
