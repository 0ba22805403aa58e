"""Masks for transformers that also say what pattern they hold, so that the kernels need not read them.

Some models add to their mask, slice it or apply it themselves. So a mask always has the value of "eager"
attention's, and only one that reaches the attention function untouched is replaced by its pattern. Whatever
could write it, or make it require grad, is a torch function, and so is seen in compiled code too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils as masks
from transformers.utils.import_utils import is_tracing

from hipattn._compat import dynamo, internals
from hipattn._integrations.transformers.packing import running
from hipattn._integrations.transformers.pattern import Pattern, find_pattern

_DYNAMO_TRACES_SUBCLASSES = torch.__version__ >= "2.8"


def make_mask(*, mask_function: Callable[..., Any] = masks.causal_mask_function, **arguments: Any) -> Tensor:
    """The function for `AttentionMaskInterface`."""
    size = (arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"])
    packing = running.packing
    if packing is not None and (packing.starts.size(1) != size[2] or size[3] < size[2]):
        packing = None
    pattern = find_pattern(packing, mask_function=mask_function, **arguments)
    # An encoder with attention of its own may do anything with its mask.
    if packing is not None and (pattern.causal or not packing.has_own_attention):
        packing.is_honoured = True
    dtype, device = arguments.get("dtype", torch.float32), arguments.get("device", "cpu")
    if torch.compiler.is_dynamo_compiling() and not _DYNAMO_TRACES_SUBCLASSES:
        return pattern.additive_mask(size, dtype, device)
    return _new_mask(_Contents(pattern), size, dtype, device)


@dataclass
class _Contents:
    """What a mask shares with its `detach`, which a reentrant checkpoint calls."""

    pattern: Pattern
    values: Tensor | None = None
    has_drawn_dropout: bool = False
    """Dropout draws other keys with offsets than with a mask, and a checkpoint must draw those of its
    forward. So from then on the offsets serve for as long as the values are unchanged."""


# What models and dynamo ask of a tensor that does not depend on its elements.
_ALIASES = ("T", "mT", "H", "mH", "data", "real", "imag")
_QUERIES = ("size", "dim", "numel", "stride", "storage_offset", "element_size", "_is_view")
_PREDICATES = ("is_floating_point", "is_complex", "is_contiguous", "is_conj", "is_neg", "is_inference")


def _is_metadata(func: Any, args: Any) -> bool:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = getattr(func.__self__, "__name__", "")
        if attribute == "grad":
            return args[0].substitute is None
        return (
            attribute not in _ALIASES if name == "__get__" else attribute == "requires_grad" and not args[1]
        )
    if name == "untyped_storage":  # dynamo only asks what the mask aliases, but a program may write there
        return dynamo.compilation() is not None
    return name in _QUERIES or name in _PREDICATES


def _stays_as_it_is(x: Tensor, *args: Any, **kwargs: Any) -> bool:
    """Whether `to` returns x itself, as for each layer of a model that has a `device_map`."""
    if not isinstance(x, PatternMask) or torch.compiler.is_dynamo_compiling():
        return False
    probe = torch.empty(0, dtype=x.dtype, device=x.device)
    return probe.to(*args, **kwargs) is probe


class PatternMask(Tensor):
    """Its first use gives it elements, and makes it an ordinary tensor."""

    contents: _Contents
    substitute: Tensor | None
    """Holds the elements where the mask can't become ordinary, as in a graph."""

    def is_untouched(self) -> bool:
        return self.contents.values is None

    def pattern_for(self, dropout: float) -> Pattern | None:
        """None if the mask may have been changed."""
        contents = self.contents
        if dropout and contents.pattern.offsets is not None and not is_tracing():
            contents.has_drawn_dropout = True
            if not self.is_untouched():
                values = self[...]
                is_same = not values.requires_grad and torch.equal(values, self._original_values())
                return contents.pattern if is_same else None
        return contents.pattern if self.is_untouched() else None

    def _original_values(self) -> Tensor:
        return self.contents.pattern.additive_mask(self.shape, self.dtype, self.device)

    def _values(self) -> Tensor:
        if self.contents.values is None:
            self.contents.values = self._original_values()
        return self.contents.values

    def _filled(self) -> Tensor:
        if self.substitute is not None:
            return self.substitute
        is_traced = (
            torch.compiler.is_dynamo_compiling() or internals.is_view(self) or type(self) is _FakePatternMask
        )
        if is_traced or self.contents.has_drawn_dropout:
            self.substitute = self._values().detach()
            return self.substitute
        with torch.inference_mode(self.is_inference()):
            self.data = self._values()
        del self.contents, self.substitute
        self.__class__ = Tensor  # type: ignore[assignment]
        return self

    def _detached(self) -> "PatternMask":
        contents = (
            self.contents
            if self.substitute is None
            else replace(self.contents, values=self.substitute.detach())
        )
        return _new_mask(contents, self.shape, self.dtype, self.device)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with internals.without_subclass_hooks():
            if func is Tensor.detach:
                return args[0]._detached()
            if func is Tensor.to and _stays_as_it_is(*args, **kwargs):
                return args[0]
            # `generate` asks this of a static cache's masks. Their elements will be contiguous.
            if func is Tensor.contiguous and not kwargs and args[0].is_untouched():
                return args[0]
            if not _is_metadata(func, args):
                args, kwargs = internals.tree_map_only(PatternMask, PatternMask._filled, (args, kwargs))
            return func(*args, **kwargs)


class _FakePatternMask(PatternMask):
    """For `torch.export`, whose fake tensors can't change their class."""

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError('this mask of "hipattn" has not computed its elements: use its clone() here')


def _new_mask(contents: _Contents, size: Sequence[int], dtype: torch.dtype, device: Any) -> PatternMask:
    # NaN, for the few ways into a tensor that are no torch functions, such as `torch.tensor`.
    placeholder = torch.full((), torch.nan, dtype=dtype, device=device).expand(size)
    mask: PatternMask
    if torch.compiler.is_dynamo_compiling():
        mask = placeholder.as_subclass(PatternMask)
    elif type(placeholder) is Tensor:
        mask = internals.make_subclass(PatternMask, placeholder)
    else:
        mask = internals.make_wrapper_subclass(_FakePatternMask, size, dtype=dtype, device=placeholder.device)
    mask.contents, mask.substitute = contents, None
    return mask
