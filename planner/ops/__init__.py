"""Layers made of products and row primitives, written once for every array library."""
