"""The passes around float32 and complex64 products on float16 tensor cores. See docs/accuracy.md."""
