"""The GEMM kernel for many tiny products, real or complex: threads share each matrix, without tensor cores."""
