"""Kernels over variable-length sequences. `specs` describes them all."""
