"""The GEMM kernel for many tiny products, real or complex. It uses no tensor cores."""
