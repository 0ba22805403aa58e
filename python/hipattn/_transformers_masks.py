"""Masks for transformers that also say what pattern they hold, so that the kernels need not read them.

Some models add to their mask, slice it or apply it themselves. So a mask always has the value of "eager"
attention's, and only one that reaches the attention function untouched is replaced by its pattern.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils as masks
from transformers.utils.import_utils import is_tracing


@dataclass
class Pattern:
    causal: bool = False
    window_left: int = -1
    window_right: int = -1
    visible: Tensor | None = None
    """Bool. `[B, 1, 1, Sk]` for padding, and `[B, 1, Sq, Sk]` for what the kernels have no option for."""
    seqlens_k: Tensor | None = None
    """How much of a static cache is filled."""
    offsets: Tensor | None = None
    """Where each packed sequence starts, with the batch's rows laid end to end."""


# transformers describes a mask by nested closures, which are known here by their code.
_AND = masks.and_masks().__code__
_LEFT_WINDOW = masks.sliding_window_overlay(1).__code__
_TWO_WAY_WINDOW = masks.sliding_window_bidirectional_overlay(1).__code__
_PACKED = masks.packed_sequence_mask_function(torch.empty(0)).__code__

_NEVER_NONE = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


def make_mask(
    *, mask_function: Callable[..., Any] = masks.causal_mask_function, **arguments: Any
) -> Tensor | None:
    """The function for `AttentionMaskInterface`."""
    if isinstance(arguments.get("q_offset"), Tensor):
        arguments["q_offset"] = arguments["q_offset"].clone()  # a static cache advances it in place
    arguments["mask_function"] = mask_function
    pattern = _find_pattern(**arguments)
    compute = partial(masks.eager_mask, **{**arguments, **_NEVER_NONE})
    if torch.compiler.is_compiling():  # which drops a mask that nothing reads
        mask: Any = compute()
    elif arguments["q_length"] == 1:  # small, and `generate` hands it to a compiled model
        with torch.inference_mode(False):  # so that it counts its writes
            mask = compute()
    else:
        size = (arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"])
        element = torch.empty((), dtype=arguments.get("dtype"), device=arguments.get("device"))
        mask = Tensor._make_subclass(_DeferredMask, element.expand(size))
        mask.compute, mask.computed = compute, None
    mask.hipattn_pattern = pattern
    result: Tensor = mask
    return result


def pattern_of(mask: Tensor) -> Pattern | None:
    pattern: Pattern | None = getattr(mask, "hipattn_pattern", None)
    if pattern is None or torch.compiler.is_compiling() or mask.is_inference():
        return pattern
    return pattern if mask._version == 0 else None


def _find_pattern(**arguments: Any) -> Pattern:
    pattern, is_known = Pattern(), True
    sequence_ids: Any = None
    for term in _terms(arguments["mask_function"]):
        code = _code_of(term)
        if term is masks.causal_mask_function:
            pattern.causal = True
        elif code is _LEFT_WINDOW and pattern.window_left < 0 and _captured(term) > 0:
            pattern.window_left = _captured(term) - 1
        elif code is _TWO_WAY_WINDOW and pattern.window_left < 0:
            pattern.window_left = pattern.window_right = _captured(term)
        elif code is _PACKED and sequence_ids is None:
            sequence_ids = _captured(term)
        elif term is not masks.bidirectional_mask_function:
            is_known = False
    if torch.compiler.is_dynamo_compiling() and _is_plain_window(**arguments):
        pattern, is_known = Pattern(causal=True, window_left=arguments["local_size"] - 1), True

    if not _align(pattern, **arguments):
        return Pattern(visible=masks.sdpa_mask(**{**arguments, **_NEVER_NONE}))
    pattern.visible = _padding(**arguments)
    if is_known and sequence_ids is None:
        return pattern
    # The number of sequences must be read from the device.
    if is_known and pattern.visible is None and pattern.seqlens_k is None and not is_tracing(sequence_ids):
        pattern.offsets = _offsets(sequence_ids)
    else:
        pattern.visible = masks.sdpa_mask(**{**arguments, **_NEVER_NONE})
    return pattern


def _terms(function: Any) -> list[Any]:
    """The functions that must all be true."""
    if _code_of(function) is not _AND:
        return [function]
    return [term for each in _captured(function) for term in _terms(each)]


def _code_of(function: Any) -> Any:
    """None under dynamo, which can't look into a closure."""
    return None if torch.compiler.is_dynamo_compiling() else getattr(function, "__code__", None)


def _is_plain_window(
    local_size: int | None = None, allow_is_causal_skip: bool = False, config: Any = None, **unused: Any
) -> bool:
    """Tells a causal window without its closure. A mask that may be skipped has had nothing added."""
    return (
        allow_is_causal_skip
        and bool(local_size)
        and local_size == getattr(config, "sliding_window", None)
        and local_size != getattr(config, "attention_chunk_size", None)
    )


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
    return padded[:, None, None, kv_offset : kv_offset + kv_length].bool()


def _offsets(sequence_ids: Tensor) -> Tensor:
    is_start = sequence_ids.diff(prepend=sequence_ids[:, :1] - 1).flatten() != 0
    return torch.cat([is_start, is_start.new_ones(1)]).nonzero().flatten().int()


# What models and dynamo ask of a tensor that does not depend on its elements.
_VIEWS = ("T", "mT", "H", "mH", "data", "real", "imag")
_QUERIES = ("size", "dim", "numel", "stride", "storage_offset", "untyped_storage", "element_size", "_is_view")
_PREDICATES = ("is_floating_point", "is_complex", "is_contiguous", "is_conj", "is_neg", "is_inference")


def _is_metadata(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return getattr(func.__self__, "__name__", "") not in _VIEWS
    return name in _QUERIES or name in _PREDICATES


class _DeferredMask(Tensor):
    """Computes its elements on first use. From then on it has no pattern, as it may be written."""

    compute: Callable[[], Tensor]
    computed: Tensor | None
    hipattn_pattern: Pattern | None

    def _elements(self) -> Tensor:
        if self.computed is None:
            self.computed, self.hipattn_pattern = self.compute(), None
        return self.computed

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_metadata(func):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(cls, cls._elements, (args, kwargs or {}))
        return func(*args, **kwargs)
