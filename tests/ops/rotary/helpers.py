"""The rotary embedding's definition, by complex numbers. It shares no code with the package."""

import torch


def plain_rotary(x, cos, sin, positions, interleaved=False, conjugate=False):
    """`positions` broadcasts to x's tokens. It computes in the widest of float32 and the types given."""
    pairs, wide = cos.size(1), torch.promote_types(x.dtype, torch.float32)
    columns = torch.arange(2 * pairs, device=x.device)
    real, imaginary = (columns[::2], columns[1::2]) if interleaved else (columns[:pairs], columns[pairs:])
    turn = torch.complex(cos.to(wide), sin.to(wide))[positions][..., None, :]
    out = x.to(wide, copy=True)
    turned = torch.complex(out[..., real], out[..., imaginary]) * (turn.conj() if conjugate else turn)
    out[..., real], out[..., imaginary] = turned.real, turned.imag
    return out.to(x.dtype)


def make_tables(backend, positions, pairs, dtype=torch.float32):
    angles = 7 * backend.randn(positions, pairs)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def assert_rotated(out, x, cos, sin, *arguments, **options):
    """Within one rounding of the result, and float32's error for terms of x's size."""
    exact = plain_rotary(x.detach().double(), cos, sin, *arguments, **options)
    assert out.dtype == x.dtype
    torch.testing.assert_close(out.double(), exact, rtol=torch.finfo(x.dtype).eps / 2, atol=1e-6)
