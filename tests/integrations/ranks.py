import os
import subprocess
import sys

from tests import PROJECT


def run_ranks(module, count, store):
    """The exit statuses of `python -m MODULE RANK COUNT STORE`, for a module of this folder."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", f"{__package__}.{module}"]
    ranks = [
        subprocess.Popen([*command, str(rank), str(count), store], env=environment, cwd=PROJECT)
        for rank in range(count)
    ]
    try:
        return [rank.wait(timeout=600) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
