"""The most that torch gets from the device, which `bench` holds each workload against."""

from typing import NamedTuple

import torch

from hipattn._cli import calls, timing

_SIDE = 8192


class Ceilings(NamedTuple):
    tflops: float
    gigabytes_per_second: float

    def share(self, flops: float, traffic_bytes: int, microseconds: float) -> float:
        """Of whichever ceiling the work comes nearer to."""
        return max(flops / 1e6 / self.tflops, traffic_bytes / 1e3 / self.gigabytes_per_second) / microseconds

    def __str__(self) -> str:
        return f"Ceilings: GEMM {self.tflops:.0f} TFLOP/s, copy {self.gigabytes_per_second:.0f} GB/s"


def measure(flush: torch.Tensor) -> Ceilings:
    """Of a square float16 product, and of a copy that is larger than any cache."""
    matrices = calls.Random(flush.device)(4, _SIDE, _SIDE, dtype=torch.float16)
    product = timing.Replay(lambda: [matrices[0] @ matrices[1].T]).median_microseconds(flush)
    copy = timing.Replay(lambda: [-matrices]).median_microseconds(flush)
    return Ceilings(2 * _SIDE**3 / product / 1e6, 2 * matrices.nbytes / copy / 1e3)
