"""The scheme's numbers, its scratch, and what its kernels are compiled for. Does not import the DSL.

A "row" is a row of A or a column of B: the K values that share one scale. A complex product is three real
ones, of the real parts, of the imaginary parts and of their sums. Each real product has, in scratch:

    halves   for each row of A its lows and then its highs; for each row of B its highs and then its lows
    main     the sums of high times high
    cross    the sums of low times high and high times low: whole lines of halves, multiplied

Terms are shuffled within each RUN, in both operands alike, so that a thread writes whole chunks.
"""

from dataclasses import dataclass
from typing import Final, NamedTuple

from dsl_kernels import jit
from dsl_kernels.spec import EpilogueSpec

TOP: Final = 14  # A scaled row is below this power of two, so the sum of two parts still fits float16.
LEAST_NORMAL: Final = 2.0**-14  # Of float16. A row that has a smaller nonzero once it is scaled is *wide*.
LOW_BITS: Final = 11  # What the high half leaves is scaled up by so many.
DEPTHS: Final = range(256, 2**20 + 1)  # The K for which the bound is proved.

RUN: Final = 128
RECORD_BYTES: Final = 8  # A row's largest magnitude, and its least nonzero one negated, as unsigned bits.
NATIVE: Final = -1  # These bits in `cross` say that `main` holds a native sum. No arithmetic makes this NaN.


def least_trusted(k: int, is_complex: bool) -> float:
    """A scaled result of at least this size keeps the bound, even if its row or its column is wide."""
    return (256 + k / 64) * (4 if is_complex else 1)


class Side(NamedTuple):
    """One operand's rows. Steps are in bytes, and places count from the start of the scratch."""

    rows: int
    entry_step: int
    row_step: int
    k_step: int
    records_at: int
    halves_at: int


class Layout(NamedTuple):
    """What the passes are told at run time, besides addresses. Sums are indexed by entry, product and row."""

    entries: int
    k: int
    a: Side
    b: Side
    main_at: int
    cross_at: int
    pitch: int  # The bytes of a row of sums.
    sms: int  # See `dsl_kernels.passes`.


@dataclass(frozen=True)
class PassSpec:
    is_complex: bool
    limited: bool = False
    conjugated: str = ""  # Which of a and b. Each pass is given only the fields that it needs.
    is_shared: bool = False  # B's rows are A's, so they are read once and have A's records.
    triangle: str | None = None  # No other element's sums exist.
    epilogue: EpilogueSpec | None = None
    is_hermitian: bool = False

    @property
    def parts(self) -> int:
        return 2 if self.is_complex else 1

    @property
    def products(self) -> int:
        return 3 if self.is_complex else 1


def kernel(name: str, spec: PassSpec, arch: str) -> jit.Kernel:
    """`name` is split, repair or finish."""
    return jit.Kernel(f"dsl_kernels.fp16x3.{name}:launch", spec, arch)
