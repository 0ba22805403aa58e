"""Sparse attention in plain torch ops, in the inputs' type. It shares no code with the CPU reference."""

import math

import torch
import torch.nn.functional as F


def _gathered(tensor, indices):
    """`[B, S, topk, Hk, D]`, with zeros for negative entries. A key's gradient is summed in float32."""
    wide = F.pad(tensor.to(torch.promote_types(tensor.dtype, torch.float32)), (0, 0, 0, 0, 0, 1))
    sequence = torch.arange(len(tensor), device=tensor.device)[:, None, None]
    return wide[sequence, indices.long().clamp(min=-1)].to(tensor.dtype)


def attend(q, k, v, indices, sinks=None, scale=None, wide_logits=False):
    """`out`, and as `[B, H, S]` `lse`, `key_lse` without the sinks, and `max_logits`.

    k and v may have a batch of 1, which all sequences then share. Sinks must be finite or -inf.
    """
    wide, key_heads = torch.promote_types(q.dtype, torch.float32), k.size(2)
    scale = max(q.size(3), 1) ** -0.5 if scale is None else scale
    operands = q.unflatten(2, (key_heads, q.size(2) // key_heads)), _gathered(k, indices)
    scores = torch.einsum("bshgd,bsnhd->bshgn", *(x.to(wide) if wide_logits else x for x in operands))
    logits = (scores.to(wide) * scale).masked_fill(indices[:, :, None, None] < 0, -math.inf)
    of_keys = F.pad(logits, (0, 1), value=-math.inf)
    if sinks is None:
        logits = of_keys
    else:
        column = sinks.to(wide).reshape(*logits.shape[2:4], 1).expand(*logits.shape[:4], 1)
        logits = torch.cat([logits, column], dim=4)
    is_empty = (logits == -math.inf).all(4, keepdim=True)
    logits = logits.masked_fill(is_empty, 0)
    weights = logits.softmax(4).masked_fill(is_empty, 0)[..., :-1].to(q.dtype)
    rows = {
        "lse": logits.logsumexp(4).masked_fill(is_empty[..., 0], -math.inf),
        "key_lse": of_keys.logsumexp(4),
        "max_logits": of_keys.amax(4),
    }
    out = torch.einsum("bshgn,bsnhd->bshgd", weights, _gathered(v, indices))
    return {"out": out.flatten(2, 3), **{name: x.flatten(2, 3).mT for name, x in rows.items()}}


def attend_as_flash_mla(q, keys, value_size, slots, sinks=None, scale=None, wide_logits=False):
    """Over keys `[slots, Hk, D]`, which take q's type. `lse` and `max_logits` are `[B, H, S]`."""
    keys = keys.to(q.dtype)[None]
    results = attend(q, keys, keys[..., :value_size], slots, sinks, scale, wide_logits)
    lse = results["key_lse"].masked_fill(results["key_lse"] == -math.inf, math.inf)
    return {"out": results["out"], "lse": lse, "max_logits": results["max_logits"]}
