"""Cases of dense attention and torch's signature for it, with their gradients."""

import math
from dataclasses import dataclass
from unittest import mock

import torch

import hipattn
from hipattn._ops.attention import reference as attention_reference
from hipattn._testing import accuracy
from tests.contracts.properties.case import GRADIENT_SLACK, Case, Error, beside_torch, widened, with_gradients
from tests.contracts.properties.record import Record
from tests.contracts.properties.values import Values, past
from tests.ops.attention.mask_helpers import as_dense, blocks_over, in_type, structured

_LSE_SHARE = 1e-5


@dataclass(frozen=True, repr=False)
class Mask(Record):
    dtype: torch.dtype = torch.bool
    rank: int = 4
    broadcast: tuple = ()
    """Dimensions of size 1, counted from the last."""
    hiding: str = "0"
    """What a float mask adds to some keys and rows: a number, or "min" for the type's lowest."""
    structure: str | None = None
    """One of mask_helpers.STRUCTURES, in place of random elements."""

    def add_to(self, values, full_size):
        size = _broadcast_size(full_size, self.rank, self.broadcast)
        if self.structure:
            visible = structured(self.structure, size, values.integers).to(values.device)
            return values.add("mask", in_type(visible, self.dtype, self._hiding_number()))
        hidden = values.normal(*size) > 0.5
        if len(size) > 1:
            hidden |= values.normal(*size[:-1], 1) > 1.5
        if self.dtype == torch.bool:
            return values.add("mask", ~hidden)
        hiding = self._hiding_number()
        return values.add("mask", values.normal(*size).masked_fill(hidden, hiding).to(self.dtype))

    def _hiding_number(self) -> float:
        return torch.finfo(self.dtype).min if self.hiding == "min" else float(self.hiding)


@dataclass(frozen=True, repr=False)
class BlockMask(Record):
    size: tuple = (64, 64)
    rank: int = 4
    broadcast: tuple = ()
    """Dimensions of size 1, counted from the last."""
    threshold: float = 0.0
    """A block is visible if a normal number is above it."""

    def add_to(self, values: Values, scores: tuple) -> torch.Tensor:
        full_size = (*scores[:2], *blocks_over(*scores[2:], self.size))
        size = _broadcast_size(full_size, self.rank, self.broadcast)
        return values.add("block_mask", values.normal(*size) > self.threshold)


def _broadcast_size(full_size: tuple, rank: int, broadcast: tuple) -> list[int]:
    return [1 if dim in broadcast else full_size[dim] for dim in range(-min(rank, len(full_size)), 0)]


@dataclass(frozen=True, kw_only=True, repr=False)
class AttentionCase(Case):
    """A subclass defines `fill`, `forward(tensors)` and `reference(tensors, dtype)`."""

    batch: int = 1
    queries: int = 1
    keys: int = 1
    key_heads: int = 1
    group: int = 1
    size: int = 8
    value_size: int = 8
    spread: float = 1.0
    """The standard deviation of q and k."""
    scale: float | None = None
    causal: bool = False
    window: tuple = (-1, -1)
    softcap: float = 0.0
    slopes: int = 0
    """The rank of ALiBi's slopes, if there are any."""
    sinks: torch.dtype | None = None
    dropout: float = 0.0
    wanted: tuple = ()
    """The inputs that require grad."""
    incoming: tuple = ("out",)
    """The outputs that get a gradient."""
    gradient_spread: float = 1.0
    baseline_in_float32: bool = False
    """PyTorch's error is that of float32, rounded at the end, as it is where the input type overflows."""

    @property
    def heads(self):
        return self.key_heads * self.group

    def add_queries(self, values, *tokens):
        values.add_normal("q", (*tokens, self.heads, self.size), self.dtype, self.spread)
        if self.slopes:
            values.add("alibi_slopes", values.normal(*(self.batch, self.heads)[-self.slopes :]).abs() / 8)
        if self.sinks:
            values.add_normal("sinks", (self.heads,), self.sinks, 2)
        if self.wanted and "out" in self.incoming:
            size = (*tokens, self.heads, self.value_size)
            values.add_normal("grad_out", size, self.dtype, self.gradient_spread)
        if self.wanted and "lse" in self.incoming:
            size = (*tokens[:-1], self.heads, tokens[-1])
            values.add_normal("grad_lse", size, torch.float32, self.gradient_spread)

    def add_keys(self, values, *tokens, suffix="", may_expand=True):
        for name, size, std in (("k", self.size, self.spread), ("v", self.value_size, 1)):
            values.add_normal(name + suffix, (*tokens, self.key_heads, size), self.dtype, std, may_expand)

    def flash_options(self, tensors):
        """Under flash-attn's names."""
        return {
            "softmax_scale": self.scale,
            "causal": self.causal,
            "window_size": self.window,
            "softcap": self.softcap,
            "alibi_slopes": tensors.get("alibi_slopes"),
            "sinks": tensors.get("sinks"),
            "return_lse": True,
        }

    def op_options(self, tensors):
        names = ("mask", "seqlens_q", "seqlens_k", "alibi_slopes", "sinks")
        return {
            **{name: tensors[name] for name in names if name in tensors},
            "scale": self.scale,
            "causal": self.causal,
            "window_left": self.window[0],
            "window_right": self.window[1],
            "softcap": self.softcap,
            "dropout_p": self.dropout,
        }

    def attend(self, q, k, v, tensors, dtype, **options):
        """The reference of a dense batch, with the dropout masks that `run` gets."""
        if self.dropout:
            torch.manual_seed(self.seed)
            options["dropout_seed"] = torch.randint(2**63 - 1, (2,), device=self.device)
        return accuracy.attention(q, k, v, dtype=dtype, **self.op_options(tensors), **options)

    def run(self, tensors):
        if self.dropout:
            torch.manual_seed(self.seed)
        return with_gradients(self.forward, tensors, self.wanted)

    def expected(self, tensors, dtype):
        given = tensors if dtype == self.dtype else widened(tensors, dtype)
        return with_gradients(lambda leaves: self.reference(leaves, dtype), given, self.wanted)

    def exact_and_baseline(self, tensors, results, own_rule=("lse",)):
        exact, baseline = (self.expected(tensors, dtype) for dtype in (torch.float64, self.dtype))
        pairs = ((baseline[name], exact[name]) for name in exact if name not in own_rule)
        if self.baseline_in_float32 or not all(torch.equal(x.isfinite(), y.isfinite()) for x, y in pairs):
            with _rounding_score_gradients(self.dtype):
                wide = self.expected(tensors, torch.float32)
            baseline = {name: x.to(results[name].dtype) for name, x in wide.items()}
        return exact, baseline

    def lse_error(self, lse, exact):
        """In every type, logits are summed in float32. Its rounding grows with their size."""
        logit_spread = self.spread**2 * (1 if self.scale is None else abs(self.scale) * math.sqrt(self.size))
        unit = max(float(logit_spread), 1) + exact.abs().nan_to_num(posinf=0)
        return Error(accuracy.largest_error(lse / unit, exact / unit), _LSE_SHARE)

    def errors(self, tensors, results):
        exact, baseline = self.exact_and_baseline(tensors, results)
        errors = {"lse": self.lse_error(results["lse"], exact.pop("lse"))} if "lse" in exact else {}
        for name in exact:
            assert results[name].dtype == tensors.get(name[1:], tensors["q"]).dtype, (
                f"{name} has another type"
            )
            # A sum past the type's range rounds to infinity, and rightly.
            rounded = exact[name].to(results[name].dtype)
            for each in (exact, baseline):
                each[name] = torch.where(rounded.isinf(), rounded.to(each[name].dtype), each[name])
            slack = 0 if name == "out" else GRADIENT_SLACK * min(self.gradient_spread, 1)
            errors[name] = beside_torch(results[name], exact[name], baseline[name], slack)
        return errors


@dataclass(frozen=True, kw_only=True, repr=False)
class Attention(AttentionCase):
    mask: Mask | None = None
    block_mask: BlockMask | None = None
    top_left: bool = False
    padded: str = ""
    """Which of "q" and "k" have lengths."""
    out_of_range: bool = False
    """Some lengths are out of range."""

    def fill(self, values):
        self.add_queries(values, self.batch, self.queries)
        self.add_keys(values, self.batch, self.keys)
        if self.mask:
            self.mask.add_to(values, (self.batch, self.heads, self.queries, self.keys))
        if self.block_mask:
            self.block_mask.add_to(values, (self.batch, self.heads, self.queries, self.keys))
        for side, count, names in (("q", self.queries, ("q", "grad_out")), ("k", self.keys, ())):
            if side in self.padded:
                lengths = values.add_int32(
                    f"seqlens_{side}", values.lengths(self.batch, count, self.out_of_range)
                )
                for name in names:
                    values.mark_unused(name, past(lengths, count))
        hidden = ~self._visible(values.tensors).unflatten(1, (self.key_heads, self.group)).any(2).any(2)
        for name in "kv":
            values.mark_unused(name, hidden.mT[..., None])

    def _visible(self, tensors):
        """[B, H, Sq, Sk]."""
        queries, keys = (
            tensors.get(f"seqlens_{side}", torch.tensor(count, device=self.device))
            .clamp(0, count)
            .view(-1, 1, 1, 1)
            for side, count in (("q", self.queries), ("k", self.keys))
        )
        query, key = (torch.arange(count, device=self.device) for count in (self.queries, self.keys))
        ahead = key - query[:, None] - (0 if self.top_left else keys - queries)
        left, right = self.window[0], 0 if self.causal else self.window[1]
        visible = (query[:, None] < queries) & (key < keys)
        visible = visible & ((left < 0) | (ahead >= -left)) & ((right < 0) | (ahead <= right))
        if (mask := tensors.get("mask")) is not None:
            visible = visible & (mask if mask.dtype == torch.bool else mask != -math.inf)
        if self.block_mask:
            visible = visible & as_dense(tensors["block_mask"], self.block_mask.size, self.queries, self.keys)
        return visible.expand(self.batch, self.heads, self.queries, self.keys)

    def op_options(self, tensors: dict) -> dict:
        options = super().op_options(tensors)
        if self.block_mask:
            options.update(block_mask=tensors["block_mask"], block_size=self.block_mask.size)
        return options

    def forward(self, tensors):
        options = {**self.op_options(tensors), "causal_top_left": self.top_left}
        out, lse = torch.ops.hipattn.flash_attn(*(tensors[name] for name in "qkv"), **options)
        return {"out": out, "lse": lse}

    def reference(self, tensors, dtype):
        out, lse = self.attend(
            *(tensors[name] for name in "qkv"), tensors, dtype, causal_top_left=self.top_left
        )
        return {"out": out, "lse": lse}


@dataclass(frozen=True, kw_only=True, repr=False)
class Sdpa(AttentionCase):
    """It has no window, softcap, slopes, sinks or `lse`."""

    outer: tuple = ()
    """Batch dimensions before `batch`."""
    shared: tuple = ()
    """Pairs of an input's name and a batch dimension, counted from the last, in which it has the size 1."""
    mask: Mask | None = None

    @property
    def summed_in_any_order(self):
        return [f"d{name}" for name, _ in self.shared] + ["dmask"] * bool(self.outer)

    def fill(self, values):
        def batch_of(name):
            sizes = (*self.outer, self.batch)
            return [1 if (name, dim) in self.shared else sizes[dim] for dim in range(-len(sizes), 0)]

        values.add_normal("q", (*batch_of("q"), self.heads, self.queries, self.size), self.dtype, self.spread)
        values.add_normal(
            "k", (*batch_of("k"), self.key_heads, self.keys, self.size), self.dtype, self.spread
        )
        values.add_normal("v", (*batch_of("v"), self.key_heads, self.keys, self.value_size), self.dtype)
        rows = (*self._batch(values.tensors), self.heads, self.queries)
        if self.mask:
            self.mask.add_to(values, (*rows, self.keys))
        if self.wanted:
            values.add_normal("grad_out", (*rows, self.value_size), self.dtype, self.gradient_spread)

    def forward(self, tensors):
        operands = (tensors.get(name) for name in ("q", "k", "v", "mask"))
        options = (self.dropout, self.causal, self.scale, self.key_heads > 1)
        return {"out": hipattn.scaled_dot_product_attention(*operands, *options)}

    def reference(self, tensors, dtype):
        batch = self._batch(tensors)

        def merged(tensor, *size):
            return tensor.expand(*batch, *size).flatten(0, -4)

        operands = (merged(tensors[name], -1, -1, -1).transpose(1, 2) for name in "qkv")
        mask = {"mask": merged(tensors["mask"], self.heads, self.queries, self.keys)} if self.mask else {}
        out, _ = self.attend(*operands, mask, dtype, causal_top_left=True)
        return {"out": out.transpose(1, 2).unflatten(0, batch)}

    @staticmethod
    def _batch(tensors):
        return torch.broadcast_shapes(*(tensors[name].shape[:-3] for name in "qkv"))


def _rounding_score_gradients(dtype):
    """Only the scores outgrow the input type. Their gradients are still rounded to it, as torch ops do."""
    exact_product = attention_reference._grouped_product

    def product(left, right):
        result = exact_product(left, right)
        if result.requires_grad:
            result.register_hook(lambda grad: grad.to(dtype).to(grad.dtype))
        return result

    return mock.patch.object(attention_reference, "_grouped_product", product)
