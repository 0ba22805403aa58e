"""Calls of the ops that can judge their own results against float64."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import hipattn
from hipattn._cli.scoring import Scoring
from hipattn._ops.indexer import reference as indexer_reference
from hipattn._testing import accuracy

Outputs = Sequence[Tensor]

_ERROR_RATIO = 2  # to the error of the PyTorch reference in the input type
GRADIENT_SLACK = 1e-3
LSE_SLACK = 1e-5  # the GPU's exp2 and log2 are not correctly rounded
_INDEXER_ERROR = 2e-4  # of the largest score
_ROUNDED_INDEXER_ERROR = 2e-3
_SAMPLED_ROWS = 384
_MOST_HELD_SCORES = 1 << 27  # by autograd, in the reference
_PLAIN = Scoring()


class Accuracy(NamedTuple):
    error: float
    limit: float

    @property
    def complaint(self) -> str:
        """Empty for a right result."""
        if self.error == math.inf:
            return "an element is NaN, wrongly infinite, or was never written"
        if self.error <= self.limit < math.inf:
            return ""
        return f"the error is {self.error:.3g}, and the limit is {self.limit:.3g}"


class Expected(NamedTuple):
    value: Tensor
    limit: float
    part: Any = ...
    """The index of the part of the output that `value` holds."""


@dataclass
class Call:
    run: Callable[[], Outputs]
    compute_expected: Callable[[], list[Expected]]
    dropped_bytes: int = 0
    """Outputs of the op that `run` does not return."""
    is_random: bool = False
    """`expected` then holds only for a run under `_fixed_seed`."""
    values_of: Callable[[Outputs], Outputs] | None = None
    """Turns outputs that can't be judged by their distance, such as indices, into what `expected` holds."""

    @cached_property
    def expected(self) -> list[Expected]:
        return self.compute_expected()

    def repeatable(self, outputs: Outputs) -> Outputs:
        """What to judge for `outputs`. Of a random call they show only a NaN, so it runs again, seeded."""
        if not self.is_random or has_nan(outputs):
            return outputs
        with _fixed_seed(outputs[0].device):
            return self.run()

    def accuracy(
        self, outputs: Outputs, limit_of: Callable[[Expected], float] = lambda e: e.limit
    ) -> Accuracy:
        """That of the worst output. A NaN counts wherever it lies."""
        if self.values_of:
            outputs = self.values_of(outputs)
        return worst(
            [
                Accuracy(
                    math.inf
                    if output.isnan().any()
                    else accuracy.largest_error(output[expected.part], expected.value),
                    limit_of(expected),
                )
                for output, expected in zip(outputs, self.expected[: len(outputs)], strict=True)
            ]
        )


def worst(accuracies: Sequence[Accuracy]) -> Accuracy:
    return max(accuracies, key=lambda each: (bool(each.complaint), each.error / (each.limit or 1)))


def on_path(path: str) -> AbstractContextManager[object]:
    """The default runs as a user's program does, with no context at all."""
    return nullcontext() if path == "auto" else hipattn.kernel_path(path)


def has_nan(outputs: Outputs) -> bool:
    return any(output.isnan().any() for output in outputs)


def largest_finite(tensor: Tensor) -> float:
    return tensor.nan_to_num(0, 0, 0).abs().max().item()


def attention(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = _PLAIN) -> Call:
    """`flash_attn`. A long q is judged on a sample of rows."""

    def expected() -> list[Expected]:
        # The reference numbers dropout's rows from 0, so it needs them all.
        rows = (torch.arange if scoring.dropout else sample_rows)(q.size(1)).to(q.device)
        (out, lse), (torch_out, torch_lse) = (
            _reference(q[:, rows], k, v, scoring, _Place(rows, k.size(1) - q.size(1)), dtype)
            for dtype in (torch.float64, q.dtype)
        )
        return [
            Expected(out, limit_for(torch_out, out), (slice(None), rows)),
            Expected(lse, limit_for(torch_lse, lse) + LSE_SLACK, (..., rows)),
        ]

    return Call(lambda: scoring.attend(q, k, v), expected, is_random=bool(scoring.dropout))


def sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Call:
    """`scaled_dot_product_attention`. Its output is transposed to `[B, Sq, H, Dv]`."""
    q, k, v = (operand.transpose(1, 2) for operand in (query, key, value))
    return Call(
        lambda: [hipattn.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)],
        attention(q, k, v, Scoring(mask)).compute_expected,
        dropped_bytes=lse_bytes(query),
    )


def attention_gradients(q: Tensor, k: Tensor, v: Tensor, grad: Tensor, scoring: Scoring, wanted: str) -> Call:
    """`flash_attn` and the `wanted` gradients, judged on the last key head of the last sequence."""
    group = q.size(2) // k.size(2)
    of_queries, of_keys = ((slice(-1, None), slice(None), slice(-heads, None)) for heads in (group, 1))
    operands = {"q": q, "k": k, "v": v}

    def attend(*leaves: Tensor) -> Tensor:
        given = operands | dict(zip(wanted, leaves, strict=True))
        return scoring.attend(*given.values())[0]

    def expected() -> list[Expected]:
        start = q.size(0) - 1, q.size(2) - group
        found = expected_gradients(q[of_queries], k[of_keys], v[of_keys], grad[of_queries], scoring, start)
        return [found[name]._replace(part=of_keys if name in "kv" else of_queries) for name in f"o{wanted}"]

    leaves = [operands[name] for name in wanted]
    return Call(lambda: with_gradients(attend, leaves, grad), expected, lse_bytes(q), bool(scoring.dropout))


def expected_gradients(
    q: Tensor, k: Tensor, v: Tensor, grad: Tensor, scoring: Scoring = _PLAIN, start: tuple[int, int] = (0, 0)
) -> dict[str, Expected]:
    """Attention's output under "o", and the gradients under "q", "k" and "v".

    The tensors may be the last heads of a larger call, from the sequence and head in `start`.
    """
    batch, length, heads, _ = q.shape
    step = length if scoring.dropout else max(_MOST_HELD_SCORES // (batch * heads * k.size(1)), 1)

    def of_rows(rows: Tensor, dtype: torch.dtype) -> Outputs:
        place = _Place(rows, k.size(1) - length, *start)
        return with_gradients(
            lambda q, k, v: _reference(q, k, v, scoring, place, dtype)[0],
            [operand.to(dtype) for operand in (q[:, rows], k, v)],
            grad[:, rows].to(dtype),
        )

    def reference(dtype: torch.dtype) -> Outputs:
        parts = [of_rows(rows, dtype) for rows in torch.split(torch.arange(length, device=q.device), step)]
        out, dq, dk, dv = zip(*parts, strict=True)
        return [torch.cat(out, 1), torch.cat(dq, 1), torch.stack(dk).sum(0), torch.stack(dv).sum(0)]

    return {
        name: Expected(exact, limit_for(rounded, exact) + (0 if name == "o" else GRADIENT_SLACK))
        for name, exact, rounded in zip("oqkv", reference(torch.float64), reference(q.dtype), strict=True)
    }


class _Place(NamedTuple):
    """Where some rows, of the last sequences and heads, lie in a call."""

    rows: Tensor
    offset: int
    """The position of the call's first query among the keys."""
    sequence: int = 0
    head: int = 0


def _reference(
    q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, place: _Place, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    sequences, heads, keys = (torch.arange(n, device=q.device) for n in (q.size(0), q.size(2), k.size(1)))
    mask = scoring.as_mask(
        place.offset, dtype, place.sequence + sequences, place.head + heads, place.rows, keys
    )
    options: dict[str, Any] = {"softcap": scoring.softcap}
    if scoring.dropout:
        with _fixed_seed(q.device):
            seed = torch.randint(torch.iinfo(torch.int64).max, (2,), device=q.device)  # as the op draws it
        # Dropout numbers the heads through the batch, and the reference takes a sequence to have only these.
        earlier_heads = place.sequence * (place.head + len(heads)) + place.head
        options.update(
            dropout_p=scoring.dropout, dropout_seed=seed, first_sequence=earlier_heads // len(heads)
        )
    return accuracy.attention(q, k, v, mask, dtype=dtype, **options)


@contextmanager
def _fixed_seed(device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        yield


def with_gradients(function: Callable[..., Tensor], operands: Sequence[Tensor], grad: Tensor) -> Outputs:
    """The output, and then the gradient of each operand."""
    leaves = [operand.detach().requires_grad_() for operand in operands]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad)]


def conv1x1(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1) -> Call:
    def reference(dtype: torch.dtype) -> Tensor:
        # Not F.conv2d, which rounds fp32 to TF32 by default, and is what fails on some layouts elsewhere.
        pixels = x[:, :, ::stride, ::stride].movedim(1, 3).to(dtype).contiguous()
        out = F.linear(pixels, weight.flatten(1).to(dtype), None if bias is None else bias.to(dtype))
        return out.movedim(3, 1)

    def expected() -> list[Expected]:
        exact = reference(torch.float64)
        return [Expected(exact, limit_for(reference(x.dtype), exact))]

    return Call(lambda: [hipattn.conv1x1(x, weight, bias, stride)], expected)


def indexer_scores(q: Tensor, k: Tensor, weights: Tensor, **options: Any) -> Call:
    def expected() -> list[Expected]:
        exact = indexer_reference.scores(indexer_reference.Inputs(q, k, weights, **options), torch.float64)
        is_rounded = options.get("round_to_half") or q.element_size() == 1
        share = _ROUNDED_INDEXER_ERROR if is_rounded else _INDEXER_ERROR
        return [Expected(exact, share * largest_finite(exact))]

    return Call(lambda: [hipattn.indexer_scores(q, k, weights, **options)], expected)


def indexer_topk(q: Tensor, k: Tensor, weights: Tensor, topk: int, is_sorted: bool) -> Call:
    """Every token must see `topk` keys. Near ties may fall either way, so a list is judged by its scores."""

    @cache
    def exact() -> Tensor:
        return indexer_reference.scores(indexer_reference.Inputs(q, k, weights), torch.float64)

    def expected() -> list[Expected]:
        return [Expected(exact().topk(topk).values, 2 * _INDEXER_ERROR * largest_finite(exact()))]

    def listed_scores(outputs: Outputs) -> Outputs:
        keys = outputs[0].long()
        scores = exact().gather(2, keys.clamp(0, k.size(1) - 1))
        if (keys < 0).any() or (keys >= k.size(1)).any() or (keys.sort().values.diff() == 0).any():
            return [torch.full_like(scores, torch.nan)]
        return [scores if is_sorted else scores.sort(descending=True).values]

    def run() -> Outputs:
        return [hipattn.indexer_topk(q, k, weights, topk, sorted=is_sorted)]

    return Call(run, expected, values_of=listed_scores)


def limit_for(low_precision: Tensor, exact: Tensor) -> float:
    return _ERROR_RATIO * accuracy.torch_error(low_precision, exact)


def lse_bytes(q: Tensor) -> int:
    return math.prod(q.shape[:-1]) * torch.float32.itemsize


def sample_rows(length: int) -> Tensor:
    """All rows of a short sequence. Of a long one, both ends and a fixed random choice between."""
    if length <= _SAMPLED_ROWS:
        return torch.arange(length)
    between = 1 + torch.randperm(length - 2, generator=torch.Generator().manual_seed(0))[: _SAMPLED_ROWS - 2]
    return torch.cat([between, torch.tensor([0, length - 1])])


class Random:
    """Normal data from a generator of its own, so that a run repeats and leaves torch's alone."""

    def __init__(self, device: torch.device, seed: int = 0) -> None:
        self._generator = torch.Generator(device).manual_seed(seed)
        self._device = device

    def __call__(self, *size: int, dtype: torch.dtype = torch.bfloat16, std: float = 1.0) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self._device).normal_(0, std, generator=self._generator)

    def chances(self, *size: int) -> Tensor:
        """Uniform from 0 to 1."""
        return torch.rand(size, device=self._device, generator=self._generator)
