import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.emulated
def test_batch_and_heads_on_two_gloo_ranks(tmp_path):
    script = Path(__file__).with_name("dtensor_rank.py")
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [
        subprocess.Popen([sys.executable, script, str(rank), tmp_path / "store"], env=environment)
        for rank in range(2)
    ]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
