"""Inputs and assertions for the convolution's tests."""

import torch
import torch.nn.functional as F

import hipattn

# Each turns `make(n, c, h, w)`, a contiguous tensor of any size, into an [n, c, h, w] view.
LAYOUTS = {
    "contiguous": lambda make, n, c, h, w: make(n, c, h, w),
    "channels-last": lambda make, n, c, h, w: make(n, h, w, c).permute(0, 3, 1, 2),
    "channel-slice": lambda make, n, c, h, w: make(n, 3 * c, h, w)[:, c : 2 * c],
    "channels-last-slice": lambda make, n, c, h, w: make(n, h, w, c + 3).permute(0, 3, 1, 2)[:, 1:-2],
    "crop": lambda make, n, c, h, w: make(n, c, h + 2, w + 2)[..., 1:-1, 1:-1],
    "channels-last-crop": lambda make, n, c, h, w: make(n, h + 1, w + 1, c).permute(0, 3, 1, 2)[..., 1:, 1:],
    "hw-transposed": lambda make, n, c, h, w: make(n, c, w, h).transpose(2, 3),
    "batch-inside": lambda make, n, c, h, w: make(c, h, w, n).permute(3, 0, 1, 2),
    "every-other": lambda make, n, c, h, w: make(2 * n, 2 * c, 2 * h, 2 * w)[::2, ::2, ::2, ::2],
    "offset": lambda make, n, c, h, w: make(n * c * h * w + 1)[1:].view(n, c, h, w),
    "expanded-batch": lambda make, n, c, h, w: make(1, c, h, w).expand(n, c, h, w),
    "expanded-channels": lambda make, n, c, h, w: make(n, 1, h, w).expand(n, c, h, w),
    "expanded-pixels": lambda make, n, c, h, w: make(n, c, 1, 1).expand(n, c, h, w),
}


def make_image(backend, size, layout="contiguous", dtype=torch.float16):
    return LAYOUTS[layout](lambda *shape: backend.randn(*shape, dtype=dtype), *size)


def make_inputs(backend, size=(2, 40, 6, 8), channels_out=24, layout="contiguous", dtype=torch.float16):
    weight = backend.randn(channels_out, size[1], 1, 1) / max(size[1], 1) ** 0.5
    return (
        make_image(backend, size, layout, dtype),
        weight.to(dtype),
        backend.randn(channels_out, dtype=dtype),
    )


def aligned_copy(tensor):
    """torch is the yardstick here, so it gets nothing that its GPU libraries might trip over."""
    return tensor.clone(memory_format=torch.contiguous_format)


def torch_conv(x, weight, bias=None, stride=1):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return F.conv2d(aligned_copy(x), weight.reshape(*weight.shape[:2], 1, 1), bias, stride)


def exact_conv(x, weight, bias=None, stride=1):
    rows, columns = (stride, stride) if isinstance(stride, int) else stride
    out = torch.einsum("nchw,kc->nkhw", x[..., ::rows, ::columns].double(), weight.flatten(1).double())
    return out if bias is None else out + bias.double()[:, None, None]


def error_of(actual, exact):
    assert actual.shape == exact.shape
    return (actual.double() - exact).abs().max().item()


def run_and_check(x, weight, bias=None, stride=1):
    out = hipattn.conv1x1(x, weight, bias, stride)
    exact = exact_conv(x, weight, bias, stride)
    assert out.dtype == x.dtype
    assert error_of(out, exact) <= 2 * error_of(torch_conv(x, weight, bias, stride), exact)
    is_channels_last = x.stride(1) == 1 and x.size(1) > 1
    assert out.is_contiguous(
        memory_format=torch.channels_last if is_channels_last else torch.contiguous_format
    )
    return out


def gradients(conv, inputs, grad_out, stride=1):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return torch.autograd.grad(conv(*leaves, stride), leaves, grad_out)


def check_gradients(inputs, grad_out, stride=1, slack=1e-3):
    ours = gradients(hipattn.conv1x1, inputs, grad_out, stride)
    theirs = gradients(torch_conv, inputs, aligned_copy(grad_out), stride)
    exact = gradients(exact_conv, [tensor.double() for tensor in inputs], grad_out.double(), stride)
    for name, our, their, expected in zip(("x", "weight", "bias"), ours, theirs, exact, strict=True):
        assert error_of(our, expected) <= 2 * error_of(their, expected) + slack, name
    return ours
