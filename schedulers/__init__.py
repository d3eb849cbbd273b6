"""Tile schedulers: which block computes which part of a product, and in what order."""
