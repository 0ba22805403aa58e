"""The 1x1 convolution and its gradients in PyTorch, for CPU tensors, a chunk of pixels at a time."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

_CHUNK_ELEMENTS = 1 << 21

_Chunk = tuple[slice, slice, slice, slice]


def _chunks(image: Tensor, channels: int) -> Iterator[_Chunk]:
    """Indices that cover `image`, each of few enough pixels for that many channels."""
    room = _CHUNK_ELEMENTS // max(channels, 1)
    cuts = []
    for size in (image.size(3), image.size(2), image.size(0)):
        step = max(min(size, room), 1)
        room //= step
        cuts.append([slice(first, first + step) for first in range(0, size, step)])
    for images, rows, columns in itertools.product(*reversed(cuts)):
        yield images, slice(None), rows, columns


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _pixel_rows(image: Tensor) -> Tensor:
    return _widened(image).movedim(1, -1).flatten(0, 2)


def convolve_pixels(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """Writes the product of each pixel of `x` with `weight` `[K, C]`, plus `bias`, to `out`."""
    columns = _widened(weight).t()
    with torch.autocast("cpu", enabled=False):
        for chunk in _chunks(x, sum(weight.shape)):
            sums = _pixel_rows(x[chunk]) @ columns
            if bias is not None:
                sums += bias
            pixels = out[chunk].movedim(1, -1)
            pixels.copy_(sums.view(pixels.shape))


def weight_gradient(grad_out: Tensor, x: Tensor) -> Tensor:
    """`[K, C]`, not yet rounded."""
    sums = _widened(x.new_zeros(grad_out.size(1), x.size(1)))
    with torch.autocast("cpu", enabled=False):
        for chunk in _chunks(x, sum(sums.shape)):
            sums += _pixel_rows(grad_out[chunk]).t() @ _pixel_rows(x[chunk])
    return sums


def bias_gradient(grad_out: Tensor) -> Tensor:
    """`[K]`, not yet rounded."""
    sums = _widened(grad_out.new_zeros(grad_out.size(1)))
    for chunk in _chunks(grad_out, grad_out.size(1)):
        sums += _pixel_rows(grad_out[chunk]).sum(0)
    return sums
