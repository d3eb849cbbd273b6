"""What each jagged kernel compiles in (a spec) and what it takes at run time. Does not import the DSL.

An entry point is `launch(spec, arguments, stream)`. `Schedule` runs first and fills a `Table`, in which every
other kernel's thread blocks look up their work. A sequence's side is its length less the table's `trim`.
Kernels work on no more than its first `cut` rows, and as many columns of its block.

Blocks are square, unless the table holds a second set of sequences: the inner ones, which `Tiles` walks over.
"""

from dataclasses import dataclass
from typing import ClassVar, Final, Literal, NamedTuple

from dsl_kernels.elements import FLOATS, HALF, ITEMSIZE
from dsl_kernels.rows.specs import accumulator

OWN: Final = -1  # an extent that is the sequence's side, up to the cut
SHORT_RANGE: Final = "float16"  # the one type that cannot hold every size of number that float32 computes
SUMMARY_WORDS: Final = 6
RECORD_WORDS: Final = 2
MAX_HEADS: Final = 65535  # the most thread blocks along a grid's second axis


class View(NamedTuple):
    """An array as one matrix for each sequence. Strides count elements."""

    address: int = 0
    sequence: int = 0  # the step for each earlier sequence
    begin: int = 0  # and for each earlier row
    row: int = 0
    column: int = 0
    height: int = OWN
    width: int = OWN
    blocked: int = 0  # 1 for flat blocks, whose starts and row strides come from the sides
    head: int = 0  # the step for each earlier head

    def transposed(self) -> "View":
        return self._replace(row=self.column, column=self.row, height=self.width, width=self.height)


class Table(NamedTuple):
    """Scratch that holds clean offsets, and an item of work for each `tile` rows of a side."""

    summary: int  # int64: items, sequences that fit, their first row, last row's end, last block's end
    records: int  # four int32 for each item: its sequence, that one's first row and side, the tile's row
    starts: int  # int64: where each block starts, and the last one ends; 0 in a call without blocks
    begins: int  # int32: the offsets' running maximum, clipped
    inner_begins: int  # the same for the inner sequences, or 0
    sequences: int
    tile: int
    trim: int
    cut: int


@dataclass(frozen=True)
class Schedule:
    """Fill a table. The longest sequences come first, so that no long one starts when the rest is done."""

    entry: ClassVar = "dsl_kernels.jagged.schedule:launch"
    dtype: str
    inner_dtype: str | None = None  # of the inner sequences' offsets


class ScheduleArguments(NamedTuple):
    table: Table
    offsets: int
    rows: int
    capacity: int  # a sequence whose block would end past this many elements counts as empty
    lengthened: int  # 0, or where to write offsets for sequences of one more row each
    room: int  # the most rows that a sequence may have
    faults: int  # the address of a byte to set if the offsets are bad or a sequence does not fit
    inner_offsets: int = 0
    inner_rows: int = 0


class Work(NamedTuple):
    """A launch: `groups` thread blocks for each item, which also zero what no sequence owns in `out`.

    Where the height of `out` is a number, the items are its tiles and not the table's.
    """

    table: Table
    items: int  # an upper bound
    groups: int
    out: View
    size: int  # the elements of one head of a contiguous `out`, or 0 to zero nothing
    heads: int  # all of the above is done for each


@dataclass(frozen=True)
class Combine:
    """out = left, or left + - * right. Beyond an operand's extents, a copy reads `fill` and the others 0."""

    entry: ClassVar = "dsl_kernels.jagged.combine:launch"
    operation: Literal["copy", "add", "subtract", "multiply"]
    dtypes: tuple[str, ...]  # of out, then of each operand
    strip: int


class CombineArguments(NamedTuple):
    work: Work
    left: View
    right: View
    fill: int  # 64 bits of repeated elements


@dataclass(frozen=True)
class Overlay:
    """out = the sum of left * right over all blocks, with their top left corners laid on each other."""

    entry: ClassVar = "dsl_kernels.jagged.overlay:launch"
    dtype: str
    out_dtype: str


class OverlayArguments(NamedTuple):
    table: Table
    left: View
    right: View
    out: View


Reduction = Literal["softmax", "gradient", "recomputed_gradient", "sum"]


@dataclass(frozen=True)
class Lines:
    """Down each column: its softmax, the gradient behind a softmax, or its sum, which fills a row of `out`.

    "gradient" takes the softmax, and "recomputed_gradient" the softmax's input.
    A block takes `across` strips. With `rowwise`, all that holds for the transposed matrices.
    """

    entry: ClassVar = "dsl_kernels.jagged.lines:launch"
    mode: Reduction
    dtype: str
    strip: int
    across: int
    rowwise: bool = False
    threads: int = 128
    unroll: int = 4  # strips that a thread has in flight
    resident: int = 5


class LinesArguments(NamedTuple):
    work: Work
    source: View
    grad: View


@dataclass(frozen=True)
class TileShape:
    rows: int  # of each warp
    warps: int
    inner: int
    depth: int  # columns of an operand, or of the result, held at once
    stages: int
    resident: int  # blocks whose registers must fit one SM together

    @property
    def outer(self) -> int:
        return self.rows * self.warps


Mode = Literal["scores", "blocks", "attend", "values_grad", "scores_grad"]


@dataclass(frozen=True)
class Tiles:
    """A block keeps a tile of outer rows and walks over the inner rows. With S = outer @ inner.T + bias:

    scores       out = S
    blocks       out = blocks @ values
    attend       out = P @ values / divisor, with P = softmax(S); writes each row's maximum and 1 / sum
    values_grad  out = P @ values / divisor, with P from those statistics
    scores_grad  out = G @ inner, with G = P * (second_outer @ second_inner.T / divisor - delta)

    With `transposed`, blocks are read transposed, and the statistics and deltas are those of the inner rows.
    `masked` leaves out, after the softmax, the keys that come before their query. `deep` operands may have
    more than `depth` columns, and are not pipelined. A `wide` result is of `score_dtype`.
    With `tf32`, float32 factors are rounded to that type. `rectangular` products take `inner` and
    `values` from the table's inner sequences. Only `multi_head` kernels take more than one head.
    """

    entry: ClassVar = "dsl_kernels.jagged.tiles:launch"
    mode: Mode
    dtype: str
    shape: TileShape
    deep: bool = False
    transposed: bool = False
    masked: bool = False
    bias: str | None = None
    wide: bool = False
    tf32: bool = False
    rectangular: bool = False
    multi_head: bool = False

    @property
    def score_dtype(self) -> str:
        return score_type(self.dtype, self.tf32)

    @property
    def out_dtype(self) -> str:
        return self.score_dtype if self.wide else self.dtype


class TilesArguments(NamedTuple):
    """The first five views have contiguous rows that start on multiples of 16 bytes."""

    work: Work
    outer: View = View()
    inner: View = View()
    second_outer: View = View()
    second_inner: View = View()
    values: View = View()
    square: View = View()  # the blocks, or the bias
    square_grad: View = View(height=0)  # receives G in a transposed "scores_grad" with a bias
    statistics: View = View()  # two columns, of `score_type`
    deltas: View = View()  # one column, of `score_type`
    divisor: int = 1


def arithmetic_type(out: str, *operands: str) -> str:
    """Of element-wise work. Integers stay exact, and wrap."""
    return accumulator(out, *operands) if out in FLOATS else out


def score_type(dtype: str, tf32: bool = False) -> str:
    """As in every strict product here, float32 is multiplied and summed in float64."""
    return "float32" if dtype in HALF or tf32 else "float64"


def tile_shape(mode: Mode, dtype: str, columns: int, biased: bool) -> TileShape:
    """For operands of up to `columns` columns. Every shape fits the shared memory of every supported GPU."""
    if dtype not in HALF:
        return TileShape(16, 4, 128 // ITEMSIZE[dtype], 64, stages=2, resident=2)
    depth = 64 if columns <= 64 else 128
    if biased or mode in ("values_grad", "scores_grad"):
        return TileShape(16, 4, 64, depth, stages=2, resident=2)
    return TileShape(32, 4, 64, depth, stages=2, resident=2)
