"""Cases of `conv1x1`, with its gradients."""

from dataclasses import dataclass

import torch

import hipattn
from tests.contracts.properties.case import GRADIENT_SLACK, Case, beside_torch, widened, with_gradients
from tests.ops.conv1x1.helpers import exact_conv, torch_conv


@dataclass(frozen=True, kw_only=True, repr=False)
class Conv1x1(Case):
    batch: int | None = 1
    """None leaves that dimension out."""
    channels: int = 1
    filters: int = 1
    height: int = 1
    width: int = 1
    stride: tuple = (1, 1)
    has_bias: bool = False
    is_weight_flat: bool = False
    wanted: tuple = ()
    """The inputs that require grad."""
    gradient_spread: float = 1.0

    def fill(self, values):
        batch = () if self.batch is None else (self.batch,)
        values.add_normal("x", (*batch, self.channels, self.height, self.width), self.dtype)
        size = (self.filters, self.channels)
        values.add_normal("weight", size, self.dtype, max(self.channels, 1) ** -0.5)
        if self.has_bias:
            values.add_normal("bias", (self.filters,), self.dtype)
        if self.wanted:
            pixels = -(-self.height // self.stride[0]), -(-self.width // self.stride[1])
            values.add_normal("grad_out", (*batch, self.filters, *pixels), self.dtype, self.gradient_spread)

    def run(self, tensors):
        def forward(leaves):
            weight = leaves["weight"] if self.is_weight_flat else leaves["weight"][..., None, None]
            return {"out": hipattn.conv1x1(leaves["x"], weight, leaves.get("bias"), self.stride)}

        return with_gradients(forward, tensors, self.wanted)

    def expected(self, conv, tensors):
        def forward(leaves):
            x = leaves["x"][None] if self.batch is None else leaves["x"]
            out = conv(x, leaves["weight"], leaves.get("bias"), self.stride)
            return {"out": out[0] if self.batch is None else out}

        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return with_gradients(forward, tensors, self.wanted)

    def errors(self, tensors, results):
        exact = self.expected(exact_conv, widened(tensors, torch.float64))
        if 0 in (tensors["x"].numel(), self.filters):  # torch refuses these.
            baseline = {name: x.to(self.dtype) for name, x in exact.items()}
        else:
            baseline = self.expected(torch_conv, tensors)
        assert all(result.dtype == self.dtype for result in results.values())
        slack = GRADIENT_SLACK * min(self.gradient_spread, 1)
        return {
            name: beside_torch(results[name], exact[name], baseline[name], 0 if name == "out" else slack)
            for name in exact
        }
