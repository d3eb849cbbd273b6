"""What a GEMM kernel is compiled for (the specs) and what it is told at run time (`Geometry`).

Everything is in the kernel's own orientation: it computes (m, k) x (k, n). To swap operands, a caller
describes the transposed product and sets `swapped` and `EpilogueSpec.transposed`. Imports no DSL.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, Final, Literal, NamedTuple

from dsl_kernels.elements import INTEGER_RANGE
from dsl_kernels.formula import count_extras, gate_of, wide_gate
from dsl_kernels.operands import EXTRAS, ROW, SLOT, SLOTS, WIDE, per_operand

Form = Literal["dense", "ragged_m", "ragged_n", "ragged_k", "list"]


@dataclass(frozen=True)
class EpilogueSpec:
    """Which parts of `dsl_kernels.formula` a kernel has."""

    accumulator: str  # float32, float64 or int32; int64 for a sum of integer partials.
    out: str
    terms: tuple[tuple[str, str], ...] = ()  # The name and type of each array that it reads.
    activation: str | None = None
    exact: bool = False  # Integer arithmetic throughout: alpha is 1 and beta is 0 or 1.
    transposed: bool = False  # The caller's columns, and so the gate's halves, lie along m.
    modular: bool = False  # out = (accumulator + c) mod p, in [-p/2, p/2). `bias` holds each entry's int32 p.
    must_fit: bool = False  # A result that int32 cannot hold is reported.
    vectors: tuple[
        tuple[str, str], ...
    ] = ()  # The extras that vary along one axis, with the caller's m or n.
    written: tuple[str, ...] = ()  # Which of FURTHER_RESULTS it has. `wide_out` has the type of `out`.
    triangle: str | None = None  # It stores no element outside this one.

    @cached_property
    def gated(self) -> bool:
        return gate_of(self.activation) is not None

    @cached_property
    def interleaved(self) -> bool:
        """Whether a gate's two values are neighbours, which are loaded as if there were no gate."""
        return gate_of(self.activation) == "interleaved"

    @property
    def quantises(self) -> bool:
        return "out_scales" in self.written

    @property
    def extras(self) -> tuple[str, ...]:
        """Those that are not among the terms are numbers."""
        return EXTRAS[: count_extras(self.activation)]

    def axes_of(self, name: str) -> str:
        """The caller's axes along which a term varies."""
        return dict(self.vectors).get(name, ROW[name].axes)

    def halves_of(self, name: str) -> range:
        """Those of a gate that each have their own element of a term. An extra belongs to the first."""
        if name in WIDE:
            return range(2 if wide_gate(self.activation) else 1)
        return range(2 if self.gated and name not in EXTRAS else 1)

    def is_in_pairs(self, name: str) -> bool:
        """Whether a term or result has two neighbouring elements for each of `out`."""
        return len(self.halves_of(name)) > 1 and wide_gate(self.activation) == "interleaved"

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
        untouched = not self.terms and self.activation is None
        return self.exact and untouched and self.accumulator == self.out and self.out in INTEGER_RANGE


@dataclass(frozen=True)
class TileConfig:
    """A kernel family's tuning choices. Its `str` is the label that tuning stores."""

    m: int  # Accumulator rows and columns of one thread block.
    n: int
    cluster_m: int = 1
    cluster_n: int = 1
    narrowing: int = 0  # A tile short of n columns uses a narrower instruction, in steps of this many.
    dynamic: bool = False  # Clusters draw tiles from a counter, which evens out tiles of unequal cost.

    entry: ClassVar[str]  # The family's `jit.Kernel.entry`.

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    def blocks_per_sm(self, dtype: str, shared_limit: int) -> int:
        """How many run together on an SM that lets one block have `shared_limit` bytes."""
        return 1


@dataclass(frozen=True)
class OperandSpec:
    """An input or the result, as far as its layout changes the code."""

    dtype: str
    contiguous: str  # Which of m, n and k has stride 1; without `aligned`, just the better one to walk.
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
    gather: bool = False  # Along the ragged axis, place t of b is place `index[t]` of the array given.
    swapped: bool = False  # The addresses of a and b arrive exchanged, in the caller's own order.
    limited: bool = False  # Some SMs are to stay free, so the portable kernel overlaps no other kernel.
    short: bool = False  # It takes no address after the last that it uses, as each costs 30 ns of host time.
    lined_up: tuple[str, ...] = ()  # Terms with the result's shape, element size and aligned axis.
    triangle: str | None = None  # It visits only the tiles that meet this one.
    conjugated: str = ""  # Which of a and b. Like the next, only for complex operands.
    symmetric: bool = False  # Exchanging a and b must not change how a term rounds.
    sizes: str = ""  # "packed" or "padded", with sizes in place of boundaries: see `schedulers.sized`.
    promotes: bool = False  # Tensor cores, which truncate, sum a stage at most. Float32 adds those sums.

    @cached_property
    def slots(self) -> int:
        """The addresses that it takes."""
        epilogue = self.epilogue
        used = "out", *dict(epilogue.terms), *epilogue.extras, *epilogue.written, *["index"] * self.gather
        return 1 + max(map(SLOT.__getitem__, used)) if self.short else SLOTS

    @property
    def fitted(self) -> bool:
        """Whether a `Fit` gives the tiles' width and the split of k."""
        return self.form == "dense" and self.config.narrowing > 0


class Strides(NamedTuple):
    """Steps in elements, 0 where an array is broadcast. Along a ragged axis `batch` is 0."""

    batch: int = 0
    row: int = 0
    col: int = 0

    def transposed(self) -> "Strides":
        return Strides(self.batch, self.col, self.row)


OperandStrides = per_operand("OperandStrides", Strides(), __name__)


class Fit(NamedTuple):
    """How a fitted kernel cuts its product (see `schedulers.fitted`), and its shared memory to suit."""

    pieces: int = 0
    whole: int = 0
    cluster_k: int = 1  # The parts of k in one cluster: all of them, or 1 if they meet in scratch.
    stage_bytes: int = 0
    stages: int = 0
    early_stages: int = 0  # Of the weights, the caller's b: brought to L2 while earlier kernels end.
    reads_once: int = 0  # 1 if no two clusters read the same weights, so that L2 need not keep them.


class Geometry(NamedTuple):
    """The run-time numbers that stay the same from call to call.

    m and n are the result's: behind a gate, the operands and terms are twice as long, with
    the second half m or n places after the first unless they are interleaved. The ragged extent is T.
    """

    m: int
    n: int
    k: int
    batches: int  # Or groups.
    blocks: int  # Thread blocks to launch: a multiple of the cluster's size.
    strides: Annotated[Any, OperandStrides] = OperandStrides()  # (m, k), (k, n), and then (m, n)
    band: int = 8  # See schedulers.raster.
    splits: int = 1  # Unless fitted, part s of batch entry g goes to `out`'s entry s * batches + g.
    has_start: int = 0  # 1 for CSR offsets, 0 for ends.
    faults: int = 0  # The address of a byte to set if the boundaries are bad, or 0.
    overflow: int = 0  # Likewise if a result does not fit.
    fit: Fit = Fit()


class ListRecord:
    """Where things lie in one group's record of a list's table, in 8-byte words."""

    SIZES: Final = 0  # m, n, k
    SCALARS: Final = 3  # alpha and beta, float64
    MATRICES: Final = 5  # For each operand: address (0 if absent), row stride, column stride.
    TENSOR_MAPS: Final = (MATRICES + 3 * SLOTS + 17) // 16 * 16  # Aligned, after at least two words of zeros.
    ZEROS_AT: Final = 8 * TENSOR_MAPS - 16  # In bytes: where an empty operand points.
    WORDS: Final = TENSOR_MAPS + 48  # A map each for a, b and out; only the Hopper kernel reads them.
