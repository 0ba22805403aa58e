"""The host's time for an eager call, beside torch's own op. Tensors are tiny, so the GPU keeps up."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import hipattn
from hipattn._cli import calls, machine, text

Run = Callable[[], object]


def trained(function: Callable[..., Tensor], *operands: Tensor) -> Run:
    leaves = [operand.detach().requires_grad_() for operand in operands]
    grad = torch.ones_like(function(*operands))
    return lambda: torch.autograd.grad(function(*leaves), leaves, grad)


def pairs(device: torch.device) -> dict[str, tuple[Run, Run]]:
    """hipattn's call and torch's."""
    randn = calls.Random(device)
    q, k, v = qkv = [randn(1, 16, 2, 64) for _ in "qkv"]
    query, key, value = (operand.transpose(1, 2) for operand in qkv)
    heads_first = query, key, value
    image = randn(1, 16, 4, 4), randn(16, 16, 1, 1), randn(16)
    sdpa, torchs_sdpa = hipattn.scaled_dot_product_attention, F.scaled_dot_product_attention
    return {
        "sdpa": (partial(sdpa, *heads_first), partial(torchs_sdpa, *heads_first)),
        "flash_attn_func": (partial(hipattn.flash_attn_func, q, k, v), partial(torchs_sdpa, *heads_first)),
        "sdpa and backward": (trained(sdpa, *heads_first), trained(torchs_sdpa, *heads_first)),
        "conv1x1": (partial(hipattn.conv1x1, *image), partial(F.conv2d, *image)),
        "conv1x1 and backward": (trained(hipattn.conv1x1, *image), trained(F.conv2d, *image)),
    }


def microseconds(run: Run, repeats: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats * 1e6


def main(device: str = "cuda") -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21, help="in which the two take turns")
    parser.add_argument("--calls", type=int, default=100, help="in a turn")
    args = parser.parse_args()
    machine.announce_gpu()
    rows = [["call", "hipattn, us", "torch, us", "ratio"]]
    for name, pair in pairs(torch.device(device)).items():
        rounds = [[microseconds(run, args.calls) for run in pair] for _ in range(args.rounds)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        rows.append([name, f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}"])
    print(text.table(rows, right_aligned=(1, 2, 3)))


if __name__ == "__main__":
    main()
