"""`hipattn.patch()`, the model libraries, DTensor and the examples."""
