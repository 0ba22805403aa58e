import os
import subprocess
import sys

from tests import PROJECT


def run_two_ranks(module, store):
    """The exit statuses of `python -m MODULE RANK STORE`, for a module of this folder."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", f"{__package__}.{module}"]
    ranks = [
        subprocess.Popen([*command, str(rank), store], env=environment, cwd=PROJECT) for rank in range(2)
    ]
    try:
        return [rank.wait(timeout=600) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
