"""Finishes a split-K product: adds its parts in order, then runs the epilogue. Does not import the DSL."""

from dataclasses import dataclass

from dsl_kernels import jit
from dsl_kernels.spec import EpilogueSpec, OperandSpec


@dataclass(frozen=True)
class SplitSumSpec:
    """The parts are float32 or float64, or int32 with the epilogue's accumulator int64.

    Aligned parts are read 16 bytes at a time, so each line must be padded to that. Behind a gate whose
    halves lie along the lines, the second half must be aligned as well, and so not interleaved.

    They take the place of a, and entry s * batches + g is part s of batch entry g. Behind a gate they are
    twice as long as the result. The geometry's k is not read, and its blocks only if `limited`.
    """

    parts: OperandSpec
    epilogue: EpilogueSpec
    limited: bool = False  # See `dsl_kernels.passes`.


def kernel(spec: SplitSumSpec, arch: str) -> jit.Kernel:
    return jit.Kernel("dsl_kernels.split_sum.device:launch", spec, arch)
