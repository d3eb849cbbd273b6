"""Global memory access by raw address.

Every access is predicated and not branched, so a thread can have many in flight before it uses the first.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

from cutlass import Boolean, Float32, Float64, Int32, Int64

from dsl_kernels.elements import HALF, ITEMSIZE
from dsl_kernels.epilogue import numbers
from dsl_kernels.ptx import asm, operands, report, select
from dsl_kernels.rows.specs import Indices, Matrix

Value = Any  # a scalar of the DSL

_OUTSIDE = -2
_WORDS = {"int64": Int64, "float32": Float32, "float64": Float64}


@dataclass(frozen=True)
class Strip:
    """`length` adjacent elements, aligned to their size or to 16 bytes: what one thread moves at a time.

    A strip travels as words, which are its bits, and is computed on as values of at least 32 bits.
    """

    dtype: str
    length: int = 1

    @property
    def nbytes(self) -> int:
        return ITEMSIZE[self.dtype] * self.length

    @property
    def value_type(self) -> Any:
        return Float32 if self.dtype in HALF else self._word_type

    @property
    def _word_type(self) -> Any:
        return _WORDS.get(self.dtype, Int32)

    def _accesses(self) -> tuple[range, int, str]:
        """The byte offset of each instruction, its words and its suffix."""
        size = min(self.nbytes, 16)
        bits = min(self._word_type.width, 8 * size)
        words = 8 * size // bits
        return range(0, self.nbytes, size), words, (f".v{words}" if words > 1 else "") + f".b{bits}"

    def at(self, address: Int64, number: Value) -> Int64:
        """The address of a strip in a contiguous array of them."""
        return address + Int64(number) * self.nbytes

    def within(self, matrix: Matrix, row: Value, column: Value) -> Int64:
        """The address of the strip that starts at an element of a matrix."""
        itemsize = ITEMSIZE[self.dtype]
        top = matrix.address + Int64(column) * (matrix.column_stride * itemsize)
        return top + Int64(row) * (matrix.row_stride * itemsize)

    def load_words(self, address: Int64, wanted: Boolean, otherwise: Value = 0) -> list[Value]:
        offsets, count, suffix = self._accesses()
        kind, words = self._word_type, []
        for offset in offsets:
            text = f"@${count + 1} ld.global{suffix} {{{operands(0, count)}}}, [${count}+{offset}];"
            words += asm(text, inputs=[address, wanted], tied=[kind(otherwise)] * count)
        return words

    def store_words(self, address: Int64, words: Sequence[Value], wanted: Boolean) -> None:
        offsets, count, suffix = self._accesses()
        for at, offset in enumerate(offsets):
            text = f"@$1 st.global{suffix} [$0+{offset}], {{{operands(2, count)}}};"
            asm(text, inputs=[address, wanted, *words[at * count : (at + 1) * count]])

    def values(self, words: Sequence[Value]) -> list[Value]:
        if self.dtype not in HALF:
            return list(words)
        if self.dtype == "bfloat16":
            text = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        else:
            text = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
        pairs = [asm(text, [Float32, Float32], [word], pure=True) for word in words]
        return [value for pair in pairs for value in pair][: self.length]

    def load(self, address: Int64, wanted: Boolean, otherwise: Value = 0) -> list[Value]:
        return self.values(self.load_words(address, wanted, otherwise))

    def store(self, address: Int64, values: Sequence[Value], wanted: Boolean) -> None:
        words = [self.value_type(value) for value in values]
        if self.dtype in HALF:
            pairs = zip(words[::2], words[1::2] or words, strict=True)
            words = [numbers.encode_pair(self.dtype, low, high) for low, high in pairs]
        self.store_words(address, words, wanted)


def read(dtype: str, address: Int64, position: Value, wanted: Boolean, otherwise: Value = 0) -> Value:
    """One element of a contiguous array."""
    element = Strip(dtype)
    return element.load(element.at(address, position), wanted, otherwise)[0]


def write(dtype: str, address: Int64, position: Value, value: Value, wanted: Boolean) -> None:
    element = Strip(dtype)
    element.store(element.at(address, position), [value], wanted)


def read_extra(
    dtype: str | None, matrix: Matrix, row: Value, column: Value, wanted: Boolean, kind: Any
) -> Value:
    """One element of an activation's extra, as a `kind`."""
    if dtype is None:
        return kind(Int64(matrix.address).bitcast(Float64))
    return numbers.load(dtype, Strip(dtype).within(matrix, row, column), kind, wanted)


def read_index(dtype: str | None, indices: Indices, position: Value, wanted: Boolean) -> Int32:
    """The row named at a position; negative if none is. With no `dtype`, a position names itself."""
    if dtype is None:
        return select(wanted, Int32(position), -1)
    index = read(dtype, indices.address, position, wanted, -1)
    kind = type(index)
    row = select((index >= 0) & (index < kind(indices.limit)), Int32(index), _OUTSIDE)
    return select(wanted & (row != Int32(indices.skip)), row, -1)


def report_outside(indices: Indices, rows: Sequence[Int32]) -> None:
    """For what `read_index` gave. Call it last, as later loads cannot pass its store."""
    report(indices.faults, reduce(or_, (row == _OUTSIDE for row in rows)))
