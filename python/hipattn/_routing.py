"""What stands in for torch's functions under `patch`. Dynamo traces all of it."""

import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from hipattn import _live, _patch, _sdpa

# A module that is imported under a patch may keep these functions after it.
is_enabled = False

torch_sdpa: Callable[..., Tensor] = torch._C._nn.scaled_dot_product_attention
torch_conv2d: Callable[..., Tensor] = torch.conv2d
torch_multi_head = F.multi_head_attention_forward
# Dynamo knows the original, and would put it in the graph unread, where no cache key shows the patch.
_traceable_multi_head = types.FunctionType(
    torch_multi_head.__code__, torch_multi_head.__globals__, None, torch_multi_head.__defaults__
)

_MAX_HEAD_SIZE = 512
_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_PLAIN_CLASSES = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
_SUBCLASS = "an argument is not a plain tensor"
_conv1x1 = torch.ops.hipattn.conv1x1.default

_Function = TypeVar("_Function")
_run_while_tracing: Callable[[_Function], _Function] = torch.compiler.assume_constant_result


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    arguments = (query, key, value, attn_mask, dropout_p, is_causal)
    if not is_enabled:
        return torch_sdpa(*arguments, scale=scale, enable_gqa=enable_gqa)
    is_bias = attn_mask is not None and _sdpa.is_causal_bias(attn_mask)
    reason = _why_not(query, key, value, None if is_bias else attn_mask) or _why_not_attention(query, value)
    _count("scaled_dot_product_attention", reason)
    if reason is None:
        return _sdpa.scaled_dot_product_attention(*arguments, scale, enable_gqa)
    return _leave(
        _SUBCLASS if is_bias else reason, torch_sdpa, *arguments, scale=scale, enable_gqa=enable_gqa
    )


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: str | int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    if not is_enabled:
        return torch_conv2d(input, weight, bias, stride, padding, dilation, groups)
    steps = stride if isinstance(stride, (tuple, list)) else (stride, stride)
    reason = _why_not(input, weight, bias) or _why_not_convolution(weight, steps, padding, groups)
    _count("conv2d", reason)
    if reason is None:
        out: Tensor = _conv1x1(input, weight, bias, steps, _torch_layout=True)
        return out
    return _leave(reason, torch_conv2d, input, weight, bias, stride, padding, dilation, groups)


def multi_head_attention_forward(*args: Any, **kwargs: Any) -> Any:
    if is_enabled and kwargs.get("need_weights", args[15] if len(args) > 15 else True):
        _count("multi_head_attention_forward", "need_weights is True, and hipattn never stores the weights")
    return _traceable_multi_head(*args, **kwargs)


def _why_not(first: Tensor, *others: Tensor | None) -> str | None:
    for tensor in (first, *others):
        if tensor is not None and type(tensor) not in _PLAIN_CLASSES:
            return _SUBCLASS
    if first.device.type != "cuda" and not (first.is_cpu and _live.emulating):
        return "the tensors are not on a GPU"
    if first.is_nested or first.layout != torch.strided:
        return "the tensors are nested or not strided"
    if first.dtype not in _TYPES:
        return "the type is not float16, bfloat16 or float32"
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "inside torch.func or forward-mode autograd"
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return "inside torch.jit.trace"
    return None


def _why_not_attention(query: Tensor, value: Tensor) -> str | None:
    if _user_chose_backend():
        return "sdpa_kernel or torch.backends.cuda has chosen among torch's kernels"
    if query.size(-1) > _MAX_HEAD_SIZE or value.size(-1) > _MAX_HEAD_SIZE:
        return f"the head size is over {_MAX_HEAD_SIZE}"
    return None


def _why_not_convolution(weight: Tensor, steps: Any, padding: Any, groups: int) -> str | None:
    if weight.shape[2:] != (1, 1):
        return "the kernel is not 1x1"
    if groups != 1:
        return "it has several groups"
    sides = tuple(padding) if isinstance(padding, (tuple, list)) else (padding,)
    if sides not in ((0, 0), (0,), ("valid",)) and not (sides == ("same",) and max(steps) == 1):
        return "it has padding"
    return None


@_run_while_tracing
def _user_chose_backend() -> bool:
    """cuDNN's switch is left out: many programs turn off that one alone, to avoid it and not to choose."""
    cuda = torch.backends.cuda
    return not (
        cuda.flash_sdp_enabled()  # type: ignore[no-untyped-call]
        and cuda.mem_efficient_sdp_enabled()  # type: ignore[no-untyped-call]
        and cuda.math_sdp_enabled()  # type: ignore[no-untyped-call]
        and torch._C._get_overrideable_sdp_enabled()
    )


@_run_while_tracing
def _count(name: str, reason: str | None) -> bool:
    _patch.count_call(name, reason)
    return True


def _leave(reason: str, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if reason != _SUBCLASS or F.scaled_dot_product_attention is torch_sdpa:
        return function(*args, **kwargs)
    # A subclass, such as torch's CausalBias, may ask whether `func is F.scaled_dot_product_attention`.
    bound = F.scaled_dot_product_attention, F.conv2d
    F.scaled_dot_product_attention, F.conv2d = torch_sdpa, torch_conv2d
    try:
        return function(*args, **kwargs)
    finally:
        if is_enabled:  # another thread may have ended the patch meanwhile
            F.scaled_dot_product_attention, F.conv2d = bound


# torch.jit.script compiles torch's own functions in place of these.
torch.jit._builtins._register_builtin(scaled_dot_product_attention, "aten::scaled_dot_product_attention")
torch.jit._builtins._register_builtin(conv2d, "aten::conv2d")
vars(multi_head_attention_forward)["__prepare_scriptable__"] = lambda: torch_multi_head
