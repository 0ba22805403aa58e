"""Where the samples of a packed batch start."""

import threading
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing


@dataclass
class Packing:
    starts: Tensor
    """Bool `[B or 1, S]`: the first token of each row, and of each further sample."""
    offsets: Tensor | None = None
    """The caller's `cu_seq_lens_q`, which spare reading the number of samples from the device."""
    has_own_attention: bool = False
    """The model does not use `AttentionInterface`."""
    is_honoured: bool = False
    """A mask, or the attention function, has kept the samples apart."""


class _Running(threading.local):
    packing: Packing | None = None
    """That of the innermost model whose `forward` this thread is in."""


running = _Running()


def starts_from_positions(position_ids: Tensor, is_real: Tensor | None = None) -> Tensor:
    """A sample starts where positions return to their lowest or, with no padding mask, step back at all.

    transformers takes a row that has a mask for one sample, so its positions must leave no doubt: they rise
    everywhere else. Multimodal rope's `[axes, B, S]` steps back inside an image, so there every axis must be
    at the lowest.
    """
    has_mask = is_real is not None
    axes = position_ids[(None,) * (3 - position_ids.dim())]
    low, high = axes.amin(0), axes.amax(0)
    is_real = torch.ones_like(low, dtype=torch.bool) if is_real is None else is_real.to(low.device)
    lowest = torch.where(is_real, low, high.amax(1, keepdim=True)).amin(1, keepdim=True)
    restarts = (high == lowest)[:, 1:] & (is_real.cumsum(1) > 1)[:, 1:]
    if axes.size(0) == 1 and has_mask:
        is_step = is_real[:, 1:] & is_real[:, :-1]
        rises = is_step & (high.diff() > 0)
        restarts = restarts & rises.any(1, keepdim=True) & (rises | restarts | ~is_step).all(1, keepdim=True)
    elif axes.size(0) == 1:
        restarts = restarts | (high.diff() < 0)
    return _with_first_token(restarts & is_real[:, 1:])


def starts_from_ids(sample_ids: Tensor) -> Tensor:
    return _with_first_token(sample_ids.diff() != 0)


def _with_first_token(later: Tensor) -> Tensor:
    return torch.nn.functional.pad(later, (1, 0), value=True)


def has_several_samples(starts: Tensor) -> Tensor:
    return starts[:, 1:].any()


def offsets_of(starts: Tensor) -> Tensor:
    """A traced graph can't read the number of samples, so it gets one for each token. The extra are empty."""
    ids = starts.flatten().cumsum(0)
    samples = ids.numel() if is_tracing(ids) else int(ids[-1])
    return torch.searchsorted(ids, torch.arange(samples + 1, device=ids.device), right=True, out_int32=True)


def ids_from_offsets(offsets: Tensor, batch: int, length: int, filled: Tensor | None = None) -> Tensor:
    """The sample of each token, `[B, S]`. `offsets` count along the rows' filled parts, laid end to end."""
    rows = torch.arange(batch, device=offsets.device) * (length if filled is None else filled)
    return torch.bucketize(rows[:, None] + torch.arange(length, device=offsets.device), offsets, right=True)


def same_sample(ids: Tensor, keys: int) -> Tensor:
    """Bool `[B, 1, S, keys]`, where the tokens of `ids` `[B, S]` are also the first keys."""
    of_key = torch.nn.functional.pad(ids, (0, keys - ids.size(1)), value=-1)
    return ids[:, None, :, None] == of_key[:, None, None, :]
