"""The GPU memory that each op holds beyond its inputs and outputs, at a length and at ten times it."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import hipattn
from hipattn._cli import calls, machine, text

MIB = 1 << 20
Run = Callable[[], Tensor | calls.Outputs]


def attention(randn: calls.Random, length: int) -> Run:
    q, k, v, grad = (randn(1, length, heads, 128) for heads in (32, 8, 8, 32))
    return partial(calls.with_gradients, partial(hipattn.flash_attn_func, causal=True), [q, k, v], grad)


def varlen(randn: calls.Random, length: int) -> Run:
    q, k, v, grad = (randn(length, heads, 128) for heads in (32, 8, 8, 32))
    offsets = torch.tensor([0, 1, length // 3, length], dtype=torch.int32, device=q.device)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out: Tensor = hipattn.flash_attn_varlen_func(q, k, v, offsets, offsets, length, length)
        return out

    return partial(calls.with_gradients, attend, [q, k, v], grad)


def decode(randn: calls.Random, length: int) -> Run:
    k, v = (randn(1, length, 8, 128) for _ in "kv")
    return partial(hipattn.flash_attn_with_kvcache, randn(1, 1, 32, 128), k, v)


def conv1x1(randn: calls.Random, length: int) -> Run:
    cropped = randn(8, 128, 10, length + 2)[:, :, 1:-1, 1:-1]
    return partial(calls.with_gradients, hipattn.conv1x1, [cropped, randn(64, 128)], randn(8, 64, 8, length))


def indexer_operands(randn: calls.Random, length: int) -> tuple[Tensor, Tensor, Tensor]:
    return randn(length, 64, 128), randn(length, 128), randn(length, 64, dtype=torch.float32)


CASES: dict[str, Callable[[calls.Random, int], Run]] = {
    "attention and backward": attention,
    "varlen and backward": varlen,
    "KV cache": decode,
    "conv1x1 and backward": conv1x1,
    "indexer_scores": lambda randn, length: partial(hipattn.indexer_scores, *indexer_operands(randn, length)),
    "indexer_topk": lambda randn, length: partial(
        hipattn.indexer_topk, *indexer_operands(randn, length), 2048
    ),
}


def main(device: str = "cuda") -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    tokens = parser.parse_args().tokens
    machine.announce_gpu()
    randn = calls.Random(torch.device(device))
    lengths = tokens, 10 * tokens
    rows = [["call", *(f"MiB at {length}" for length in lengths)]]
    for name, case in CASES.items():
        extra = (machine.with_extra_memory(case(randn, length))[1] for length in lengths)
        rows.append([name, *(f"{size / MIB:.1f}" for size in extra)])
    print(text.table(rows, right_aligned=(1, 2)))


if __name__ == "__main__":
    main()
