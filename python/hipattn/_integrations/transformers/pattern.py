"""What one of transformers' masks hides, in terms of the kernels' options."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils as masks
from transformers.utils.import_utils import is_tracing

from hipattn._integrations.transformers.packing import (
    Packing,
    ids_from_offsets,
    offsets_of,
    same_sample,
    starts_from_ids,
)
from hipattn._integrations.transformers.snapshot import snapshot


@dataclass
class Pattern:
    """Its tensors are its own, so nothing that the caller edits later reaches them."""

    causal: bool = False
    window_left: int = -1
    window_right: int = -1
    visible: Tensor | None = None
    """Bool. `[B, 1, 1, Sk]` for padding, and `[B, 1, Sq, Sk]` for what the kernels have no option for."""
    seqlens_k: Tensor | None = None
    """How much of a static cache is filled."""
    offsets: Tensor | None = None
    """Where each packed sample starts, with the batch's rows laid end to end."""
    is_packed: bool = False
    """`offsets` or `visible` keep samples apart."""

    def full_mask(self, batch: int, queries: int, keys: int, device: torch.device) -> Tensor:
        """Bool `[B, 1, Sq, Sk]`."""
        key, diagonal = torch.arange(keys, device=device), self.diagonal_keys(queries, keys, device)
        mask = torch.ones((batch, 1, queries, keys), dtype=torch.bool, device=device)
        if self.causal:
            mask = mask & (key <= diagonal)
        if self.window_left >= 0:
            mask = mask & (key >= diagonal - self.window_left)
        if self.window_right >= 0:
            mask = mask & (key <= diagonal + self.window_right)
        if self.visible is not None:
            mask = mask & self.visible
        if self.offsets is not None:
            mask = mask & same_sample(ids_from_offsets(self.offsets, batch, queries), keys)
        return mask

    def additive_mask(self, size: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """The mask of "eager" attention."""
        is_hidden = ~self.full_mask(size[0], size[2], size[3], device)
        return torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, torch.finfo(dtype).min)

    def diagonal_keys(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """The key on each query's diagonal, as `[B or 1, 1, Sq, 1]`."""
        filled = keys if self.seqlens_k is None else self.seqlens_k.view(-1, 1, 1, 1)
        return torch.arange(queries, device=device).view(1, 1, -1, 1) + (filled - queries)


# transformers describes a mask by nested closures, which are known here by their code.
_AND = masks.and_masks().__code__
_LEFT_WINDOW = masks.sliding_window_overlay(1).__code__
_TWO_WAY_WINDOW = masks.sliding_window_bidirectional_overlay(1).__code__
_PACKED = masks.packed_sequence_mask_function(torch.empty(0)).__code__
# Newer releases hand a packed batch's terms positions for indices. Within a sample, both rise by one.
_BY_POSITIONS = "remap_positions_for_packed_sequence.<locals>.inner_mask"

_NEVER_NONE = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


def find_pattern(packing: Packing | None, **arguments: Any) -> Pattern:
    """From the arguments that transformers gives to a function of `AttentionMaskInterface`."""
    starts, offsets = (None, None) if packing is None else (packing.starts, packing.offsets)
    if starts is not None and _is_chunked(**arguments):
        starts, offsets = _starts_of_chunks(starts, **arguments), None
        arguments = {**arguments, "mask_function": masks.causal_mask_function, "local_size": None}

    pattern, is_known, sample_ids = _read_terms(**arguments)
    if not _align(pattern, **arguments):
        pattern, is_known = Pattern(), False
    if not is_known:
        pattern.visible = masks.sdpa_mask(**{**arguments, **_NEVER_NONE})
    else:
        pattern.visible = _padding(**arguments)
    if sample_ids is not None and offsets is None:
        own_starts = starts_from_ids(sample_ids)
        starts = own_starts if starts is None else starts | own_starts
    if starts is None:
        return pattern

    pattern.is_packed = True
    starts = starts.to(arguments.get("device")).expand(arguments["batch_size"], -1)
    if pattern.visible is None and arguments["kv_length"] == arguments["q_length"]:
        pattern.seqlens_k = None  # the samples fill the cache
        pattern.offsets = offsets_of(starts) if offsets is None else offsets.to(starts.device)
    else:
        within = same_sample(starts.cumsum(1), arguments["kv_length"])
        pattern.visible = within if pattern.visible is None else pattern.visible & within
    return pattern


def is_causal_window(local_size: int | None = None, use_vmap: bool = False, **arguments: Any) -> bool:
    """Whether the mask hides nothing else but padding. Under dynamo, only `use_vmap` shows an added term."""
    if not local_size or use_vmap:
        return False
    if torch.compiler.is_dynamo_compiling():
        return True
    pattern, is_known, sample_ids = _read_terms(**arguments)
    return is_known and sample_ids is None and pattern == Pattern(causal=True, window_left=local_size - 1)


def _read_terms(mask_function: Callable[..., Any], **arguments: Any) -> tuple[Pattern, bool, Any]:
    """The options, whether they are the whole function, and the samples that transformers has found."""
    if torch.compiler.is_dynamo_compiling() and _is_sliding_window(**arguments):
        return Pattern(causal=True, window_left=arguments["local_size"] - 1), True, None
    pattern, is_known, sample_ids = Pattern(), True, None
    for term in _terms(mask_function):
        code = _code_of(term)
        if term is masks.causal_mask_function:
            pattern.causal = True
        elif code is _LEFT_WINDOW and pattern.window_left < 0 and _captured(term) > 0:
            pattern.window_left = _captured(term) - 1
        elif code is _TWO_WAY_WINDOW and pattern.window_left < 0:
            pattern.window_left = pattern.window_right = _captured(term)
        elif code is _PACKED and sample_ids is None:
            sample_ids = _captured(term)
        elif term is not masks.bidirectional_mask_function:
            is_known = False
    return pattern, is_known, sample_ids


def _terms(function: Any) -> list[Any]:
    """The functions that must all be true."""
    if _code_of(function) is not None and getattr(function, "__qualname__", None) == _BY_POSITIONS:
        return _terms(_captured(function))
    if _code_of(function) is not _AND:
        return [function]
    return [term for each in _captured(function) for term in _terms(each)]


def _code_of(function: Any) -> Any:
    """None under dynamo, which can't look into a closure."""
    return None if torch.compiler.is_dynamo_compiling() else getattr(function, "__code__", None)


def _is_sliding_window(
    local_size: int | None = None, allow_is_causal_skip: bool = False, config: Any = None, **unused: Any
) -> bool:
    """Tells a causal window without its closure. A mask that may be skipped has had nothing added."""
    return (
        allow_is_causal_skip
        and bool(local_size)
        and local_size == getattr(config, "sliding_window", None)
        and local_size != getattr(config, "attention_chunk_size", None)
    )


def _is_chunked(
    local_size: int | None = None, use_vmap: bool = False, config: Any = None, **unused: Any
) -> bool:
    """`use_vmap` means that the model has added a function of its own."""
    return bool(local_size) and local_size == getattr(config, "attention_chunk_size", None) and not use_vmap


def _starts_of_chunks(
    starts: Tensor, local_size: int, attention_mask: Tensor | None = None, **unused: Any
) -> Tensor:
    """Chunks count from each sample's first token, and see each other no more than samples do."""
    if attention_mask is not None:
        starts = starts | (attention_mask & (attention_mask.cumsum(1) == 1))[:, : starts.size(1)]
    positions = torch.arange(starts.size(1), device=starts.device)
    return (positions - (positions * starts).cummax(1).values) % local_size == 0


def _captured(function: Any) -> Any:
    return function.__closure__[0].cell_contents


def _align(
    pattern: Pattern,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    device: Any = None,
    **unused: Any,
) -> bool:
    """Puts the last query on the last key, as the kernels do. Returns whether that can be done."""
    if not pattern.causal and pattern.window_left < 0:
        return True
    keys = q_offset - kv_offset + q_length
    if not isinstance(keys, Tensor) and keys == kv_length:
        return True
    if not pattern.causal or (not isinstance(keys, Tensor) and keys > kv_length):
        return False
    pattern.seqlens_k = (torch.zeros(batch_size, dtype=torch.int32, device=device) + keys).int()
    return True


def _padding(
    kv_length: int, kv_offset: int = 0, attention_mask: Tensor | None = None, **unused: Any
) -> Tensor | None:
    # Reading this back, once for all layers, lets them run the kernels that take no mask.
    if attention_mask is None or (
        attention_mask.size(-1) >= kv_offset + kv_length
        and not is_tracing(attention_mask)
        and attention_mask.all()
    ):
        return None
    padded: Tensor = masks.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    return snapshot(padded[:, None, None, kv_offset : kv_offset + kv_length].bool())
