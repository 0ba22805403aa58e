"""The indexer's scores and top-k."""
