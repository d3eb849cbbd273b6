"""What happens to an accumulator before it is stored. Every GEMM kernel shares it."""
