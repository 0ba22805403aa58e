"""What the three models' attention layers share."""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

IMPLEMENTATION = "hipattn_sparse"


def refusal(what: str) -> str:
    return f"hipattn.use_sparse_attention can't serve {what}"


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(refusal(what))


class SparseLayer:
    """Goes before a transformers class, whose attributes it reads."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.config._attn_implementation != IMPLEMENTATION:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        if self.training and self.attention_dropout:
            refuse(f"attention_dropout={self.attention_dropout} in training: load the model with 0")
        if "hipattn_starts" not in kwargs:
            refuse("a call that skips the model's hooks: call model(...), and not model.forward(...)")
        if "past_key_values" in kwargs:
            kwargs["cache"] = kwargs.pop("past_key_values")
        return self.attend(*args, **kwargs)


class Counts(NamedTuple):
    """`[B, S]` each. The indexer's cache and the compressors leave padding out, so they go by these."""

    before: Tensor
    """The real tokens of the row before each new token."""
    seen: Tensor
    """Those that it sees, with itself. Padding sees none."""


def read_counts(mask: Any, tokens: int) -> Counts:
    """From transformers' compression mask: each row's running count of real tokens, with the newest last."""
    if not (isinstance(mask, Tensor) and mask.dim() == 2 and mask.dtype == torch.int64):
        refuse("a mask that create_compression_mask has not made: pass a 2-D attention_mask")
    if mask.size(1) <= tokens:
        refuse("a mask that create_compression_mask has not made for these tokens: pass a 2-D attention_mask")
    recent = mask[:, -tokens - 1 :].int()
    before, after = recent[:, :-1], recent[:, 1:]
    return Counts(before, after * (after > before))
