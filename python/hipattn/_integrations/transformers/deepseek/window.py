"""DeepSeek V4's sliding window as lists of keys, which take the place of its mask."""

from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import prepare_padding_mask

from hipattn._integrations.transformers.deepseek.layer import refuse
from hipattn._integrations.transformers.pattern import is_causal_window


def list_window(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    device: Any = None,
    **arguments: Any,
) -> Tensor:
    """The function for `AttentionMaskInterface`: int32 `[B, 1, S, window]`, with a token's own key last."""
    if not is_causal_window(**arguments):
        refuse("a mask other than DeepSeek V4's causal window")
    own_keys = (torch.arange(q_length, device=device) + (q_offset - kv_offset)).int()
    steps = torch.arange(1 - min(arguments["local_size"], kv_length), 1, dtype=torch.int32, device=device)
    keys = (own_keys[:, None] + steps).clamp(min=-1)
    if attention_mask is not None:
        is_real = prepare_padding_mask(attention_mask, kv_length, kv_offset)[:, kv_offset:]
        keys = torch.where(is_real[:, keys], keys, -1)
    lists: Tensor = keys.expand(batch_size, -1, -1)
    return lists[:, None]


def read_window(mask: Any, tokens: int) -> Tensor:
    """`[B, S, window]`."""
    if not (isinstance(mask, Tensor) and mask.dtype == torch.int32 and mask.shape[1:-1] == (1, tokens)):
        refuse("a sliding_attention mask that was not made for this model: pass a 2-D attention_mask")
    return mask[:, 0]
