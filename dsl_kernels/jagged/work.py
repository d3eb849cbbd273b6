"""How a thread block finds its item of work and its matrices, and what else the jagged kernels share."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from dsl_kernels import chunks, ptx
from dsl_kernels.elements import ITEMSIZE
from dsl_kernels.jagged.control import each, update_when, when
from dsl_kernels.jagged.specs import OWN
from dsl_kernels.rows.memory import Value, read
from schedulers.tile import count_blocks, divide

LOG2_E = math.log2(math.e)
_FLOAT32_MAX = (2 - 2.0**-23) * 2.0**127


class Item(NamedTuple):
    sequence: Int32
    begin: Int32
    side: Int32
    length: Int32  # the side, up to the cut
    first: Int32  # the first row of its tile
    start: Int64  # of its block


@dataclass(frozen=True)
class Matrix:
    """One sequence's part of a view. Steps are in bytes."""

    address: Int64
    row: Int64
    column: Int64
    height: Int32
    width: Int32

    def at(self, row: Any, column: Any) -> Int64:
        return self.address + Int64(row) * self.row + Int64(column) * self.column

    def holds(self, row: Any, column: Any) -> Boolean:
        return (self.height > row) & (self.width > column)

    def past(self, rows: Any, columns: Any) -> "Matrix":
        """What is left without the first rows and columns. Its extents may be negative."""
        return replace(
            self, address=self.at(rows, columns), height=self.height - rows, width=self.width - columns
        )

    def transposed(self) -> "Matrix":
        return Matrix(self.address, self.column, self.row, self.width, self.height)


def matrix_of(view: Any, dtype: str, item: Item) -> Matrix:
    origin = Int64(item.sequence) * view.sequence + Int64(item.begin) * view.begin + item.start * view.blocked
    row, size = view.row + Int64(item.side) * view.blocked, ITEMSIZE[dtype]
    height, width = (ptx.select(extent == OWN, item.length, extent) for extent in (view.height, view.width))
    return Matrix(view.address + origin * size, row * size, view.column * size, height, width)


def rectangle_of(view: Any, dtype: str, down: Item, across: Item) -> Matrix:
    """A block with a row for each row of one sequence, and a column for each row of another."""
    return replace(matrix_of(view, dtype, across), height=down.length)


def inner_item(table: Any, item: Item) -> Item:
    """The item with the rows of its inner sequence."""
    begin, side = read_rows(table, table.inner_begins, item.sequence)
    return item._replace(begin=begin, side=side, length=cutlass.min(side, Int32(table.cut)))


def read_rows(table: Any, begins: Int64, sequence: Int32) -> tuple[Int32, Int32]:
    """The first row and the side of a sequence that exists."""
    begin, end = (read("int32", begins, sequence + step, Boolean(True)) for step in (0, 1))
    return begin, side_between(table, begin, end)


def side_between(table: Any, begin: Int32, end: Int32) -> Int32:
    return cutlass.max(end - begin - Int32(table.trim), Int32(0))


def count_fitting(table: Any) -> Int32:
    return Int32(read("int64", table.summary, 1, Boolean(True)))


def read_sequence(table: Any, sequence: Int32, fitting: Int32) -> tuple[Int32, Int32]:
    """Its first row and its side."""
    begin, end = (read("int32", table.begins, sequence + step, sequence < table.sequences) for step in (0, 1))
    return begin, ptx.select(sequence < fitting, side_between(table, begin, end), 0)


def launch_items(kernel: Any, work: Any, threads: int, resident: int, carveout: int, stream: Any) -> None:
    kernel.launch(
        grid=(Int32(work.items * work.groups), Int32(work.heads), 1),
        block=(threads, 1, 1),
        min_blocks_per_mp=resident,
        preferred_smem_carveout=carveout,
        stream=stream,
        use_pdl=ptx.has_dependent_launch(),
    )


def take_item(work: Any, dtype: str, threads: int, run: Callable[[Item, Int32], None]) -> None:
    """Zero this block's share of what no sequence owns, then call `run(item, group)` if it has an item."""
    ptx.let_next_kernel_start()
    table, out = work.table, work.out
    index, group = divide(cute.arch.block_idx()[0], Int32(work.groups))
    listed, always = out.height == OWN, Boolean(True)
    record = chunks.load(table.records + Int64(index) * 16, listed)
    items, fitting, first_row, last_row, last_element = (
        read("int64", table.summary, word, always) for word in range(5)
    )

    def count_off(_: Any) -> tuple[Int32, ...]:
        sequence, number = divide(index, count_blocks(Int32(out.height), Int32(table.tile)))
        return sequence, *read_sequence(table, sequence, Int32(fitting)), number * Int32(table.tile)

    sequence, begin, side, first = update_when(out.height != OWN, count_off, record)
    length = cutlass.min(side, Int32(table.cut))

    low, high = first_row * out.begin, last_row * out.begin + last_element * out.blocked
    size, zero = ITEMSIZE[dtype], Int64(0) if ITEMSIZE[dtype] == 8 else Int32(0)

    def clear(place: Int64) -> None:
        ptx.store_bits(size, out.address + ptx.select(place < low, place, place - low + high) * size, zero)

    thread = Int64(cute.arch.block_idx()[0]) * threads + Int64(cute.arch.thread_idx()[0])
    each(thread, work.size - (high - low), Int64(cute.arch.grid_dim()[0]) * threads, clear)

    def run_item() -> None:
        start = read("int64", table.starts, sequence, table.starts != 0)
        run(Item(sequence, begin, side, length, first, start), group)

    when((out.height != OWN) | ((index < items) & (first < length)), run_item)


def store_shared(address: Int32, value: Value) -> None:
    ptx.asm(f"st.shared.b{value.width} [$0], $1;", inputs=[address, value])


def load_shared(address: Int32, kind: Any) -> Value:
    return ptx.asm(f"ld.shared.b{kind.width} $0, [$1];", [kind], [address])[0]


def power_of_two(value: Float32) -> Float32:
    return ptx.compute("ex2.approx.ftz.f32", Float32, value)


def exponential(value: Value) -> Value:
    return power_of_two(value * LOG2_E) if isinstance(value, Float32) else type(value)(cute.math.exp(value))


def reciprocal(value: Value) -> Value:
    """Of a sum of exponentials, which is 0 or at least 1."""
    return ptx.compute("rcp.approx.ftz.f32", Float32, value) if isinstance(value, Float32) else 1.0 / value


def larger(one: Value, other: Value) -> Value:
    """Passes over NaN, which reaches a softmax through its sum."""
    return ptx.compute(f"max.f{one.width}", type(one), one, other)


def lowest(kind: Any) -> Value:
    """Where a running maximum starts. It is finite, so that subtracting it from -inf does not give NaN."""
    return kind(-_FLOAT32_MAX if kind is Float32 else -sys.float_info.max)
