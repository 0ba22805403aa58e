"""The known faults of attention's backward pass."""

import itertools

import torch
from torch import Tensor, bfloat16, float16

import hipattn
from hipattn._cli import calls
from hipattn._cli.trial import Trial, require


def _backward_after(trial: Trial, path: str, q: Tensor, k: Tensor, v: Tensor) -> calls.Call:
    """Runs the forward pass on `path`. The call is its backward pass, after that context has ended."""
    leaves = [operand.requires_grad_() for operand in (q, k, v)]
    with trial.kernels(), hipattn.kernel_path(path):
        out, _ = torch.ops.hipattn.flash_attn(*leaves)
    grad = trial.randn(*out.shape, dtype=out.dtype)
    return calls.Call(
        lambda: torch.autograd.grad(out, leaves, grad, retain_graph=True),
        lambda: list(calls.expected_gradients(q, k, v, grad).values())[1:],
    )


def loose_gradients(trial: Trial) -> None:
    """Sharp softmaxes, whose gradients are small differences of large terms."""
    # The fault shows most at two tokens, and there in one draw of six.
    lengths = [1, *[2] * 18, 5, 17, 128]
    short = list(itertools.product(lengths, trial.sized([16, 32, 64], [16, 32])))
    shapes = trial.sized([*short, (1024, 59)], short)
    for dtype, (length, size) in itertools.product(trial.sized([float16, bfloat16], [bfloat16]), shapes):
        q, k, v = (trial.randn(2, length, 5, size, dtype=dtype, std=std) for std in (5, 3, 3))
        trial.judge(_backward_after(trial, "auto", q, k, v))


def backward_keeps_the_path(trial: Trial) -> None:
    for path in ("matrix", "scalar") if trial.has_matrix_units(bfloat16) else ("scalar",):
        q, k, v = (trial.randn(2, length, 2, 32) for length in (37, 83, 83))
        trial.judge(_backward_after(trial, path, q, k, v))
        require(
            trial.paths[-1] == path, f"forward took the {path} path, but backward the {trial.paths[-1]} path"
        )
