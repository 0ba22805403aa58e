"""Trains a small GPT from the same start with hipattn's attention and with torch's, and compares the losses.

Each sequence repeats a random phrase of a random length, so only attention can bring the loss below chance.
"""

import argparse
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import hipattn

Attention = Callable[..., Tensor]

VOCABULARY, WIDTH, HEADS, LAYERS = 64, 128, 2, 2
SHORTEST_PHRASE, LONGEST_PHRASE = 3, 8
LEARNING_RATE, WARM_UP_STEPS = 2e-3, 20


class Block(nn.Module):
    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self.attention = attention
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.project(self.attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        out: Tensor = x + self.mlp(x)
        return out


class Gpt(nn.Module):
    def __init__(self, attention: Attention, length: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(0.5 * torch.randn(length, WIDTH))
        blocks = (Block(attention) for _ in range(LAYERS))
        self.layers = nn.Sequential(*blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.layers(self.tokens(tokens) + self.positions)
        return logits


def make_batches(steps: int, batch: int, length: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    phrases = torch.randint(VOCABULARY, (steps, batch, LONGEST_PHRASE), generator=generator)
    periods = torch.randint(SHORTEST_PHRASE, LONGEST_PHRASE + 1, (steps, batch, 1), generator=generator)
    return phrases.gather(2, torch.arange(length + 1) % periods)


def train(attention: Attention, batches: Tensor) -> Tensor:
    """The loss at each step. A GPU computes in bfloat16."""
    torch.manual_seed(0)
    model = Gpt(attention, batches.size(2) - 1).to(batches.device)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / WARM_UP_STEPS, total_iters=WARM_UP_STEPS)
    losses = []
    for tokens in batches:
        with torch.autocast(batches.device.type, torch.bfloat16, enabled=batches.is_cuda):
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--length", type=int, default=256)
    options = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    batches = make_batches(options.steps, options.batch, options.length).to("cuda" if on_gpu else "cpu")
    print(
        f"{torch.cuda.get_device_name() if on_gpu else 'CPU, without the kernels'}, torch {torch.__version__}"
    )

    ours = train(hipattn.scaled_dot_product_attention, batches)
    theirs = train(F.scaled_dot_product_attention, batches)
    with sdpa_kernel(SDPBackend.MATH):
        unfused = train(F.scaled_dot_product_attention, batches)

    print(f"Chance is a loss of {math.log(VOCABULARY):.4f}.\n\nstep  hipattn    torch  torch's math back end")
    for step in sorted({*range(0, options.steps, max(options.steps // 20, 1)), options.steps - 1}):
        print(f"{step + 1:4} {ours[step]:8.4f} {theirs[step]:8.4f} {unfused[step]:8.4f}")
    print(f"\nLargest gap between hipattn and torch: {(ours - theirs).abs().max():.4f}")
    print(f"Largest gap between torch's two back ends: {(unfused - theirs).abs().max():.4f}")


if __name__ == "__main__":
    main()
