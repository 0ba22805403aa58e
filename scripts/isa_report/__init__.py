"""Compiles the kernels for AMD targets, and counts their instructions. See docs/internals/amd-code.md."""
