import pytest

from tests.integrations.ranks import run_ranks


@pytest.mark.emulated
def test_batch_and_heads_on_two_gloo_ranks(tmp_path):
    assert run_ranks("dtensor_rank", 2, tmp_path / "store") == [0, 0]
