"""The GEMM kernel for compute capability 8.0 and up: cp.async and warp MMA, for any strides."""
