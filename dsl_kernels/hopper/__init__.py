"""The Hopper GEMM kernel: TMA loads, wgmma, and warps with separate roles."""
