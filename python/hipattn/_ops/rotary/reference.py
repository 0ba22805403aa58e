"""The reference rotary embedding, in torch ops. It serves CPU tensors."""

import torch
from torch import Tensor

from hipattn._ops.attention.derivatives import wide_type

_CHUNK = 1 << 21  # elements in a temporary, unless one position of the batch needs more


def rotate_in_place(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: Tensor | None,
    cu_seqlens: Tensor | None,
    interleaved: bool,
    conjugate: bool,
) -> None:
    pairs = cos.size(1)
    if x.numel() == 0 or pairs == 0 or (cu_seqlens is not None and len(cu_seqlens) == 1):
        return
    x = x if cu_seqlens is None else x[None]
    rotated = x[..., : 2 * pairs]
    members = (rotated[..., 0::2], rotated[..., 1::2]) if interleaved else rotated.chunk(2, 3)
    for tokens in torch.split(torch.arange(x.size(1)), max(_CHUNK * x.size(1) // x.numel(), 1)):
        positions, is_in_sequence = _positions(tokens, seqlen_offsets, cu_seqlens)
        cosines, sines = (_rows(table, positions, wide_type(x)) for table in (cos, sin))
        sines = -sines if conjugate else sines
        first, second = (member[:, tokens] for member in members)
        turned = (first * cosines - second * sines, second * cosines + first * sines)
        for member, old, new in zip(members, (first, second), turned, strict=True):
            member[:, tokens] = torch.where(is_in_sequence[:, None, None], new.to(x.dtype), old)


def _positions(
    tokens: Tensor, seqlen_offsets: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`[B or 1, tokens]`, and whether each token belongs to a sequence."""
    if cu_seqlens is None:
        positions = tokens[None] if seqlen_offsets is None else tokens + seqlen_offsets[:, None]
        return positions, tokens >= 0
    sequences = torch.searchsorted(cu_seqlens[1:-1].long().contiguous(), tokens, right=True)
    firsts = 0 if seqlen_offsets is None else seqlen_offsets[sequences]
    is_in_sequence = (tokens >= cu_seqlens[0]) & (tokens < cu_seqlens[-1])
    return (tokens - cu_seqlens[sequences] + firsts)[None], is_in_sequence


def _rows(table: Tensor, positions: Tensor, dtype: torch.dtype) -> Tensor:
    """`[B or 1, tokens, 1, pairs]`, with NaN where the table has no such row."""
    rows = torch.full((*positions.shape, table.size(1)), torch.nan, dtype=dtype)
    exists = (positions >= 0) & (positions < len(table))
    rows[exists] = table[positions[exists]].to(dtype)
    return rows[:, :, None]
