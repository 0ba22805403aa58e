"""Strategies for the ops that take each row alone."""

import torch
from hypothesis import strategies as st

from tests.contracts.properties import Merge, Rotary
from tests.contracts.properties.merge import PARTS
from tests.contracts.properties.strategies.common import (
    FLOATS,
    case_fields,
    choice,
    counts,
    head_sizes,
    mostly,
    subsets,
)


def _row_sizes(draw, scope):
    """For an op that takes each row alone."""
    size = draw(head_sizes(scope, 512) | counts(4200))
    rows = (2**24 if scope.is_gpu else 2**16) / max(size, 32)
    heads = draw(counts(min(rows, 70)))
    queries = draw(counts(rows / heads))
    sizes = {"batch": draw(counts(rows / heads / queries)), "queries": queries, "heads": heads, "size": size}
    if empty := draw(mostly(None, *sizes, odds=20)):
        sizes[empty] = 0
    return sizes


@st.composite
def merge(draw, scope):
    fields = case_fields(draw, scope, (*PARTS, "out", "grad_out", "grad_lse"))
    sizes = _row_sizes(draw, scope)
    if draw(st.booleans()):
        sizes["batch"] = None
    types = {"out_a": fields["dtype"], "out_b": draw(mostly(fields["dtype"], *FLOATS, odds=2))}
    writable = [name for name, dtype in types.items() if dtype == torch.promote_types(*types.values())]
    into = draw(choice(None, None, "out", *writable))
    spread = draw(choice(1.0, 1.0, 5.0, 100.0, 1e9))
    return Merge(
        **fields,
        **sizes,
        dtype_b=types["out_b"],
        spread=spread,
        empty_share=draw(choice(0.0, 0.3, 0.9)),
        into=into,
        wanted=() if into else draw(st.just(PARTS) | subsets(PARTS)),
    )


@st.composite
def rotary(draw, scope):
    fields = case_fields(draw, scope, ("x", "cos", "sin", "seqlen_offsets", "cu_seqlens", "grad_out"))
    sizes = _row_sizes(draw, scope)
    most = sizes["size"] // 2
    inplace = draw(st.booleans())
    return Rotary(
        **fields,
        **sizes,
        pairs=draw(choice(most, most // 2) | st.integers(0, most)),
        table_dtype=draw(mostly(fields["dtype"], *FLOATS, odds=1)),
        is_packed=draw(st.booleans()),
        first=draw(choice(0, 5, torch.int32, torch.int64)),
        interleaved=draw(st.booleans()),
        conjugate=draw(st.booleans()),
        inplace=inplace,
        wanted=() if inplace else draw(subsets(("x",))),
    )
