"""What the Ozaki kernels are compiled for, and what they are told at run time. Does not import the DSL.

Sizes, strides and counts are all run-time values. A plane holds one byte for each value of an operand. Its
rows, and its terms, are shuffled within each run of TILE so that every thread moves whole words while its
float64 accesses stay next to its neighbours'. Both operands shuffle terms alike, so the GEMM cannot tell.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Final, Literal, NamedTuple

from dsl_kernels import jit
from dsl_kernels.formula import gate_of
from dsl_kernels.operands import per_operand
from dsl_kernels.spec import Strides

RECORD_FIELDS: Final = ("level", "top", "one_norm", "two_norm")
SEGMENT_BYTES: Final = 16


class Source(NamedTuple):
    """Rows of float64 or complex128 values. Steps are in bytes."""

    address: int
    entries: int
    rows: int
    k: int
    entry_step: int
    row_step: int
    k_step: int


class Records(NamedTuple):
    """An int32 array indexed by RECORD_FIELDS, batch entry and row. Steps are in bytes."""

    address: int
    field_step: int
    entry_step: int


class Planes(NamedTuple):
    """Rows of bytes, or of the GEMM's results, padded to TILE both ways. Steps are in bytes."""

    address: int
    entry_step: int
    plane_step: int
    row_step: int


class Side(NamedTuple):
    """One operand's rows, with what is known about them."""

    source: Source
    records: Records
    exponents: int = 0  # For slices: int32, indexed by batch entry, row and slice.


class Array(NamedTuple):
    """An array of the epilogue, from the block's first element on. See also `number_as_address`."""

    address: int = 0
    strides: Strides = Strides()


Arrays = per_operand("Arrays", Array(), __name__)


class Half(NamedTuple):
    """A block's columns and their products. A gate of halves has two such."""

    b: Side
    products: Planes
    offset: int  # How far these columns lie after the result's, in the formula's terms.


class Block(NamedTuple):
    """A part of the result, with whole rows of both operands."""

    entries: int
    a: Side
    first: Half
    second: Half
    arrays: Annotated[Any, Arrays]
    below: int = 0  # Its first row, less its first column.


@dataclass(frozen=True)
class PassSpec:
    """For the passes that neither split nor finish."""

    is_complex: bool = False
    limited: bool = False  # See `dsl_kernels.passes`. Each entry point takes the SMs first.


@dataclass(frozen=True)
class SplitSpec:
    """Which planes to make of an operand."""

    planes: Literal["residues", "digits", "magnitudes"]
    is_complex: bool = False
    wide: bool = False  # See `Basis.wide`.
    limited: bool = False


@dataclass(frozen=True)
class FinishSpec:
    """How to turn products of planes into the result."""

    split: SplitSpec
    out: str
    terms: tuple[tuple[str, str], ...] = ()  # As in `EpilogueSpec`.
    activation: str | None = None
    triangle: str | None = None
    conjugated: str = ""  # Which of a and b.

    @property
    def gate(self) -> str | None:
        return gate_of(self.activation)

    @property
    def limited(self) -> bool:
        return self.split.limited

    @property
    def resident(self) -> int:
        """Thread blocks that must fit an SM together, so that one loads while another computes.

        Two of the complex kernel would spill registers, which costs more.
        """
        return 1 if self.split.is_complex else 2


def statistics_kernel(spec: PassSpec, arch: str) -> jit.Kernel:
    return jit.Kernel("dsl_kernels.ozaki.statistics:launch", spec, arch)


def overlap_kernel(spec: PassSpec, arch: str) -> jit.Kernel:
    return jit.Kernel("dsl_kernels.ozaki.overlap:launch", spec, arch)


def exponents_kernel(spec: PassSpec, arch: str) -> jit.Kernel:
    return jit.Kernel("dsl_kernels.ozaki.slices:launch_exponents", spec, arch)


def moduli_kernel(spec: PassSpec, arch: str) -> jit.Kernel:
    return jit.Kernel("dsl_kernels.ozaki.residues:launch_moduli", spec, arch)


def split_kernel(spec: SplitSpec, arch: str) -> jit.Kernel:
    module = {"residues": "residues", "digits": "slices", "magnitudes": "overlap"}[spec.planes]
    return jit.Kernel(f"dsl_kernels.ozaki.{module}:launch_split", spec, arch)


def finish_kernel(spec: FinishSpec, arch: str) -> jit.Kernel:
    module = {"residues": "residues", "digits": "slices"}[spec.split.planes]
    return jit.Kernel(f"dsl_kernels.ozaki.{module}:launch_finish", spec, arch)
