"""The function for transformers' `AttentionInterface` during continuous batching."""

from typing import Any

from torch import Tensor

from hipattn._integrations.transformers.paged_cache import Blocks, Layer, Step
from hipattn._ops.attention.flash_api import flash_attn_varlen_func
from hipattn._ops.kv_cache.op import append_kv_cache

PAGED = "hipattn_paged"
"""A name for "hipattn" that has no function for masks."""

_REFUSED = ("head_mask", "position_bias", "indices", "block_indices")


def leave_to_attention(
    key: Tensor, value: Tensor, layer_idx: int, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """In place of the cache's `update`, which would gather. The layer passes `kwargs` on to attention."""
    kwargs["hipattn_update"] = layer_idx, key, value
    return key, value


def attend_to_pages(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    hipattn_step: Step | None = None,
    hipattn_update: tuple[int, Tensor, Tensor] | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes the new tokens as `[1, H, tokens, D]`, caches their k and v, and gives `[1, tokens, H, Dv]`."""
    if hipattn_step is None:
        raise ValueError(
            f'"{PAGED}" got no paged cache. The model has that attention while a manager of continuous '
            'batching runs: stop the manager, or use "hipattn", before you call the model yourself.'
        )
    # transformers itself passes is_causal=True to every model.
    _check_arguments(getattr(module, "is_causal", True) and is_causal is not False, attention_mask, kwargs)
    index = module.layer_idx if hipattn_update is None else _updated_layer(hipattn_update, key, value)
    layout, layer = hipattn_step.layout, _claim_layer(hipattn_step, index, sliding_window)
    q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
    step, pages = hipattn_step.groups[layer.group], layout.pages_of(layer)

    def attend(keys: Tensor, values: Tensor, table: Tensor, window: int | None) -> Tensor:
        return flash_attn_varlen_func(
            q,
            keys,
            values,
            hipattn_step.query_starts,
            step.key_starts,
            dropout_p=dropout,
            softmax_scale=scaling,
            causal=True,
            window_size=(-1 if window is None else window - 1, -1),
            softcap=softcap or 0.0,
            block_table=table,
            sinks=s_aux,
        )[None]

    if isinstance(step, Blocks):
        append_kv_cache(k, v, *pages, step.slots)
        return attend(*pages, step.table, None), None
    append_kv_cache(k, v, *pages, step.staging_slots)
    out = attend(*layout.rows_of(layer), step.make_table(), layout.windows[layer.group])
    append_kv_cache(k, v, *pages, step.slots)
    return out, None


def _updated_layer(update: tuple[int, Tensor, Tensor], key: Tensor, value: Tensor) -> int:
    index, cached_key, cached_value = update
    if key is not cached_key or value is not cached_value:
        raise NotImplementedError(
            f'layer {index} changes its keys or values after it caches them, but "hipattn" reads the cache '
            "in place: use generate()"
        )
    return index


def _claim_layer(step: Step, index: int, window: int | None) -> Layer:
    if index in step.cached_layers:
        raise NotImplementedError(
            f"layer {index} attends twice, but continuous batching has one cache for it: use generate()"
        )
    layer = step.layout.layers[index]
    if window is not None and window != step.layout.windows[layer.group]:
        raise NotImplementedError(
            f"layer {index} has a window of {window}, but that of its paged cache is "
            f"{step.layout.windows[layer.group]}: use generate()"
        )
    step.cached_layers.add(index)
    return layer


def _check_arguments(causal: bool, mask: Tensor | None, keywords: dict[str, Any]) -> None:
    if not causal:
        raise NotImplementedError("continuous batching needs causal attention, which this model's is not")
    for name, given in (("a mask", mask), *((name, keywords.get(name)) for name in _REFUSED)):
        if given is not None:
            raise NotImplementedError(
                f'the model passes {name} to attention, which "hipattn" can\'t honour in continuous '
                "batching: use generate()"
            )
