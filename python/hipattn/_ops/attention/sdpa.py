"""torch's `scaled_dot_product_attention`, as views around the `flash_attn` op."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor

from hipattn._ops.attention.jagged import attend_packed, packed_values
from hipattn._ops.attention.op import flash_attn, refuse_learned

_Causal = Literal["top left", "bottom right"] | None
_Options = tuple[float, _Causal, float | None]  # dropout_p, where the causal mask is aligned, and scale


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, for `[..., heads, length, head size]`.

    Batch and head dimensions broadcast, and `is_causal` aligns top left. In memory, the output's dimensions
    are in the order of the query's, with the head size innermost. Jagged nested tensors run as packed
    sequences.
    """
    refuse_learned("scale", scale)
    if query.is_nested:
        if attn_mask is not None:
            raise ValueError("attn_mask must be None with nested tensors")
        packed = _broadcast(*packed_values(query, key, value), 3, enable_gqa)
        return attend_packed((query, key, value), packed, dropout_p, is_causal, scale)
    causal: _Causal = "top left" if is_causal else None
    if attn_mask is not None and is_causal_bias(attn_mask):
        causal, attn_mask = _corner_of(attn_mask, query, key, is_causal), None
    options = (dropout_p, causal, scale)
    q_size, k_size, v_size = query.shape, key.shape, value.shape
    if (
        len(q_size) == len(k_size) == len(v_size) == 4
        and q_size[0] == k_size[0] == v_size[0]
        and k_size[1] == v_size[1]
        and (enable_gqa or k_size[1] == q_size[1])
    ):
        return _attend(query, key, value, attn_mask, options)

    rank = max(len(q_size), len(k_size), len(v_size))
    if attn_mask is not None and attn_mask.dim() > rank:
        raise ValueError(
            f"attn_mask may have at most {rank} dimensions, but has shape {list(attn_mask.shape)}"
        )
    query, key, value = _broadcast(query, key, value, max(rank, 4), enable_gqa)
    if key.size(-3) == value.size(-3):
        out = _attend(query, key, value, attn_mask, options)
    else:
        out = _attend_unequal_groups(query, key, value, attn_mask, options)
    for _ in range(4 - rank):
        out = out.squeeze(0)
    return out


def is_causal_bias(mask: Tensor) -> bool:
    """Whether it is torch's `CausalBias`, whose elements mean nothing. That class is slow to import."""
    return isinstance(mask, Tensor) and hasattr(mask, "seq_len_kv")


def _corner_of(bias: Any, query: Tensor, key: Tensor, is_causal: bool) -> _Causal:
    if is_causal:
        raise ValueError("is_causal must be False when attn_mask is a CausalBias")
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return "top left"
    if bias.seq_len_kv - bias.seq_len_q != key.size(-2) - query.size(-2):
        raise ValueError(
            f"attn_mask must be for {query.size(-2)} queries and {key.size(-2)} keys, but is "
            f"causal_lower_right({bias.seq_len_q}, {bias.seq_len_kv})"
        )
    return "bottom right"


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: _Options) -> Tensor:
    dropout_p, causal, scale = options
    # Each keyword costs host time, so defaults are left out.
    keywords: dict[str, Any] = {"_heads_first": True}
    if causal == "top left":
        keywords["causal_top_left"] = True
    if dropout_p != 0:
        keywords["dropout_p"] = dropout_p
    return flash_attn(query, key, value, mask, scale, causal is not None, **keywords)[0]


def _broadcast(query: Tensor, key: Tensor, value: Tensor, rank: int, enable_gqa: bool) -> list[Tensor]:
    """Views with one batch shape. The heads of key and value each divide the query's."""
    given = (query, key, value)
    if min(tensor.dim() for tensor in given) < 2:
        raise _shape_error("must each have at least 2 dimensions", given)
    tensors = [tensor[(None,) * (rank - tensor.dim())] for tensor in given]
    leading = [_common_size([tensor.size(dim) for tensor in tensors]) for dim in range(rank - 2)]
    heads = tensors[0].size(-3) if enable_gqa else leading[-1]
    batch = [size for size in leading[:-1] if size is not None]
    if len(batch) < rank - 3:
        raise _shape_error("must have batch dimensions that broadcast", given)
    if heads is None:
        raise _shape_error("must have equal numbers of heads, or one, unless enable_gqa is set", given)
    key_heads, value_heads = tensors[1].size(-3), tensors[2].size(-3)
    if any(count != heads and (count == 0 or heads % count != 0) for count in (key_heads, value_heads)):
        raise _shape_error("must have key and value heads that divide the query's", given)
    counts = (
        heads,
        value_heads if key_heads == 1 else key_heads,
        key_heads if value_heads == 1 else value_heads,
    )
    return [tensor.expand(*batch, count, -1, -1) for tensor, count in zip(tensors, counts, strict=True)]


def _common_size(sizes: Sequence[int]) -> int | None:
    common = 1
    for size in sizes:
        if common == 1:
            common = size
        elif size != 1 and size != common:
            return None
    return common


def _shape_error(rule: str, tensors: Sequence[Tensor]) -> ValueError:
    shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors)
    return ValueError(f"query, key and value {rule}, but have the shapes {shapes}")


def _attend_unequal_groups(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: _Options
) -> Tensor:
    """Key and value differ in heads. Each run of query heads that shares both is a call of its own."""
    heads = query.size(-3)
    key_group, value_group = heads // key.size(-3), heads // value.size(-3)
    step = math.gcd(key_group, value_group)
    if mask is not None:
        mask = mask[(None,) * (3 - mask.dim())]
        if mask.size(-3) not in (1, heads):
            raise ValueError(f"attn_mask must broadcast to {heads} heads, but has shape {list(mask.shape)}")
    # A call with no keys gives zeros of the right type and layout.
    no_keys, no_values = (tensor.detach()[..., :1, :0, :] for tensor in (key, value))
    out = _attend(query.detach(), no_keys, no_values, None, (0.0, None, None))
    for head in range(0, heads, step):
        out[..., head : head + step, :, :] = _attend(
            query.narrow(-3, head, step),
            key.narrow(-3, head // key_group, 1),
            value.narrow(-3, head // value_group, 1),
            mask if mask is None or mask.size(-3) == 1 else mask.narrow(-3, head, step),
            options,
        )
    return out
