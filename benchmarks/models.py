"""End-to-end time of ResNet-50, ViT-B and a Llama-style model, with and without hipattn.

    python benchmarks/models.py [--models NAME ...] [--json FILE]

Needs timm and transformers. Weights are random and bfloat16, and nothing is compiled. Training is a forward
and a backward pass. `--tiny` only tries the script: it shrinks the models, and runs without a GPU.
"""

import argparse
import contextlib
import json
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
import transformers

import hipattn


class Case(NamedTuple):
    label: str
    model: torch.nn.Module
    forward: Callable[[], torch.Tensor]
    with_hipattn: Callable[[], contextlib.AbstractContextManager[Any]]


def vision(name: str, tiny: bool, **options: Any) -> Case:
    batch, side = (2, 32) if tiny else (128, 224)
    model = timm.create_model(name, **options).to(torch.bfloat16, memory_format=torch.channels_last)
    images = torch.randn(batch, side, side, 3, dtype=torch.bfloat16).permute(0, 3, 1, 2)
    return Case(f"{batch} x {side} x {side}, channels-last", model, lambda: model(images), hipattn.patch)


def resnet(tiny: bool) -> Case:
    return vision("resnet50", tiny, **({"layers": (1, 1, 1, 1), "channels": (8,) * 4} if tiny else {}))


def vit(tiny: bool) -> Case:
    small = {"img_size": 32, "depth": 1, "embed_dim": 32, "num_heads": 2}
    return vision("vit_base_patch16_224", tiny, **(small if tiny else {}))


def llama(tiny: bool) -> Case:
    layers, width, tokens = (1, 64, 16) if tiny else (4, 4096, 4096)
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=width * 8,
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="sdpa", dtype=torch.bfloat16
    )
    ids = torch.randint(config.vocab_size, (2, tokens))

    @contextlib.contextmanager
    def with_hipattn() -> Iterator[None]:
        model.set_attn_implementation("hipattn")
        yield
        model.set_attn_implementation("sdpa")

    label = f"{layers} layers of width {width}, 2 x {tokens} tokens"
    return Case(label, model, lambda: model(ids, use_cache=False).logits, with_hipattn)


MODELS = {"resnet50": resnet, "vit-b": vit, "llama": llama}


def milliseconds(step: Callable[[], None], repeats: int) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else torch.cpu.synchronize
    step()
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    wait()
    return (time.perf_counter() - start) * 1e3 / repeats


def compare(case: Case, training: bool, rounds: int, repeats: int) -> tuple[float, float]:
    """The median times without and with hipattn. The two take turns, so that both meet the same clocks."""

    def step() -> None:
        with torch.set_grad_enabled(training):
            out = case.forward()
        if training:
            case.model.zero_grad()
            torch.autograd.backward(out, torch.ones_like(out))

    case.model.train(training)
    without, patched = [], []
    for _ in range(rounds):
        without.append(milliseconds(step, repeats))
        with case.with_hipattn():
            patched.append(milliseconds(step, repeats))
    return statistics.median(without), statistics.median(patched)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--json", type=Path)
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    has_gpu = torch.cuda.is_available()
    if not has_gpu and not arguments.tiny:
        parser.error("there is no GPU: only --tiny runs without one")
    hipattn.register_transformers()
    device = torch.cuda.get_device_name() if has_gpu else "CPU"
    print(f"{device}, torch {torch.__version__}\n")
    print("| Model | Input | Pass | torch, ms | hipattn, ms | Speed-up |\n|---|---|---|---|---|---|")
    measure = (
        partial(compare, rounds=1, repeats=1) if arguments.tiny else partial(compare, rounds=3, repeats=4)
    )
    rows = []
    for name in arguments.models:
        with torch.device("cuda" if has_gpu else "cpu"):
            case = MODELS[name](arguments.tiny)
        for mode in ("inference", "training"):
            theirs, ours = measure(case, mode == "training")
            print(
                f"| {name} | {case.label} | {mode} | {theirs:.2f} | {ours:.2f} | {theirs / ours:.2f} |",
                flush=True,
            )
            rows.append(
                {"model": name, "input": case.label, "pass": mode, "torch_ms": theirs, "hipattn_ms": ours}
            )
    if arguments.json:
        arguments.json.write_text(
            json.dumps({"device": device, "torch": torch.__version__, "rows": rows}, indent=1)
        )


if __name__ == "__main__":
    main()
