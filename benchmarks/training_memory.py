"""Peak memory of causal attention's forward plus backward pass, beside torch's flash back end."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import hipattn
from hipattn._cli import machine

HEADS_AND_KEY_HEADS = ((16, 16), (32, 8))
HEAD_SIZE = 128
MIB = 1 << 20


def peak_bytes(run: Callable[[], object]) -> int:
    """The most that `run` holds at once, beyond what was held before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def step(attention: Callable[..., Tensor], operands: list[Tensor], grad_out: Tensor) -> None:
    grouped = operands[0].size(1) != operands[1].size(1)
    torch.autograd.grad(attention(*operands, is_causal=True, enable_gqa=grouped), operands, grad_out)


def compare(tokens: int, heads: int, key_heads: int, device: str) -> str:
    grad_out, *operands = (
        torch.randn(1, tokens, count, HEAD_SIZE, dtype=torch.bfloat16, device=device).transpose(1, 2)
        for count in (heads, heads, key_heads, key_heads)
    )
    inputs = grad_out.nbytes + sum(operand.requires_grad_().nbytes for operand in operands)
    ours = peak_bytes(partial(step, hipattn.scaled_dot_product_attention, operands, grad_out))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        theirs = peak_bytes(partial(step, F.scaled_dot_product_attention, operands, grad_out))
    sizes = "".join(f"{size / MIB:9.0f}" for size in (inputs, ours, theirs))
    return f"{heads:5}{key_heads:10}{sizes}{ours / theirs:7.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768)
    tokens = parser.parse_args().tokens
    machine.announce_gpu()
    print(f"{tokens} tokens, bfloat16, head size {HEAD_SIZE}. MiB of inputs, and at the peak beyond them.\n")
    print("heads key heads   inputs  hipattn    flash  ratio")
    for heads, key_heads in HEADS_AND_KEY_HEADS:
        print(compare(tokens, heads, key_heads, "cuda"))


if __name__ == "__main__":
    main()
