"""One attention layer of DeepSeek V3.2 by hand: prefill, then decode from paged fp8 caches.

The weights are random. Keys have the model's sizes, but there are fewer heads and shorter lists.
"""

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, rms_norm

import hipattn

BATCH, PROMPT, STEPS, HIDDEN, PAGE = 2, 126, 4, 256, 64
HEADS, LATENT, ROTARY, PLAIN, VALUE = 16, 512, 64, 128, 128
INDEX_HEADS, INDEX_SIZE, TOPK = 32, 128, 48
SCALE, INDEX_SCALE = (PLAIN + ROTARY) ** -0.5, (INDEX_HEADS * INDEX_SIZE) ** -0.5
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def matrix(*size: int) -> Tensor:
    random: Tensor = torch.randn(size, device=device) * size[-2] ** -0.5
    return random.bfloat16()


to_q, to_k = matrix(HIDDEN, HEADS * (PLAIN + ROTARY)), matrix(HIDDEN, LATENT + ROTARY)
key_up, value_up = matrix(HEADS, LATENT, PLAIN), matrix(HEADS, LATENT, VALUE)
to_out, to_weights = matrix(HEADS * VALUE, HIDDEN), matrix(HIDDEN, INDEX_HEADS)
to_index_q, to_index_k = matrix(HIDDEN, INDEX_HEADS * INDEX_SIZE), matrix(HIDDEN, INDEX_SIZE)


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    """Rotary positions, on the last columns of [B, S, H, D]."""
    angles = positions[:, None, None] * torch.logspace(0, -4, ROTARY // 2, device=device)
    cos, sin, (a, b) = angles.cos(), angles.sin(), x[..., -ROTARY:].chunk(2, 3)
    return torch.cat([x[..., :-ROTARY], a * cos - b * sin, a * sin + b * cos], 3).to(x.dtype)


def project(x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Each head's query, and the one latent key that they share."""
    q, k = (x @ to_q).view(BATCH, -1, HEADS, PLAIN + ROTARY), (x @ to_k)[:, :, None]
    k = torch.cat([rms_norm(k[..., :LATENT], [LATENT]), k[..., LATENT:]], 3)
    return rotate(q, positions), rotate(k, positions)


def absorb(q: Tensor) -> Tensor:
    """q . (k @ key_up) is (q @ key_up.T) . k, so no head needs keys of its own."""
    return torch.cat([torch.einsum("bshd,hld->bshl", q[..., :PLAIN], key_up), q[..., PLAIN:]], 3)


def finish(latent: Tensor) -> Tensor:
    return torch.einsum("bshl,hld->bshd", latent, value_up).flatten(2) @ to_out


def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.float().abs().amax(-1).clamp(min=1e-4) / 448
    return (x / scale[..., None]).to(torch.float8_e4m3fn), scale


def project_for_indexer(x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """fp8 q and k, the heads' weights, and k's scales. q's scales are positive, so they join the weights."""
    q, q_scale = quantise(rotate((x @ to_index_q).view(BATCH, -1, INDEX_HEADS, INDEX_SIZE), positions))
    k, k_scale = quantise(rotate(layer_norm(x @ to_index_k, [INDEX_SIZE])[:, :, None], positions)[:, :, 0])
    return q, k, (x @ to_weights) * q_scale, k_scale


# Both caches use one table, whose pages lie in any order.
pages = BATCH * -(-(PROMPT + STEPS) // PAGE)
block_table = torch.randperm(pages, dtype=torch.int32, device=device).view(BATCH, -1)
latent_cache = torch.zeros(pages, PAGE, 1, 656, dtype=torch.uint8, device=device)
index_cache = torch.zeros(pages * PAGE, INDEX_SIZE, dtype=torch.uint8, device=device)
index_scales = torch.zeros(pages * PAGE, device=device)
schedule, _ = hipattn.get_mla_metadata()


def slots_of(positions: Tensor) -> Tensor:
    """For positions [B, n] in each sequence. -1 stays -1."""
    page = block_table.gather(1, positions.clamp(min=0).long() // PAGE)
    return torch.where(positions < 0, -1, page * PAGE + positions % PAGE)


def store(k: Tensor, index_k: Tensor, k_scale: Tensor, positions: Tensor) -> None:
    slots = slots_of(positions.expand(BATCH, -1)).flatten()
    hipattn.append_mla_cache(k.flatten(0, 2), latent_cache, slots)
    index_cache[slots], index_scales[slots] = index_k.view(torch.uint8).flatten(0, 1), k_scale.flatten()


def prefill(x: Tensor) -> tuple[Tensor, Tensor]:
    """The layer's output, and the keys that each token has read."""
    positions = torch.arange(x.size(1), device=device)
    (q, k), (index_q, index_k, weights, k_scale) = project(x, positions), project_for_indexer(x, positions)
    store(k, index_k, k_scale, positions)
    keys = hipattn.indexer_topk(
        index_q, index_k, weights, TOPK, scale=INDEX_SCALE, causal=True, k_scale=k_scale
    )
    return finish(hipattn.sparse_attention(absorb(q), k, k[..., :LATENT], keys, scale=SCALE)), keys


def decode(x: Tensor, position: int) -> tuple[Tensor, Tensor]:
    """The same, for one more token of each sequence."""
    positions = torch.full((1,), position, device=device)
    (q, k), (index_q, index_k, weights, k_scale) = project(x, positions), project_for_indexer(x, positions)
    store(k, index_k, k_scale, positions)
    lengths = torch.full((BATCH,), position + 1, dtype=torch.int32, device=device)
    codes, scales = index_cache.view(index_k.dtype).view(pages, PAGE, -1), index_scales.view(pages, PAGE)
    keys = hipattn.paged_indexer_topk(
        index_q, codes, weights, block_table, lengths, TOPK, scale=INDEX_SCALE, k_scale=scales
    )
    slots = slots_of(keys[:, 0])[:, None]
    latent, _ = hipattn.flash_mla_with_kvcache(
        absorb(q),
        latent_cache,
        None,
        None,
        LATENT,
        schedule,
        softmax_scale=SCALE,
        is_fp8_kvcache=True,
        indices=slots,
    )
    return finish(latent), keys


def check(x: Tensor, out: Tensor, keys: Tensor) -> tuple[float, float]:
    """Against the dense layer in float32. Returns the relative errors of prefill and of decode."""
    positions = torch.arange(x.size(1), device=device)
    is_listed = (keys[..., None] == positions).any(2)
    is_visible = positions <= positions[:, None]
    index_q, index_k, weights, k_scale = (each.float() for each in project_for_indexer(x, positions))
    dots = torch.einsum("bshd,bnd->bshn", index_q, index_k * k_scale[..., None]).relu()
    scores = torch.einsum("bsh,bshn->bsn", weights, dots) * INDEX_SCALE
    worst_listed = scores.masked_fill(~is_listed, torch.inf).amin(2)
    best_left_out = scores.masked_fill(is_listed | ~is_visible, -torch.inf).amax(2)
    assert ((is_listed & is_visible).sum(2) == (positions + 1).clamp(max=TOPK)).all()
    assert (worst_listed > best_left_out - 0.02).all()  # Rounding may swap two keys that nearly tie.

    q, k = (each.float() for each in project(x, positions))
    plain, v = (torch.einsum("bnl,hld->bnhd", k[:, :, 0, :LATENT], up.float()) for up in (key_up, value_up))
    k = torch.cat([plain, k[..., LATENT:].expand(-1, -1, HEADS, -1)], 3)
    logits = (torch.einsum("bshd,bnhd->bhsn", q, k) * SCALE).masked_fill(~is_listed[:, None], -torch.inf)
    expected = torch.einsum("bhsn,bnhd->bshd", logits.softmax(3), v).flatten(2) @ to_out.float()
    errors = (out - expected).norm(dim=2) / expected.norm(dim=2)
    return errors[:, :PROMPT].max().item(), errors[:, PROMPT:].max().item()


x = torch.randn(BATCH, PROMPT + STEPS, HIDDEN, device=device).bfloat16()
results = [prefill(x[:, :PROMPT])]
results += [decode(x[:, position, None], position) for position in range(PROMPT, PROMPT + STEPS)]
prefill_error, decode_error = check(x, *(torch.cat(each, 1) for each in zip(*results, strict=True)))
assert prefill_error < 2**-6 and decode_error < 2**-4  # fp8 keeps 4 bits of each cached number
print(f"Prefilled {PROMPT} tokens of {BATCH} sequences, within {prefill_error:.1%} of the dense layer")
print(f"Decoded {STEPS} tokens of {BATCH} sequences from fp8 pages, within {decode_error:.1%}")
