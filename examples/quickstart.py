"""A dense product, a grouped one and a plan. Runs on CuPy where there is a GPU, and on NumPy elsewhere."""

import numpy as np

import planner

try:
    import cupy as xp

    xp.cuda.runtime.getDeviceCount()
except (ImportError, RuntimeError):
    xp = np

generator = np.random.default_rng(0)


def random(*shape: int) -> np.ndarray:
    return xp.asarray(generator.standard_normal(shape).astype("float16"))


tokens, weight, bias = random(512, 256), random(256, 1024), random(1024)

# One call: the bias and the activation are fused into the product.
hidden = planner.matmul(tokens, weight, bias=bias, activation="gelu")
print("dense:", hidden.shape, hidden.dtype)

# Four experts take rows 0..99, none, 100..399 and 400..511. Their columns are [gate, up] halves.
experts, offsets = random(4, 256, 1024), xp.asarray([0, 100, 100, 400, 512], "int32")
gated = planner.grouped_matmul(tokens, experts, offsets, activation="swiglu")
print("grouped:", gated.shape, gated.dtype)

# A plan makes the choice once, says why, and runs on any arrays of the same kind.
plan = planner.plan(tokens, weight, bias=bias, activation="gelu")
print(plan.explain())
plan(random(512, 256), weight, bias=bias, out=hidden)

# Planning needs neither arrays nor a GPU.
a, b = planner.Spec((8192, 4096), "bfloat16"), planner.Spec((4096, 14336), "bfloat16")
print("an H100 would use:", planner.plan(a, b, target="h100"))
