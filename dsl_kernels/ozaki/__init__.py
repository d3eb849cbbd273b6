"""Kernels that turn float64 into int8 planes, and products of planes back into float64."""
