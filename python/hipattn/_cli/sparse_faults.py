"""Sparse attention's small calls for the known faults. No length fills a tile."""

import torch
from torch import Tensor, bfloat16

import hipattn
from hipattn._cli import calls, fp8_records, sparse_calls
from hipattn._cli.gathering import Gathering
from hipattn._cli.trial import Relocate, Trial, require, unmoved

_SIZE, _VALUE_SIZE = 576, 512


def _lists(trial: Trial, tokens: int, topk: int, keys: int) -> Tensor:
    """With gaps and repeats. Each ends with the last key, beyond which an over-read would go."""
    lists = (trial.randn.chances(2, tokens, topk) * keys).int().clamp(max=keys - 1)
    lists[..., 1::7] = -1
    lists[..., 2] = lists[..., -1] = keys - 1
    return lists


def _inputs(trial: Trial, dtype: torch.dtype, relocate: Relocate) -> tuple[Gathering, Tensor]:
    # Lists this short are not split, which spares the emulator a kernel for each type.
    tokens, heads, keys, topk = trial.sized((67, 67, 2051, 515), (2, 5, 43, 37))
    q, k = (relocate(trial.randn(2, *size, _SIZE, dtype=dtype)) for size in ((tokens, heads), (keys, 1)))
    indices = relocate(_lists(trial, tokens, topk, keys))
    return sparse_calls.in_sequences(q, k, indices, _VALUE_SIZE), indices


def forward(trial: Trial, dtype: torch.dtype, relocate: Relocate) -> calls.Call:
    return sparse_calls.attention(*_inputs(trial, dtype, relocate))


def backward(trial: Trial, dtype: torch.dtype, relocate: Relocate, gradients: int = 2) -> calls.Call:
    """Runs the forward pass. The call is its backward pass, for the first `gradients` of q and k."""
    inputs, indices = _inputs(trial, dtype, relocate)
    q, k = inputs.q.detach(), inputs.cache.detach()
    leaves = [operand.requires_grad_() for operand in (q, k)[:gradients]]
    with trial.kernels():
        out = hipattn.sparse_attention(q, k, k[..., : inputs.value_size], indices)
    grad = relocate(trial.randn(*out.shape, dtype=dtype))
    return calls.Call(
        lambda: torch.autograd.grad(out, leaves, grad, retain_graph=True),
        lambda: sparse_calls.expected_gradients(inputs, grad)[1 : 1 + gradients],
    )


def decode_from_records(trial: Trial, dtype: torch.dtype, relocate: Relocate) -> calls.Call:
    """Its lists are long enough to be split among workgroups."""
    heads, pages, topk = trial.sized((67, 129, 2051), (5, 3, 131))
    q = relocate(trial.randn(2, 1, heads, _SIZE, dtype=dtype))
    cache = relocate(fp8_records.random(trial.randn, pages, 64, 1))
    indices = relocate(_lists(trial, 1, topk, pages * 64))
    return sparse_calls.decode(Gathering(q, cache, indices.long(), _VALUE_SIZE), indices=indices)


def backward_keeps_the_path(trial: Trial) -> None:
    for path in ("matrix", "scalar") if trial.has_matrix_units(bfloat16) else ("scalar",):
        with hipattn.kernel_path(path):
            call = backward(trial, bfloat16, unmoved, gradients=1)  # q's shows the path, with one kernel
        trial.judge(call)
        require(
            trial.paths[-1] == path, f"forward took the {path} path, but backward the {trial.paths[-1]} path"
        )
