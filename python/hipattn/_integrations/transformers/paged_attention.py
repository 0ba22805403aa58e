"""The function for transformers' `AttentionInterface` during continuous batching."""

from typing import Any

import torch
from torch import Tensor

from hipattn._integrations.transformers.paged_cache import PAGED, Blocks, Step
from hipattn._ops.attention.flash_api import flash_attn_varlen_func
from hipattn._ops.kv_cache.op import append_kv_cache

_REFUSED = ("head_mask", "position_bias", "indices", "block_indices")


def attend_to_pages(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    hipattn_step: Step | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes the new tokens as `[1, H, tokens, D]`, caches their k and v, and gives `[1, tokens, H, Dv]`."""
    if hipattn_step is None:
        raise ValueError(
            f'"{PAGED}" got no paged cache. The model has that attention while a manager of continuous '
            'batching runs: stop the manager, or use "hipattn", before you call the model yourself.'
        )
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    _check_arguments(causal, attention_mask, kwargs)
    if module.layer_idx in hipattn_step.cached_layers:
        raise NotImplementedError(
            f"layer {module.layer_idx} attends twice, but continuous batching has one cache for it: "
            "use generate()"
        )
    hipattn_step.cached_layers.add(module.layer_idx)
    cache = kwargs["cache"]
    group, layer = cache.layer_index_to_group_indices[module.layer_idx]
    q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
    step, (k_pages, v_pages) = hipattn_step.groups[group], cache.hipattn_pages[layer]

    def attend(keys: Tensor, values: Tensor, table: Tensor, window_left: int) -> Tensor:
        return flash_attn_varlen_func(
            q,
            keys,
            values,
            kwargs["cu_seq_lens_q"],
            step.key_starts,
            dropout_p=dropout,
            softmax_scale=scaling,
            causal=True,
            window_size=(window_left, -1),
            softcap=softcap or 0.0,
            block_table=table,
            sinks=s_aux,
        )[None]

    if isinstance(step, Blocks):
        append_kv_cache(k, v, k_pages, v_pages, step.slots)
        return attend(k_pages, v_pages, step.table, -1), None
    append_kv_cache(k, v, k_pages, v_pages, step.staging_slots)
    keys, values = (torch.flatten(pages, 0, 1)[:, None] for pages in (k_pages, v_pages))
    out = attend(keys, values, step.make_table(), cache.config.sliding_window - 1)
    append_kv_cache(k, v, k_pages, v_pages, step.slots)
    return out, None


def _check_arguments(causal: bool, mask: Tensor | None, keywords: dict[str, Any]) -> None:
    if not causal:
        raise NotImplementedError("continuous batching needs causal attention, which this model's is not")
    for name, given in (("a mask", mask), *((name, keywords.get(name)) for name in _REFUSED)):
        if given is not None:
            raise NotImplementedError(
                f'the model passes {name} to attention, which "hipattn" can\'t honour in continuous '
                "batching: use generate()"
            )
