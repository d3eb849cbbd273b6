"""What a GEMM kernel is compiled for (the specs) and what it is told at run time (`Geometry`).

Everything is in the kernel's own orientation: it computes (m, k) x (k, n). To swap operands, a caller
describes the transposed product and sets `swapped` and `EpilogueSpec.transposed`. Imports no DSL.
"""

from dataclasses import dataclass
from typing import Final, Literal, NamedTuple, Protocol

from dsl_kernels.elements import INTEGER_RANGE

Form = Literal["dense", "ragged_m", "ragged_n", "ragged_k", "list"]

# Each gate, and the activation that it applies to the first half.
GATES: Final = {"swiglu": "silu", "geglu": "gelu"}


@dataclass(frozen=True)
class EpilogueSpec:
    """out = activation(alpha * row_scale * accumulator + beta * c + bias)."""

    accumulator: str  # float32, float64 or int32; int64 for a sum of integer partials.
    out: str
    c: str | None = None
    bias: str | None = None
    alpha_vector: bool = False  # float32, like row_scale.
    row_scale: bool = False
    activation: str | None = None
    exact: bool = False  # Integer arithmetic throughout: alpha is 1 and beta is 0 or 1.
    transposed: bool = False  # Bias, alpha and the gate's halves lie along m, and row_scale along n.
    modular: bool = False  # out = (accumulator + c) mod p, in [-p/2, p/2). `bias` holds each entry's int32 p.

    @property
    def gated(self) -> bool:
        return self.activation in GATES

    @property
    def halves_m(self) -> int:
        """Accumulator rows for each row of the result."""
        return 2 if self.gated and self.transposed else 1

    @property
    def halves_n(self) -> int:
        """Accumulator columns for each column of the result."""
        return 2 if self.gated and not self.transposed else 1

    @property
    def arithmetic(self) -> str:
        """The type that the epilogue computes in."""
        if self.exact:
            return "int64"
        wide = "float64" in (self.accumulator, self.out) or self.out == "int32"
        return "float64" if wide else "float32"

    @property
    def is_identity(self) -> bool:
        """Whether an integer accumulator is stored as it is."""
        untouched = self.c is None and self.bias is None and self.activation is None
        return self.exact and untouched and self.accumulator == self.out and self.out in INTEGER_RANGE


class TileConfig(Protocol):
    """A kernel family's tuning choices, as a frozen dataclass."""

    @property
    def entry(self) -> str:
        """The module whose `launch(spec, arguments, stream)` starts this family's kernel."""

    @property
    def m(self) -> int:
        """Accumulator rows of one thread block."""

    @property
    def n(self) -> int:
        """Accumulator columns of one thread block."""


@dataclass(frozen=True)
class OperandSpec:
    """An input or the result, as far as its layout changes the code."""

    dtype: str
    contiguous: Literal[
        "m", "n", "k"
    ]  # The axis of stride 1; without `aligned`, just the better one to walk.
    aligned: bool = True  # That stride is 1; the address and other strides are multiples of 16 bytes, >= 0.


@dataclass(frozen=True)
class GemmSpec:
    config: TileConfig
    a: OperandSpec
    b: OperandSpec
    out: OperandSpec
    epilogue: EpilogueSpec
    form: Form = "dense"
    tf32: bool = False  # float32 operands: round them to tf32. Otherwise they are widened to float64.
    wide_offsets: bool = False  # Boundaries are int64 and not int32.
    gather: bool = False  # The ragged operand's row t is row `index[t]` of the array given.
    swapped: bool = False  # The addresses of a and b arrive exchanged, in the caller's own order.


class Strides(NamedTuple):
    """Steps in elements, 0 where an array is broadcast. Along a ragged axis `batch` is 0."""

    batch: int = 0
    row: int = 0
    col: int = 0

    def transposed(self) -> "Strides":
        return Strides(self.batch, self.col, self.row)


class Geometry(NamedTuple):
    """The run-time numbers that stay the same from call to call.

    m and n are the result's: behind a gate, the operand, `c`, `bias` and `alpha` are twice as long, with
    the second half m or n places after the first. The ragged extent is T.
    """

    m: int
    n: int
    k: int
    batches: int  # Or groups.
    blocks: int  # Thread blocks to launch: a multiple of the cluster's size.
    a: Strides  # (m, k)
    b: Strides  # (k, n)
    out: Strides  # (m, n), like all below.
    c: Strides = Strides()
    bias: Strides = Strides()
    alpha: Strides = Strides()
    row_scale: Strides = Strides()
    band: int = 8  # See schedulers.raster.
    splits: int = 1  # Part s of batch entry g goes to `out`'s entry s * batches + g.
    has_start: int = 0  # 1 for CSR offsets, 0 for ends.


class ListRecord:
    """Where things lie in one group's record of a list's table, in 8-byte words."""

    SIZES: Final = 0  # m, n, k
    SCALARS: Final = 3  # alpha and beta, float64
    MATRICES: Final = 5  # For each of `ORDER`: address (0 if absent), row stride, column stride.
    ORDER: Final = ("a", "b", "out", "c", "bias", "alpha", "row_scale")
    TENSOR_MAPS: Final = 32  # 16 words each for a, b and out; only the Hopper kernel reads them.
    WORDS: Final = 80
