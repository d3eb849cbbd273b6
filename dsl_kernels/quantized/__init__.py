"""Kernels that expand quantised matrices, and that quantise."""
