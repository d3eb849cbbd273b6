"""float64 and complex128 products on int8 tensor cores. docs/accuracy.md explains the schemes."""
