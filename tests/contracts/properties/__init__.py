"""Calls of every op as plain data, which check themselves against float64 in guarded memory.

`strategies` draws them at random. A failure prints its case as an expression in these names, and
`case.check()` runs it again.
"""

from tests.contracts.properties.attention import Attention, BlockMask, Mask, Sdpa
from tests.contracts.properties.conv1x1 import Conv1x1
from tests.contracts.properties.flash_mla import Extra, MlaAppend, MlaDecode, MlaPrefill
from tests.contracts.properties.fp8 import Fp8
from tests.contracts.properties.indexer import Indexer, PagedIndexer
from tests.contracts.properties.indexer_training import TrainedIndexer
from tests.contracts.properties.kv_cache import KvCache
from tests.contracts.properties.memory import Layout
from tests.contracts.properties.merge import Merge
from tests.contracts.properties.rotary import Rotary
from tests.contracts.properties.slot_append import SlotAppend
from tests.contracts.properties.sparse import Sparse
from tests.contracts.properties.varlen import PagedVarlen, Varlen

__all__ = [
    "Attention",
    "BlockMask",
    "Conv1x1",
    "Extra",
    "Fp8",
    "Indexer",
    "KvCache",
    "Layout",
    "Mask",
    "Merge",
    "MlaAppend",
    "MlaDecode",
    "MlaPrefill",
    "PagedIndexer",
    "PagedVarlen",
    "Rotary",
    "Sdpa",
    "SlotAppend",
    "Sparse",
    "TrainedIndexer",
    "Varlen",
]
