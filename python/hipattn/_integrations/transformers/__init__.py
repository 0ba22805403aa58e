"""hipattn as an attention implementation of transformers."""
