"""Contractions of tensors, as views and matrix products."""
