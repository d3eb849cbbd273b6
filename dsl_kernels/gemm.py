"""Run a GEMM kernel of either family from Python. Does not import the DSL until a kernel is loaded."""

import functools
from collections.abc import Callable

from dsl_kernels import jit
from dsl_kernels.spec import GemmSpec, Geometry


def kernel(spec: GemmSpec, arch: str) -> jit.Kernel:
    return jit.Kernel("dsl_kernels.arguments:launch", spec, arch)


def launcher(spec: GemmSpec, geometry: Geometry, arch: str) -> Callable[..., None]:
    """A function of `(a, b, out, c, bias, alpha, row_scale, groups, counter, alpha, beta, stream)`.

    See `dsl_kernels.arguments.Arguments` for their meaning. With `spec.gather`, `index` comes before them.
    """
    no_index = () if spec.gather else (0,)
    return functools.partial(jit.load(kernel(spec, arch)), jit.constant(geometry), *no_index)
