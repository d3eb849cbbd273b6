"""Run a GEMM kernel of any family from Python. Does not import the DSL until a kernel is loaded."""

import functools
from collections.abc import Callable

from dsl_kernels import jit
from dsl_kernels.spec import GemmSpec, Geometry


def kernel(spec: GemmSpec, arch: str) -> jit.Kernel:
    return jit.Kernel(spec.config.entry, spec, arch)


def launcher(kernel: jit.Kernel, geometry: Geometry) -> Callable[..., None]:
    """A function of an address for each operand, then `groups, scratch, alpha, beta, stream`.

    See `dsl_kernels.arguments.Arguments` for their meaning. The sum of split parts takes the same.
    """
    return functools.partial(jit.load(kernel), jit.constant(geometry))
