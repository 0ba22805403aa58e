"""Runs attention forward and backward, and judges that against autograd through the float64 reference."""

import torch

from hipattn._testing import accuracy
from tests import accuracy_record
from tests.ops.attention.helpers import flash_attn, make_qkv

GRADIENT_SLACK = 1e-3
DIFFERENTIABLE = ("q", "k", "v", "mask", "sinks")


def make_call(backend, *lengths, **sizes):
    """The op's keywords, for q, k and v."""
    return dict(zip("qkv", make_qkv(backend, *lengths, **sizes), strict=True))


def incoming_for(call, with_lse=False):
    """Random gradients of `out`, and perhaps of `lse`."""
    q, v = call["q"], call["v"]
    grad_out = torch.randn(*q.shape[:-1], v.size(-1), device=q.device).to(q.dtype)
    return [grad_out, torch.randn(q.shape[:-1], device=q.device).mT][: 1 + with_lse]


def differentiate(function, call, incoming):
    """`out`, `lse`, and the gradient of each float tensor that can have one, by name."""
    leaves = {
        name: call[name].detach().requires_grad_()
        for name in DIFFERENTIABLE
        if name in call and call[name].is_floating_point()
    }
    outputs = function(**{**call, **leaves})
    pairs = [(x, grad.to(x.dtype)) for x, grad in zip(outputs, incoming, strict=False) if x.requires_grad]
    grads = [torch.zeros_like(leaf) for leaf in leaves.values()]
    if pairs:
        used, given = zip(*pairs, strict=True)
        grads = torch.autograd.grad(used, list(leaves.values()), given, materialize_grads=True)
    return {"out": outputs[0].detach(), "lse": outputs[1].detach(), **dict(zip(leaves, grads, strict=True))}


def next_dropout_seed(device):
    """What the next call with dropout will draw."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        return torch.randint(2**63 - 1, (2,), device=device)


def check_gradients(call, incoming=None, *, function=flash_attn, reference=accuracy.attention):
    """Returns what `differentiate` does. `reference` also takes `dtype`, and any `dropout_seed`."""
    incoming = incoming or incoming_for(call)
    q = call["q"]
    seed = {"dropout_seed": next_dropout_seed(q.device)} if call.get("dropout_p") else {}
    result = differentiate(function, call, incoming)

    def expected_in(dtype):
        wide = {
            name: x.to(torch.promote_types(x.dtype, dtype))
            for name, x in call.items()
            if name in DIFFERENTIABLE and x.is_floating_point() and dtype != q.dtype
        }
        return differentiate(reference, {**call, **wide, **seed, "dtype": dtype}, incoming)

    exact, baseline = expected_in(torch.float64), expected_in(q.dtype)
    if not all(x.isfinite().all() for name, x in baseline.items() if name != "lse"):
        baseline = {name: x.to(result[name].dtype) for name, x in expected_in(torch.float32).items()}
    torch.testing.assert_close(result["lse"].double(), exact.pop("lse"), rtol=1e-5, atol=1e-5)
    for name, expected in exact.items():
        assert result[name].dtype == call.get(name, q).dtype
        accuracy_record.judge(
            "output" if name == "out" else f"grad of {name}",
            q.dtype,
            accuracy.largest_error(result[name], expected),
            accuracy.torch_error(baseline[name], expected),
            0.0 if name == "out" else GRADIENT_SLACK,
        )
    return result


def call_with_options(backend, *lengths, **sizes):
    call = make_call(backend, *lengths, heads=4, key_heads=2, **sizes)
    return {
        **call,
        "mask": backend.randn(1, 4, call["q"].size(1), call["k"].size(1)),
        "sinks": backend.randn(4),
    }
