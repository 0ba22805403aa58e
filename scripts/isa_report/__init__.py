"""Compiles the kernels for AMD targets, and counts what their machine code holds. See docs/amd-code.md."""
