"""The peak memory of attention in DeepSeek V3.2, GLM-5 and DeepSeek V4, at a length and at ten times it.

Each row is a forward and backward pass through transformers' model, cut to a few layers whose other parts
are too narrow to count. Masks are included, and weights are not.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModel

import hipattn
from hipattn._cli import machine, text

MIB = 1 << 20
# 16 heads are a rank's share of V3.2 on 8 GPUs. The sizes of heads and lists are each model's own.
COMMON = {"vocab_size": 64, "hidden_size": 128, "q_lora_rank": 128, "num_attention_heads": 16}
LATENT = {"num_hidden_layers": 2, "num_key_value_heads": 16, "intermediate_size": 16}
MODELS: dict[str, dict[str, Any]] = {
    "deepseek_v32": LATENT,
    "glm_moe_dsa": LATENT | {"indexer_types": ["full", "shared"]},
    "deepseek_v4": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "mlp_layer_types": ["moe"] * 3,
        "moe_intermediate_size": 16,
        "n_routed_experts": 2,
        "num_experts_per_tok": 1,
        "o_lora_rank": 16,
        "hc_mult": 1,
        "hc_sinkhorn_iters": 1,
    },
}
TINY = {"hidden_size": 32, "q_lora_rank": 16, "index_n_heads": 2, "index_head_dim": 16, "index_topk": 16}
TINY_LATENT = {"kv_lora_rank": 128, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
TINY_V4 = {"head_dim": 64, "sliding_window": 8}


def build(name: str, is_tiny: bool, device: torch.device) -> Any:
    options = COMMON | MODELS[name]
    if is_tiny:
        options |= TINY | (TINY_V4 if name == "deepseek_v4" else TINY_LATENT)
    config = AutoConfig.for_model(name, use_cache=False, **options)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    model = AutoModel.from_config(
        config, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )
    return model.to(device).requires_grad_(False)


def cpu_peak(run: Callable[[], Any]) -> int:
    """The CPU's allocator keeps no count, but tells the profiler of each block."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as trace:
        run()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        trace.export_chrome_trace(str(path))
        events = json.loads(path.read_text())["traceEvents"]
    totals = [each["args"] for each in events if each.get("name") == "[memory]"]
    before = totals[0]["Total Allocated"] - totals[0]["Bytes"]
    return int(max(each["Total Allocated"] for each in totals) - before)


def peak(model: Any, length: int) -> int | None:
    """None if the GPU has too little."""
    x = torch.randn(1, length, model.config.hidden_size).to(model.device, model.dtype).requires_grad_()
    mask = torch.arange(length, device=x.device)[None] >= 3

    def run() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(model(inputs_embeds=x, attention_mask=mask)[0].sum(), x)

    try:
        return cpu_peak(run) if x.is_cpu else machine.with_extra_memory(run)[1]
    except torch.OutOfMemoryError:
        return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--tiny", action="store_true", help="narrow heads and short lists, for the CPU")
    arguments = parser.parse_args()
    if arguments.device.type != "cpu":
        machine.announce_gpu()
    lengths = arguments.tokens, 10 * arguments.tokens
    rows = [["model", "attention", *(f"MiB at {length}" for length in lengths), "growth"]]
    for name in MODELS:
        model = build(name, arguments.tiny, arguments.device)
        for attention in ("eager", "hipattn"):
            if attention == "hipattn":
                hipattn.use_sparse_attention(model)
            short, long = (peak(model, length) for length in lengths)
            sizes = ("out of memory" if size is None else f"{size / MIB:.1f}" for size in (short, long))
            rows.append([name, attention, *sizes, f"{long / short:.1f}" if short and long else ""])
    print(text.table(rows, right_aligned=(2, 3, 4)))


if __name__ == "__main__":
    main()
