"""How DTensor may shard the private ops. Each rule is for one dimension of the mesh.

A rule lists the placements of the outputs and then of the inputs. Inputs placed otherwise are redistributed.
csrc/torch/common/dtensor.cpp imports this module when a DTensor first reaches an op.
"""

import math
from itertools import zip_longest
from typing import Any

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from hipattn._ops.attention.inputs import INPUT_NAMES, split_arguments

_ops = torch.ops.hipattn
_Rule = tuple[list[Any], list[Any]]


def _inputs(placements: Any, arguments: Any) -> list[Placement | None]:
    """`placements` covers the leading arguments. Any argument that is no tensor gets None."""
    return [
        each if hasattr(value, "placements") else None for each, value in zip_longest(placements, arguments)
    ]


def _outputs(placements: Any, exists: Any) -> list[Placement | None]:
    return [placement if each else None for placement, each in zip(placements, exists, strict=True)]


def _along(spec: Any, dim: int) -> Placement:
    """Of a tensor that broadcasts, where `dim` counts from the end."""
    if spec is None or spec.ndim < -dim or spec.shape[dim] == 1:
        return Replicate()
    return Shard(spec.ndim + dim)


def _gradient(placement: Placement) -> Placement:
    """Of an input to a computation that is sharded."""
    return Partial() if placement.is_replicate() else placement


def _strategies(inputs: Any) -> list[tuple[dict[str, Placement], Placement]]:
    """The placements of attention's inputs by name, and that of its tensors that are shaped like lse."""
    q, k, rank = inputs.q, inputs.k, inputs.q.ndim
    whole: dict[str, Placement] = dict.fromkeys(INPUT_NAMES, Replicate())
    strategies: list[tuple[dict[str, Placement], Placement]] = [(whole, Replicate())]
    if inputs.offsets_q is None:
        batch = whole | dict.fromkeys(("q", "k", "v", "seqlens_q", "seqlens_k"), Shard(0))
        batch.update(mask=_along(inputs.mask, -rank), alibi_slopes=_along(inputs.alibi_slopes, -2))
        batch.update(block_mask=_along(inputs.block_mask, -rank))
        strategies.append((batch, Shard(0)))

    # Each rank must hold whole groups of query heads, however many mesh dimensions share them out.
    head_shards = math.prod(
        size
        for size, *placements in zip(q.mesh.shape, q.placements, k.placements, strict=True)
        if not all(placement.is_shard(0) for placement in placements)
    )
    key_heads = k.shape[-2]
    if key_heads in (1, q.shape[-2]) or key_heads % head_shards == 0:
        keys = _along(k, -2) if q.shape[-2] > 1 else Shard(rank - 2)
        heads = dict(
            whole,
            q=Shard(rank - 2),
            k=keys,
            v=keys,
            mask=_along(inputs.mask, -3),
            block_mask=_along(inputs.block_mask, -3),
            alibi_slopes=_along(inputs.alibi_slopes, -1),
            sinks=Shard(0),
            k_descale=_along(inputs.k_descale, -1),
            v_descale=_along(inputs.v_descale, -1),
        )
        strategies.append((heads, Shard(rank - 3)))
    return strategies


@register_sharding([_ops._flash_attn.default, _ops._flash_attn_paged.default])
def _attention(*arguments: Any) -> list[_Rule]:
    inputs, (_, for_backward, _) = split_arguments(arguments)
    has_residual = for_backward and arguments[0].tensor_meta.dtype.itemsize == 2
    exists = (True, True, has_residual, for_backward)
    return [
        (_outputs((strategy["q"], rows, strategy["q"], rows), exists), _inputs(strategy.values(), arguments))
        for strategy, rows in _strategies(inputs)
    ]


@register_sharding(_ops._flash_attn_backward.default)
def _attention_backward(*arguments: Any) -> list[_Rule]:
    inputs, (*_, wanted, _) = split_arguments(arguments)
    exists = (wanted[0], wanted[1], wanted[1], wanted[2], wanted[3])
    rules = []
    for strategy, rows in _strategies(inputs):
        sources = [strategy[name] for name in ("q", "k", "v", "mask", "sinks")]
        gradients = sources if strategy["q"].is_replicate() else map(_gradient, sources)
        tensors = (*strategy.values(), strategy["q"], strategy["q"], rows, strategy["q"], rows)
        rules.append((_outputs(gradients, exists), _inputs(tensors, arguments)))
    return rules


@register_sharding(_ops._conv1x1.default)
def _conv1x1(*arguments: Any) -> list[_Rule]:
    return [([x], _inputs((x, Replicate(), Replicate()), arguments)) for x in (Replicate(), Shard(0))]


@register_sharding(_ops._conv1x1_backward.default)
def _conv1x1_backward(*arguments: Any) -> list[_Rule]:
    *_, needed, _ = arguments
    return [
        (
            [each if wanted else Replicate() for each, wanted in zip((x, sums, sums), needed, strict=True)],
            _inputs((x, x, Replicate()), arguments),
        )
        for x, sums in ((Replicate(), Replicate()), (Shard(0), Partial()))
    ]
