"""Hypothesis strategies that draw each op's cases. The first of any choice is the simplest."""

from tests.contracts.properties.strategies import attention, conv1x1, indexer, rows, sparse
from tests.contracts.properties.strategies.common import Scope

__all__ = ["OPS", "Scope"]

OPS = {
    op.__name__: op
    for op in (
        attention.attention,
        attention.sdpa,
        attention.varlen,
        attention.paged_varlen,
        attention.kv_cache,
        sparse.sparse,
        sparse.mla_prefill,
        sparse.mla_decode,
        attention.slot_append,
        sparse.mla_append,
        conv1x1.conv1x1,
        indexer.indexer,
        indexer.paged_indexer,
        rows.merge,
        rows.rotary,
        indexer.trained_indexer,
    )
}
