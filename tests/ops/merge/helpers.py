"""Inputs for the merge, and its definition. It shares no code with the package."""

import torch

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


def make_parts(backend, shape=(2, 5, 3, 24), dtype=BF16, dtype_b=None):
    """out_a, lse_a, out_b and lse_b."""
    lse_shape = (*shape[:-3], shape[-2], shape[-3])
    return [
        tensor
        for each in (dtype, dtype_b or dtype)
        for tensor in (
            backend.randn(*shape, dtype=each),
            3 * backend.randn(*lse_shape, dtype=torch.promote_types(each, F32)),
        )
    ]


def plain_merge(out_a, lse_a, out_b, lse_b):
    """A softmax over the two parts, in the type of lse."""
    lses = torch.stack([lse_a, lse_b])
    is_empty = lses.isinf()
    has_no_key = is_empty.all(0)
    lses = lses.masked_fill(is_empty, -torch.inf).masked_fill(has_no_key, 0)
    outs = torch.stack([out_a.to(lses.dtype), out_b.to(lses.dtype)]).masked_fill(is_empty.mT[..., None], 0)
    out = (lses.softmax(0).mT[..., None] * outs).sum(0)
    lse = lses.logsumexp(0).masked_fill(has_no_key, -torch.inf)
    return out.to(torch.promote_types(out_a.dtype, out_b.dtype)), lse


def assert_merged(results, parts):
    """Within one rounding of the result, and float32's error for terms of the parts' size."""
    out, lse = results
    assert out.dtype == torch.promote_types(parts[0].dtype, parts[2].dtype)
    assert lse.dtype == torch.promote_types(out.dtype, F32)
    exact_out, exact_lse = plain_merge(*(x.double() for x in parts))
    rounding = torch.finfo(out.dtype).eps / 2
    torch.testing.assert_close(out.double(), exact_out, rtol=rounding, atol=1e-6, equal_nan=True)
    torch.testing.assert_close(lse.double(), exact_lse, rtol=2**-24, atol=3e-7, equal_nan=True)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
