"""How DTensor may shard the private ops. Each rule is for one dimension of the mesh.

A rule lists the placements of the outputs and then of the inputs. Inputs placed otherwise are redistributed.
csrc/torch/common/dtensor.cpp imports this module when a DTensor first reaches an op.
"""

import math
from typing import Any

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from hipattn._ops.attention.inputs import INPUT_NAMES, split_arguments

_ops = torch.ops.hipattn
_Rule = tuple[list[Any], list[Any]]


def _present(placements: Any, values: Any) -> list[Placement | None]:
    """None for each value that is no tensor."""
    return _where(placements, [hasattr(value, "placements") for value in values])


def _where(placements: Any, exists: Any) -> list[Placement | None]:
    return [placement if each else None for placement, each in zip(placements, exists, strict=True)]


def _along(spec: Any, dim: int) -> Placement:
    """Of a tensor that broadcasts, where `dim` counts from the end."""
    if spec is None or spec.ndim < -dim or spec.shape[dim] == 1:
        return Replicate()
    return Shard(spec.ndim + dim)


def _gradient(placement: Placement) -> Placement:
    """Of an input to a computation that is sharded."""
    return Partial() if placement.is_replicate() else placement


def _ways_to_shard(inputs: Any) -> list[tuple[dict[str, Placement], Placement]]:
    """The placements of attention's inputs by name, and that of its tensors that are shaped like lse."""
    q, k, rank = inputs.q, inputs.k, inputs.q.ndim
    whole: dict[str, Placement] = dict.fromkeys(INPUT_NAMES, Replicate())
    ways: list[tuple[dict[str, Placement], Placement]] = [(whole, Replicate())]
    if inputs.offsets_q is None:
        batch = whole | dict.fromkeys(("q", "k", "v", "seqlens_q", "seqlens_k"), Shard(0))
        batch.update(mask=_along(inputs.mask, -rank), alibi_slopes=_along(inputs.alibi_slopes, -2))
        ways.append((batch, Shard(0)))

    # Each rank must hold whole groups of query heads, however many mesh dimensions share them out.
    sharers = math.prod(
        size
        for size, *placements in zip(q.mesh.shape, q.placements, k.placements, strict=True)
        if not all(placement.is_shard(0) for placement in placements)
    )
    key_heads = k.shape[-2]
    if key_heads in (1, q.shape[-2]) or key_heads % sharers == 0:
        keys = _along(k, -2) if q.shape[-2] > 1 else Shard(rank - 2)
        heads = dict(
            whole,
            q=Shard(rank - 2),
            k=keys,
            v=keys,
            mask=_along(inputs.mask, -3),
            alibi_slopes=_along(inputs.alibi_slopes, -1),
            sinks=Shard(0),
        )
        ways.append((heads, Shard(rank - 3)))
    return ways


def _attention(*arguments: Any) -> list[_Rule]:
    inputs, (_, for_backward, _) = split_arguments(arguments)
    q: Any = inputs.q
    has_residual = for_backward and q.tensor_meta.dtype.itemsize == 2
    outputs = (True, True, has_residual, for_backward)
    return [
        (
            _where((way["q"], rows, way["q"], rows), outputs),
            [*_present(way.values(), arguments[: len(way)]), None, None, None],
        )
        for way, rows in _ways_to_shard(inputs)
    ]


def _attention_backward(*arguments: Any) -> list[_Rule]:
    inputs, (*_, wanted, _) = split_arguments(arguments)
    outputs = (wanted[0], wanted[1], wanted[1], wanted[2], wanted[3])
    rules = []
    for way, rows in _ways_to_shard(inputs):
        sources = [way[name] for name in ("q", "k", "v", "mask", "sinks")]
        gradients = sources if way["q"].is_replicate() else map(_gradient, sources)
        tensors = (*way.values(), way["q"], way["q"], rows, way["q"], rows)
        rules.append(
            (_where(gradients, outputs), [*_present(tensors, arguments[: len(tensors)]), *[None] * 5])
        )
    return rules


def _conv1x1(x: Any, weight: Any, bias: Any, *options: Any) -> list[_Rule]:
    return [
        (
            [batch],
            [*_present((batch, Replicate(), Replicate()), (x, weight, bias)), *[None] * len(options)],
        )
        for batch in (Replicate(), Shard(0))
    ]


def _conv1x1_backward(grad_out: Any, x: Any, weight: Any, stride: Any, needed: Any, path: str) -> list[_Rule]:
    return [
        (
            [
                each if wanted else Replicate()
                for each, wanted in zip((batch, sums, sums), needed, strict=True)
            ],
            [batch, batch, Replicate(), None, None, None],
        )
        for batch, sums in ((Replicate(), Replicate()), (Shard(0), Partial()))
    ]


register_sharding(_ops._flash_attn.default)(_attention)
register_sharding(_ops._flash_attn_paged.default)(_attention)
register_sharding(_ops._flash_attn_backward.default)(_attention_backward)
register_sharding(_ops._conv1x1.default)(_conv1x1)
register_sharding(_ops._conv1x1_backward.default)(_conv1x1_backward)
