"""The indexer of DeepSeek V3.2 and V4."""

from torch import Tensor

from hipattn._compat.internals import argument_names
from hipattn._ops.indexer.op import dense_indexer, paged_indexer, sparse_indexer

_DENSE_ARGUMENTS = argument_names(dense_indexer)
_UNBATCHED_DIMS = {
    "k": ("keys", "head size"),
    "weights": ("tokens", "heads"),
    "k_start": ("tokens",),
    "k_end": ("tokens",),
    "k_scale": ("keys",),
}


def indexer_scores(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    *,
    scale: float = 1.0,
    causal: bool = False,
    pos0: int = 0,
    ratio: int = 1,
    k_start: Tensor | None = None,
    k_end: Tensor | None = None,
    k_scale: Tensor | None = None,
    round_to_half: bool = False,
    use_fast_accum: bool = False,
) -> Tensor:
    """Each token's score for each key, as float32 [B, T, N]:

        scale * k_scale[n] * sum over h of weights[t, h] * relu(q[t, h] . k[n])

    q is [B, T, H, D], k [B, N, D], weights [B, T, H] and k_scale [B, N]. B may be left out of all tensors at
    once. A hidden key scores -inf. With `causal`, key n is visible when n < (pos0 + t + 1) // ratio.
    `k_start` and `k_end`, int32 [B, T], narrow that to a range. `round_to_half` lets float32 inputs use the
    matrix units. `use_fast_accum` lets fp8 inputs use Hopper's fp8 units, which keep fewer bits of a sum.

    q, k and weights have gradients, unless q is fp8.
    """
    options = (scale, causal, pos0, ratio, k_start, k_end, k_scale, round_to_half, use_fast_accum)
    return _dense(q, k, weights, *options)


def indexer_topk(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    topk: int,
    *,
    sorted: bool = True,
    scale: float = 1.0,
    causal: bool = False,
    pos0: int = 0,
    ratio: int = 1,
    k_start: Tensor | None = None,
    k_end: Tensor | None = None,
    k_scale: Tensor | None = None,
    round_to_half: bool = False,
    use_fast_accum: bool = False,
) -> Tensor:
    """Each token's best keys by `indexer_scores`, as int32 [B, T, topk], in bounded memory.

    They are in falling order of score, with ties to the lower key, and end in -1 where too few are visible.
    With `sorted=False` the same keys come in rising order, which skips the sort.
    """
    options = (scale, causal, pos0, ratio, k_start, k_end, k_scale, round_to_half, use_fast_accum)
    return _dense(q, k, weights, *options, _topk=_required(topk), _sorted=sorted)


def sparse_indexer_scores(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    indices: Tensor,
    *,
    scale: float = 1.0,
    k_scale: Tensor | None = None,
) -> Tensor:
    """`indexer_scores` of each token's listed keys alone, as float32 [B, T, topk], with their gradients.

    `indices` is int32 [B, T, topk], as from `indexer_topk`. A negative entry scores -inf, and one of N or
    more NaN. Neither passes on a gradient. q and k can't be fp8.
    """
    return sparse_indexer(q, k, weights, indices, scale, k_scale)


def paged_indexer_scores(
    q: Tensor,
    k_cache: Tensor,
    weights: Tensor,
    block_table: Tensor,
    seqlens_k: Tensor,
    *,
    scale: float = 1.0,
    k_scale: Tensor | None = None,
    max_keys: int | None = None,
    round_to_half: bool = False,
    use_fast_accum: bool = False,
    shuffled: bool = False,
) -> Tensor:
    """`indexer_scores` over a paged cache, as float32 [B, T, max_keys].

    `k_cache` is [pages, page size, D], with `k_scale` [pages, page size]. Or it is packed, as in DeepGEMM and
    aiter: [pages, page size, 1, D + 4], where each page holds its fp8 keys and then their float32 scales.
    Packed uint8 has q's format. Either form may have any page size and any strides. With `shuffled`, each
    page's fp8 keys are in aiter's 16 x 16 tiles, and 16 must divide the page size and D.

    Key n of sequence b lies in page `block_table[b, n // page size]`. `seqlens_k` is int32: as [B, T], the
    keys that each token sees; as [B], the keys that the last token sees, while each earlier token sees one
    fewer. `max_keys` defaults to the table's capacity.

    If a sequence sees a key that has no page in the cache, every score that its tokens see is NaN.
    """
    options = (scale, k_scale, max_keys, round_to_half, use_fast_accum, shuffled)
    return paged_indexer(q, k_cache, weights, block_table, seqlens_k, None, *options)


def paged_indexer_topk(
    q: Tensor,
    k_cache: Tensor,
    weights: Tensor,
    block_table: Tensor,
    seqlens_k: Tensor,
    topk: int,
    *,
    sorted: bool = True,
    scale: float = 1.0,
    k_scale: Tensor | None = None,
    max_keys: int | None = None,
    round_to_half: bool = False,
    use_fast_accum: bool = False,
    shuffled: bool = False,
) -> Tensor:
    """`indexer_topk` for the scores of `paged_indexer_scores`. It lists positions in each sequence.

    If a sequence sees a key that has no page in the cache, its lists are all -1.
    """
    options = (scale, k_scale, max_keys, round_to_half, use_fast_accum, shuffled)
    return paged_indexer(q, k_cache, weights, block_table, seqlens_k, _required(topk), *options, sorted)


def _required(topk: int | None) -> int:
    if topk is None:
        raise TypeError("topk must be a number of keys, but is None")
    return topk


def _dense(*arguments: Tensor | float | None, **keywords: int) -> Tensor:
    q = arguments[0]
    if not isinstance(q, Tensor) or q.dim() != 3:
        return dense_indexer(*arguments, **keywords)
    for name, dims in _UNBATCHED_DIMS.items():
        tensor = arguments[_DENSE_ARGUMENTS.index(name)]
        if isinstance(tensor, Tensor) and tensor.dim() != len(dims):
            raise ValueError(
                f"{name} must be [{', '.join(dims)}], because q has no batch dimension, "
                f"but has shape {list(tensor.shape)}"
            )
    batched = [x.unsqueeze(0) if isinstance(x, Tensor) and x.dim() > 0 else x for x in arguments]
    return dense_indexer(*batched, **keywords).squeeze(0)
