"""What each row kernel compiles in (a spec) and what it takes at run time. Does not import the DSL.

An entry point is `launch(spec, arguments, stream)`. Arrays that are not a `Matrix` are contiguous, and are
given by address. `strip` is the number of adjacent elements that a thread moves at a time, and `strips` a
row's width in them.
"""

from dataclasses import dataclass
from typing import ClassVar, Final, NamedTuple

CHUNK: Final = 128  # entries of a long segment that are summed ahead
DIGIT_BITS: Final = 9  # so that 256 experts and the dropped slots sort in one pass
DIGITS: Final = 1 << DIGIT_BITS
PEAK_EXPONENT: Final = 14  # of a row that is scaled for float16, so that rounding up cannot overflow
SORT_TILE: Final = 2048
SCAN_TILE: Final = 1024
MAX_SPANS: Final = 256  # blocks of a sort or a scan: each reads a summary of all the others


class Matrix(NamedTuple):
    """Strides count elements."""

    address: int
    row_stride: int
    column_stride: int


# For each extra of an activation: the type of its matrix, which lies over the result, or None for a number.
ExtraTypes = tuple[str | None, ...]


class Extras(NamedTuple):
    """A number takes the place of the address: see `operands.number_as_address`."""

    extra0: Matrix = Matrix(0, 0, 0)
    extra1: Matrix = Matrix(0, 0, 0)
    extra2: Matrix = Matrix(0, 0, 0)
    extra3: Matrix = Matrix(0, 0, 0)


class Indices(NamedTuple):
    """Row numbers. One that is outside 0..limit-1, or equals `skip`, names no row."""

    address: int
    limit: int
    skip: int
    faults: int = 0  # the address of a byte to set if one is outside, or 0


@dataclass(frozen=True)
class Gather:
    """out[i] = source[indices[i]], or zeros."""

    entry: ClassVar = "dsl_kernels.rows.gather:launch"
    itemsize: int
    strip: int
    index_dtype: str


class GatherArguments(NamedTuple):
    source: Matrix
    indices: Indices
    out: int
    entries: int
    strips: int


@dataclass(frozen=True)
class Reduce:
    """out[s] = the reduction of weights[j] * source[indices[j]] over the entries j of segment s, in order.

    `mode` is "sum", "mean", "max", "argmax" (the entry that holds the maximum, or -1), "share" (1 over the
    number of rows, which are not read) or "won", a sum in which an element counts only where
    winners[indices[j]] equals labels[j]. "max_and_rows" also writes to `winners` the row that holds each
    maximum, or -1. A `chunked` sum first sums each aligned run of CHUNK entries that lies inside one segment,
    so that many threads share a long segment.
    """

    entry: ClassVar = "dsl_kernels.rows.reduce:launch"
    dtype: str
    strip: int
    mode: str
    index_dtype: str | None = None
    weight_dtype: str | None = None
    chunked: bool = False


class ReduceArguments(NamedTuple):
    source: Matrix
    indices: Indices
    boundaries: int  # segments + 1 ordered int32 values, or 0 for segments of one `length`
    length: int
    out: int
    entries: int
    segments: int
    strips: int
    weights: int = 0
    winners: int = 0
    labels: int = 0
    chunk_sums: int = 0


@dataclass(frozen=True)
class AddByKey:
    """target[k] += the sum over the entries whose key is k. Only those rows are read and written."""

    entry: ClassVar = "dsl_kernels.rows.keyed:launch_add"
    sums: Reduce  # chunked, with a run of equal keys for a segment
    target_dtype: str


class AddByKeyArguments(NamedTuple):
    sums: ReduceArguments  # with neither segments nor `out`
    keys: Indices  # ordered int32 values, one for each entry
    target: Matrix


@dataclass(frozen=True)
class DropRepeats:
    """out[j] = values[j], or -1 if entry j - 1 has the same key and value. All are int32."""

    entry: ClassVar = "dsl_kernels.rows.keyed:launch_drop_repeats"


class DropRepeatsArguments(NamedTuple):
    keys: int
    values: int
    out: int
    entries: int


@dataclass(frozen=True)
class Dot:
    """out[j] = left[left_indices[j]] . right[right_indices[j]], or 0. The left indices are int32."""

    entry: ClassVar = "dsl_kernels.rows.dot:launch"
    left_dtype: str
    right_dtype: str
    out_dtype: str
    strip: int
    right_index_dtype: str


class DotArguments(NamedTuple):
    left: Matrix
    left_indices: Indices
    right: Matrix
    right_indices: Indices
    out: int
    entries: int
    strips: int


@dataclass(frozen=True)
class Activate:
    """out = activation(z)."""

    entry: ClassVar = "dsl_kernels.rows.activation:launch_forward"
    activation: str | None
    z_dtype: str
    dtype: str
    strip: int
    extras: ExtraTypes = ()


class ActivateArguments(NamedTuple):
    z: Matrix
    out: int
    rows: int
    strips: int  # of the result
    extras: Extras


@dataclass(frozen=True)
class ActivateScaled:
    """out[i] * scales[i] = activation(z[i]). A scale is a power of two: see PEAK_EXPONENT."""

    entry: ClassVar = "dsl_kernels.rows.activation:launch_scaled"
    z_dtype: ClassVar = "float32"
    dtype: ClassVar = "float16"
    activation: str | None
    strip: int
    extras: ExtraTypes = ()


class ActivateScaledArguments(NamedTuple):
    z: Matrix
    out: int
    rows: int
    strips: int  # of the result
    extras: Extras
    scales: int


@dataclass(frozen=True)
class ActivateBackward:
    """z_grad = the gradient of z, from that of activation(z). It may take z's place.

    With a `weight_dtype`, `grad` is the gradient of weights[i] * activation(z[i]). That product then replaces
    `grad`, and the gradient of each weight is written in the type of the arithmetic.
    """

    entry: ClassVar = "dsl_kernels.rows.activation:launch_backward"
    activation: str | None
    z_dtype: str
    dtype: str
    strip: int
    weight_dtype: str | None = None
    extras: ExtraTypes = ()
    learned: tuple[
        int, ...
    ] = ()  # The extras that get a gradient for each element, in the arithmetic's type.


class ActivateBackwardArguments(NamedTuple):
    z: Matrix
    grad: Matrix
    weights: int
    z_grad: int
    weights_grad: int
    rows: int
    strips: int  # of `grad`
    extras: Extras
    extra_grads: Extras  # row-major


@dataclass(frozen=True)
class SortPass:
    """A stable sort by one digit of the keys. A key that names no row counts as `limit`, and so goes last."""

    entry: ClassVar = "dsl_kernels.rows.sort:launch"
    key_dtype: str


class SortArguments(NamedTuple):
    """All but the keys are int32. An address of 0 means not wanted, and in `origins` the first pass."""

    keys: Indices
    origins: int  # where each entry stood before the first pass
    counts: int  # scratch, DIGITS for each span
    sorted_keys: int
    order: int  # the origins, sorted
    quotients: int  # order // divisor
    ranks: int  # the inverse of order, with -1 for keys that name no row
    boundaries: int  # limit + 1 values: where each key begins, if this one digit is the whole key
    entries: int
    span: int  # entries for each block, a multiple of SORT_TILE
    shift: int
    divisor: int


@dataclass(frozen=True)
class RunningMaximum:
    """out = the int32 running maximum of offsets, clipped to 0..limit. Those past `given` are `limit`."""

    entry: ClassVar = "dsl_kernels.rows.boundaries:launch_running_maximum"
    dtype: str


class RunningMaximumArguments(NamedTuple):
    offsets: int
    maxima: int  # scratch, one int32 for each span
    out: int
    given: int
    entries: int
    span: int  # entries for each block, a multiple of SCAN_TILE
    limit: int
    faults: int  # the address of a byte to set if clipping changes an offset, or 0
    from_zero: int  # 1 if the first offset must be 0


@dataclass(frozen=True)
class Search:
    """out[i] = how many of the ordered int32 values are below i + shift, less shift.

    With a `step` other than 0 there are no values, and out[i] = i // step.
    """

    entry: ClassVar = "dsl_kernels.rows.boundaries:launch_search"


class SearchArguments(NamedTuple):
    values: int
    length: int
    step: int
    out: int
    entries: int
    shift: int


def accumulator(*dtypes: str) -> str:
    """The type in which the row kernels compute."""
    return "float64" if "float64" in dtypes else "float32"
