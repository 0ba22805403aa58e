"""Calls of every op as plain data, which check themselves against float64 in guarded memory.

`strategies` draws them at random. A failure prints its case as an expression in these names, and
`case.check()` runs it again.
"""

from properties.attention import Attention, Mask, Sdpa, Varlen
from properties.conv1x1 import Conv1x1
from properties.indexer import Indexer, PagedIndexer
from properties.kv_cache import KvCache
from properties.memory import Layout

__all__ = ["Attention", "Conv1x1", "Indexer", "KvCache", "Layout", "Mask", "PagedIndexer", "Sdpa", "Varlen"]
