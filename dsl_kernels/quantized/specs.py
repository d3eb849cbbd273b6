"""What each kernel compiles in, and what it takes at run time. Does not import the DSL.

A thread takes `strip` adjacent elements in each of a few rows. Values are packed along the rows.
"""

from dataclasses import dataclass
from typing import ClassVar, Final, NamedTuple

from dsl_kernels.quantized.formats import Format

LANES: Final = 32  # Strips across a piece of the work.
WARPS: Final = 8
BAND: Final = 32  # Rows of a piece.
WIDE: Final = 8  # A strip of this length lies within one block.
TOKEN_BLOCK, TOKEN_STRIP = 128, 16  # A thread takes a strip, and writes it whole.
TOKEN_LANES: Final = TOKEN_BLOCK // TOKEN_STRIP
TOKEN_FORMAT: Final = Format("float8_e4m3fn", "float32", (1, TOKEN_BLOCK))
BEFORE_CODES: Final = "bfloat16"  # What an epilogue rounds its result to, before it quantises that.
LEAST_SCALE: Final = 2.0**-126  # So that a block of zeros is not divided by zero.


class Stack(NamedTuple):
    """Matrices. Strides count stored items."""

    address: int
    batch: int
    row: int
    column: int


class Walk(NamedTuple):
    batches: int
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    sms: int = 0  # See `dsl_kernels.passes`.


class Groups(NamedTuple):
    """The boundaries of the groups that the matrices belong to."""

    address: int
    has_start: int


@dataclass(frozen=True)
class Expand:
    """out = (values - zero points) * scales * tensor scale. With no scales, it only converts.

    A WIDE strip is read and written whole, so it must be aligned in both arrays.
    """

    entry: ClassVar = "dsl_kernels.quantized.device:expand"
    dtype: str
    scale_dtype: str | None
    zero_dtype: str | None
    tensor_dtype: str | None
    out_dtype: str
    strip: int  # 1 or WIDE
    boundary_dtype: str | None = None  # With boundaries, it leaves out the matrices of empty groups.
    limited: bool = False
    woven: bool = False  # A WIDE strip then reads its whole run, which must be aligned.

    @property
    def arithmetic(self) -> str:
        return arithmetic(self.scale_dtype, self.zero_dtype, self.tensor_dtype, self.out_dtype)


def arithmetic(*dtypes: str | None) -> str:
    """The type in which elements are worked out from, and for, arrays of these types."""
    return "float64" if "float64" in dtypes else "float32"


@dataclass(frozen=True)
class Quantize:
    """Finds each block's peak in a zeroed array shaped like the scales, then writes values and scales."""

    entry: ClassVar = "dsl_kernels.quantized.device:quantize"
    x_dtype: str
    dtype: str
    strip: int  # 2 or WIDE
    limited: ClassVar = False


class TokenRows(NamedTuple):
    """The rows of all matrices are numbered together. Their values and scales are written row-major."""

    x: Stack
    sources: int  # The address of the int32s that name each row of x, if the spec gathers.
    values: int
    scales: int
    batches: int
    rows: int
    columns: int
    batch_rows: int  # The rows that the results have room for, in each matrix.
    sms: int


@dataclass(frozen=True)
class QuantizeTokens:
    """To float8_e4m3fn in blocks of 1 x TOKEN_BLOCK, in one pass. It takes compute capability 8.9."""

    entry: ClassVar = "dsl_kernels.quantized.tokens:launch"
    x_dtype: str
    aligned: bool  # Rows are contiguous, and made of whole, aligned TOKEN_STRIPs.
    gathers: bool
    limited: bool = False
