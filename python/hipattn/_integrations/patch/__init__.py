"""`hipattn.patch`, which sends torch's own attention and convolution to hipattn."""
