"""The known faults: inputs on which users of other AMD kernels met crashes or wrong values."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, bfloat16, float32

import hipattn
from hipattn._cli import calls, gradient_faults, sparse_faults, tasks, value_faults
from hipattn._cli.text import TYPE_NAMES
from hipattn._cli.trial import Failure, Relocate, Trial, require, unmoved
from hipattn._compat.internals import FakeTensorMode
from hipattn._ops.attention.op import flash_attn
from hipattn._testing import accuracy

_PATHS = ("matrix", "scalar", "rocwmma")
_GUARD_PAGES = tasks.Phase("mapping guard pages", is_optional=True)
_INDUCTOR = tasks.Phase("inductor", is_optional=True)


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable[[Trial], None]
    applies: Callable[[Trial], bool] = lambda trial: True
    traces: bool = False
    """It uses torch's tracing, which is not safe in two threads at once."""


# A small call of each op, whose lengths fill no tile.
MakeCall = Callable[[Trial, torch.dtype, Relocate], calls.Call]


def _attention(trial: Trial, dtype: torch.dtype, relocate: Relocate) -> calls.Call:
    q, k, v = (relocate(trial.randn(5, length, 2, 128, dtype=dtype)) for length in (4, 656, 656))
    return calls.attention(q, k, v)


def _conv1x1(trial: Trial, dtype: torch.dtype, relocate: Relocate) -> calls.Call:
    sizes = ((2, 72, 5, 7), (41, 72, 1, 1), (41,))
    x, weight, bias = (relocate(trial.randn(*size, dtype=dtype)) for size in sizes)
    return calls.conv1x1(x, weight, bias)


def _indexer(trial: Trial, dtype: torch.dtype, relocate: Relocate) -> calls.Call:
    tokens, keys = trial.sized((509, 2051), (5, 131))
    q, k = (relocate(trial.randn(1, *size, 128, dtype=dtype)) for size in ((tokens, 64), (keys,)))
    weights = relocate(trial.randn(1, tokens, 64, dtype=float32))
    # The last token sees every key.
    return calls.indexer_scores(q, k, weights, causal=True, pos0=keys - tokens)


_OPS: dict[str, MakeCall] = {
    "flash_attn": _attention,
    "conv1x1": _conv1x1,
    "indexer_scores": _indexer,
    "sparse_attention": sparse_faults.forward,
}
# These share sparse attention's choice of path, but read memory in their own ways.
_OTHER_READERS: dict[str, MakeCall] = {
    "sparse_backward": sparse_faults.backward,
    "sparse_fp8_decode": sparse_faults.decode_from_records,
}


def _has_path(op: str, path: str, trial: Trial) -> bool:
    """What the device must offer to bf16, worked out without asking the op."""
    if path == "rocwmma":
        return op == "indexer_scores" and trial.device["has_rocwmma"]
    return path == "scalar" or trial.has_matrix_units(bfloat16)


def _tail_over_read(make_call: MakeCall, trial: Trial) -> None:
    # Each operand is an allocation of its exact size, which is what a memory checker needs.
    trial.judge(make_call(trial, bfloat16, unmoved))
    if failure := tasks.failure_of(_GUARD_PAGES):
        trial.notes.append(f"ran without guard pages, as mapping them failed: {failure}")
        return
    with tasks.in_phase(_GUARD_PAGES):
        guarded = make_call(trial, bfloat16, trial.guarded)
    trial.judge(guarded)


def _single_query_gqa(trial: Trial) -> None:
    keys = trial.sized(4096, 200)
    k, v = (trial.randn(3, keys, 2, 128) for _ in "kv")
    trial.judge(calls.attention(trial.randn(3, 1, 8, 128), k, v))


def _zero_head_size(trial: Trial) -> None:
    keys = trial.sized(1000, 70)
    q, k, v = trial.randn(2, 4, 2, 0), trial.randn(2, keys, 2, 0), trial.randn(2, keys, 2, 128)
    call = calls.attention(q, k, v)
    out, _ = trial.judge(call)
    mean = v.double().mean(1, keepdim=True).expand(out.shape)
    trial.accuracies.append(calls.Accuracy(accuracy.largest_error(out, mean), call.expected[0].limit))


def _lse_type(trial: Trial) -> None:
    for dtype in (*TYPE_NAMES, torch.float64):
        q, k, v = (trial.randn(1, length, 2, 128, dtype=dtype) for length in (4, 70, 70))
        if dtype == torch.float64:  # Only the CPU reference takes it.
            q, k, v = q.cpu(), k.cpu(), v.cpu()
            with tasks.in_phase(tasks.KERNELS):
                real = flash_attn(q, k, v)[1]
        else:
            real = trial.judge(calls.attention(q, k, v))[1]
        with tasks.in_phase(tasks.KERNELS), FakeTensorMode() as mode:
            fake = flash_attn(*map(mode.from_tensor, (q, k, v)))[1]
        wanted = torch.promote_types(dtype, float32)
        require(
            real.dtype == fake.dtype == wanted,
            f"for {dtype}, lse must be {wanted}, but is {real.dtype}, and {fake.dtype} when traced",
        )


def _transposed(*operands: Tensor) -> calls.Outputs:
    return flash_attn(*(x.transpose(1, 2).contiguous() for x in operands))


def _permuted(*operands: Tensor) -> calls.Outputs:
    return flash_attn(*(x.permute(1, 0, 2, 3).contiguous() for x in operands))


# On the CPU, inductor would spend most of the check's time on probing for vector instructions. The first
# option skips that. The second keeps the code scalar where the process has already probed: inductor caches
# it on disk, and a process that has not probed can't compile vector code.
_SCALAR_CPU_CODE: dict[str, Any] = {"cpp.vec_isa_ok": False, "cpp.simdlen": 1}


@cache
def _compiled(function: Callable[..., calls.Outputs], backend: str) -> Callable[..., calls.Outputs]:
    options = _SCALAR_CPU_CODE if backend == "inductor" else None
    return torch.compile(function, fullgraph=True, dynamic=False, backend=backend, options=options)


def _copied(operand: Tensor) -> calls.Outputs:
    return [operand.transpose(1, 2).contiguous()]


def _working_backend(trial: Trial) -> str:
    """inductor needs Triton on a GPU and a C++ compiler on the CPU, so it first compiles torch's ops."""
    if failure := tasks.failure_of(_INDUCTOR):
        reason = failure.splitlines()[0]
        trial.notes.append(f"compiled with aot_eager, as inductor fails without hipattn too: {reason}")
        return "aot_eager"
    operand = trial.randn(2, 3, 70, 128)
    with tasks.in_phase(_INDUCTOR):
        if not torch.equal(*_compiled(_copied, "inductor")(operand), *_copied(operand)):
            raise ArithmeticError("its copy of a transposed tensor is wrong")
    return "inductor"


def _compiled_strides(
    function: Callable[..., calls.Outputs],
    order: tuple[int, ...],
    full: tuple[int, ...],
    reduced: tuple[int, ...],
    trial: Trial,
) -> None:
    backend = _working_backend(trial)
    operands = [trial.randn(*trial.sized(full, reduced)) for _ in "qkv"]
    q, k, v = (operand.permute(order).contiguous() for operand in operands)
    eager = trial.judge(calls.attention(q, k, v))
    with trial.kernels(), torch.inference_mode():
        compiled = _compiled(function, backend)(*operands)
    for name, ours, theirs in zip(("out", "lse"), compiled, eager, strict=True):
        require(torch.equal(ours, theirs), f"compiled and eager {name} differ")
        require(ours.stride() == theirs.stride(), f"compiled and eager {name} have different strides")


_CHANNELS, _HEADS, _HEAD_SIZE = 128, 4, 32


def _timm_block(attend: Callable[[Trial, Tensor, bool, Tensor | None], Tensor], trial: Trial) -> None:
    """`attend` gives `[1, pixels, heads, head size]`, from an image, whether to add biases, and a mask."""
    height, width = trial.sized((32, 48), (6, 12))
    pixels = height * width
    for bias, masked in itertools.product((True, False), repeat=2):
        image = trial.randn(1, _CHANNELS, height, width, dtype=float32)
        out = attend(trial, image, bias, trial.randn(pixels, pixels, dtype=float32) if masked else None)
        # The projection's input is a copy or a view, by how attention laid out its output.
        strides = (_CHANNELS, 1, width * _CHANNELS, _CHANNELS)
        view = out.contiguous().as_strided(image.shape, strides)
        for x in (view, view.contiguous()):
            _project(trial, x, _CHANNELS, bias)


def _project(trial: Trial, x: Tensor, filters: int, bias: bool) -> Tensor:
    weight = trial.randn(filters, x.size(1), 1, 1, dtype=float32, std=x.size(1) ** -0.5)
    return trial.judge(calls.conv1x1(x, weight, trial.randn(filters, dtype=float32) if bias else None))[0]


def _attention_2d(trial: Trial, image: Tensor, bias: bool, mask: Tensor | None) -> Tensor:
    """timm's `expand_first` changes nothing here, because the block keeps its width."""
    packed = _project(trial, image, 3 * _CHANNELS, bias)
    head_first = packed.view(1, _HEADS, 3, _HEAD_SIZE, -1).transpose(1, 2)
    head_second = packed.view(1, 3, _HEADS, _HEAD_SIZE, -1)
    for views in (head_first.mT, head_second.mT, head_first.mT.contiguous()):
        q, k, v = views.unbind(1)
        (out,) = trial.judge(calls.sdpa(q, k, v, mask))
    return out


def _multi_query_attention_2d(trial: Trial, image: Tensor, bias: bool, mask: Tensor | None) -> Tensor:
    """Its one key head broadcasts, without `enable_gqa`."""
    q, k, v = (
        _project(trial, image, heads * _HEAD_SIZE, bias).view(1, heads, _HEAD_SIZE, -1).mT.contiguous()
        for heads in (_HEADS, 1, 1)
    )
    return trial.judge(calls.sdpa(q, k, v, mask))[0]


def _judge_on_path(trial: Trial, call: calls.Call, path: str) -> None:
    with hipattn.kernel_path(path):
        trial.judge(call)
    require(trial.paths[-1] == path, f"the {path} path was forced, but the {trial.paths[-1]} path ran")


def _empty_body(path: str, trial: Trial) -> None:
    _judge_on_path(trial, _indexer(trial, bfloat16, unmoved), path)


def _one_gate(op: str, trial: Trial) -> None:
    for dtype, name in TYPE_NAMES.items():
        trial.judge(_OPS[op](trial, dtype, unmoved))
        has_kernel = (op, dtype) != ("sparse_attention", float32)
        wanted = (
            "matrix"
            if has_kernel and trial.has_matrix_units(dtype) and trial.requested_path != "scalar"
            else "scalar"
        )
        require(trial.paths[-1] == wanted, f"{name} took the {trial.paths[-1]} path, not the {wanted} path")


def _backend_switch(op: str, trial: Trial) -> None:
    call = _OPS[op](trial, bfloat16, unmoved)
    unforced = trial.explain(call)
    for path in _PATHS:
        if _has_path(op, path, trial):
            _judge_on_path(trial, call, path)
            continue
        try:
            with trial.kernels(), hipattn.kernel_path(path):
                call.run()
        except RuntimeError as error:
            if tasks.has_outside_cause(error):
                raise
            require(unforced.passed_over[path] in str(error), f"the refusal lacks its reason: {error}")
        else:
            raise Failure(f"the {path} path was forced and does not exist, but nothing was raised")
    require(trial.explain(call) == unforced, "a forced path outlived its context")


def _for_each_op(case: Callable[[str, Trial], None]) -> list[Case]:
    return [Case(op, partial(case, op)) for op in _OPS]


FAULTS: dict[str, list[Case]] = {
    "tail-over-read": [
        Case(name, partial(_tail_over_read, make_call)) for name, make_call in (_OPS | _OTHER_READERS).items()
    ],
    "single-query-gqa": [Case("flash_attn", _single_query_gqa)],
    "zero-head-size": [Case("flash_attn", _zero_head_size)],
    "lse-type": [Case("flash_attn", _lse_type, traces=True)],
    "compiled-strides": [
        Case(
            "transpose",
            partial(_compiled_strides, _transposed, (0, 2, 1, 3), (1, 16, 32768, 128), (1, 3, 70, 128)),
            traces=True,
        ),
        Case(
            "permute",
            partial(_compiled_strides, _permuted, (1, 0, 2, 3), (29760, 2, 5, 128), (70, 2, 5, 128)),
            traces=True,
        ),
    ],
    "strided-1x1": [
        Case("Attention2d", partial(_timm_block, _attention_2d)),
        Case("MultiQueryAttention2d", partial(_timm_block, _multi_query_attention_2d)),
    ],
    "empty-wmma-body": [
        Case(path, partial(_empty_body, path), applies=partial(_has_path, "indexer_scores", path))
        for path in _PATHS
    ],
    "one-gate-for-all": _for_each_op(_one_gate),
    "backend-switch": [
        *_for_each_op(_backend_switch),
        Case("backward", gradient_faults.backward_keeps_the_path),
        Case("sparse_backward", sparse_faults.backward_keeps_the_path),
    ],
    "loose-gradients": [Case("flash_attn", gradient_faults.loose_gradients)],
    "bad-page": [Case("kv_cache", value_faults.bad_page)],
    "hidden-nan": [Case("kv_cache", value_faults.hidden_nan)],
    "flushed-subnormals": [
        Case("conv1x1", value_faults.subnormal_conv1x1),
        Case("indexer_scores", value_faults.subnormal_indexer),
    ],
}
