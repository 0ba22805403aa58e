"""The layers of DeepSeek V3.2, GLM-5 and DeepSeek V4, on the indexer and sparse attention."""
