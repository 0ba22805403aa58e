"""The merge of partial results of attention."""
