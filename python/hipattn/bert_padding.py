"""Between a padded batch and packed sequences, with the names and results of `flash_attn.bert_padding`."""

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """`input[indices]`."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """`input[indices]`, and `input`."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows: `values` at `indices`, and zeros elsewhere."""
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_put_((indices,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of `hidden_states` `[B, S, ...]` that either mask `[B, S]` marks.

    Returns them, their indices in the flattened batch, `cu_seqlens`, the longest length, and how many tokens
    `attention_mask` marks in each sequence. It waits for the device.
    """
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    indices = kept.flatten().nonzero().squeeze(1)
    counts = F.pad(kept.sum(1), (1, 0))
    offsets = counts.cumsum(0).int()
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, offsets, int(counts.max().item()), used.sum(1).int()


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """For rows `[B, S, ...]` that each hold several samples, and then padding.

    Each row of `attention_mask_in_length` `[B, S]` lists its samples' lengths, and then zeros. Returns the
    first four results of `unpad_input`, with each sample as a sequence. It waits for the device.
    """
    places = torch.arange(hidden_states.size(1), device=hidden_states.device)
    tokens, indices, *_ = unpad_input(hidden_states, places < attention_mask_in_length.sum(1, keepdim=True))
    lengths = F.pad(attention_mask_in_length[attention_mask_in_length != 0], (1, 0))
    return tokens, indices, lengths.cumsum(0).int(), int(lengths.max().item())


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros as padding."""
    return torch.unflatten(index_put_first_axis(hidden_states, indices, batch * seqlen), 0, (batch, seqlen))
