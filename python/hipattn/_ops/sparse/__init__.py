"""Sparse attention, and FlashMLA's functions on it."""
