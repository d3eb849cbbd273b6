"""`gemm-planner bench`: checked timings beside the installed peers. Nothing here is public API."""
