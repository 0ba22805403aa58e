"""Hopper's own kernels. These tests need an H100 or H200."""
