"""One thread block turns offsets, which may be bad, into a table of work."""

import operator
from functools import reduce
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from dsl_kernels import chunks, ptx
from dsl_kernels.jagged.control import each, fold, update_when, when
from dsl_kernels.jagged.specs import Schedule, ScheduleArguments
from dsl_kernels.jagged.work import load_shared, read_rows, side_between, store_shared
from dsl_kernels.rows.memory import Value, read, write
from schedulers.tile import count_blocks
from schedulers.warp import LANES

_THREADS = 1024  # also the number of classes of length


@cute.jit
def launch(spec: Constexpr, arguments: ScheduleArguments, stream: Any) -> None:
    _schedule(spec, arguments).launch(
        grid=(1, 1, 1), block=(_THREADS, 1, 1), stream=stream, use_pdl=ptx.has_dependent_launch()
    )


@cute.kernel
def _schedule(spec: Constexpr, arguments: ScheduleArguments) -> None:
    ptx.wait_for_earlier_kernels()
    ptx.let_next_kernel_start()
    _Scheduler(spec, arguments).run()


class _Offsets(NamedTuple):
    dtype: str
    given: Int64
    rows: Int64
    cleaned: Int64


_State = tuple[list[Int32], Int64, Int32]  # the row that each set has reached, the element, and how many fit


class _Scheduler:
    """A counting sort of the items by the length that they walk. Their order changes no result."""

    def __init__(self, spec: Schedule, arguments: Any) -> None:
        self.spec, self.arguments, self.table = spec, arguments, arguments.table
        self.thread = cute.arch.thread_idx()[0]
        self.sequences, self.tile = Int32(self.table.sequences), Int32(self.table.tile)
        self.cursors = Int32(cute.arch.alloc_smem(Int32, _THREADS).toint())
        # The last set is that of the inner sequences, which may be the sequences themselves.
        self.sets = [_Offsets(spec.dtype, arguments.offsets, arguments.rows, self.table.begins)]
        if spec.inner_dtype:
            inner = arguments.inner_offsets, arguments.inner_rows, self.table.inner_begins
            self.sets.append(_Offsets(spec.inner_dtype, *inner))

    def run(self) -> None:
        table, own_cursor = self.table, self.cursors + 4 * self.thread
        store_shared(own_cursor, Int32(0))
        firsts = [self._given(offsets, Int32(0)) for offsets in self.sets]
        first_rows = list(map(_clipped, self.sets, firsts))
        rounds = count_blocks(self.sequences, _THREADS)
        _, _, fitting = fold(rounds, self._measure, (first_rows, Int64(0), Int32(0)))
        ptx.report(self.arguments.faults, _differ(firsts, first_rows))
        when(self.thread == 0, lambda: self._write_edge(Int32(0), first_rows, Int64(0)))
        cute.arch.sync_threads()

        before, _, items = _scan(load_shared(own_cursor, Int32), operator.add)
        store_shared(own_cursor, before)
        cute.arch.sync_threads()
        last_row = read("int32", table.begins, fitting, Boolean(True))
        last_element = read("int64", table.starts, fitting, table.starts != 0)
        each(self.thread, fitting, _THREADS, self._list_items)
        for word, value in enumerate((items, fitting, first_rows[0], last_row, last_element)):
            write("int64", table.summary, word, value, self.thread == 0)

    def _given(self, offsets: _Offsets, position: Int32) -> Int64:
        return Int64(read(offsets.dtype, offsets.given, position, position <= self.sequences))

    def _write_edge(self, position: Int32, rows: list[Int32], element: Int64) -> None:
        exists, lengthened = position <= self.sequences, self.arguments.lengthened
        for offsets, row in zip(self.sets, rows, strict=True):
            write("int32", offsets.cleaned, position, row, exists)
        write("int64", self.table.starts, position, element, exists & (self.table.starts != 0))
        write(self.spec.dtype, lengthened, position, rows[0] + position, exists & (lengthened != 0))

    def _measure(self, number: Int32, state: _State) -> _State:
        """Find the edges of the next sequences, and count their items."""
        rows, element, fitting = state
        sequence = number * _THREADS + self.thread
        given = [self._given(offsets, sequence + 1) for offsets in self.sets]
        sides, ends, last_rows = [], [], []
        for row, clipped in zip(rows, map(_clipped, self.sets, given), strict=True):
            begin, end, last_row = (cutlass.max(row, v) for v in _scan(clipped, cutlass.max))
            sides.append(side_between(self.table, begin, end))
            ends.append(end)
            last_rows.append(last_row)
        side, inner = sides[0], sides[-1]
        _, through, area = update_when(
            self.table.starts != 0, lambda _: _scan(Int64(side) * Int64(inner), operator.add), (Int64(0),) * 3
        )
        self._write_edge(sequence + 1, ends, element + through)
        fits = (sequence < self.sequences) & (element + through <= self.arguments.capacity)
        when(fits, lambda: self._claim(side, inner))
        overflows = (element + through > self.arguments.capacity) | (Int64(side) > self.arguments.room)
        ptx.report(self.arguments.faults, (sequence < self.sequences) & (overflows | _differ(given, ends)))
        return last_rows, element + area, fitting + ptx.asm("bar.red.popc.u32 $0, 0, $1;", [Int32], [fits])[0]

    def _claim(self, side: Int32, inner: Int32) -> Int32:
        """Advance the cursor of `inner`'s class past a side's items. There are 16 classes to an octave."""
        size = ((Float32(inner) + 0.5).bitcast(Int32) >> 19) - (126 << 4)
        cursor = self.cursors + 4 * (_THREADS - 1 - size)
        return ptx.asm("atom.shared.add.u32 $0, [$1], $2;", [Int32], [cursor, count_blocks(side, self.tile)])[
            0
        ]

    def _list_items(self, sequence: Int32) -> None:
        spans = [read_rows(self.table, offsets.cleaned, sequence) for offsets in self.sets]
        (begin, side), (_, inner) = spans[0], spans[-1]
        first = self._claim(side, inner)

        def record(number: Int32) -> None:
            address = self.table.records + Int64(first + number) * 16
            chunks.store(address, (sequence, begin, side, number * self.tile))

        each(0, count_blocks(side, self.tile), 1, record)


def _clipped(offsets: _Offsets, offset: Int64) -> Int32:
    return Int32(cutlass.max(cutlass.min(offset, offsets.rows), Int64(0)))


def _differ(given: list[Int64], cleaned: list[Int32]) -> Boolean:
    return reduce(operator.or_, [one != Int64(other) for one, other in zip(given, cleaned, strict=True)])


def _scan(value: Value, combine: Any) -> tuple[Value, Value, Value]:
    """The threads' values combined: up to this thread, through it, and all. 0 is neutral to `combine`."""
    kind, lane, warp = type(value), cute.arch.lane_idx(), cute.arch.thread_idx()[0] >> 5
    size = kind.width // 8
    totals = Int32(cute.arch.alloc_smem(kind, LANES).toint())

    def in_warp(value: Value) -> tuple[Value, Value]:
        for distance in (1, 2, 4, 8, 16):
            value = combine(value, from_below(value, distance))
        return from_below(value, 1), value

    def from_below(value: Value, distance: int) -> Value:
        return ptx.select(lane >= distance, kind(cute.arch.shuffle_sync_up(value, distance)), 0)

    before, through = in_warp(value)
    when(lane == LANES - 1, lambda: store_shared(totals + size * warp, through))
    cute.arch.sync_threads()  # callers pass another barrier before they come here again
    warps_before, warps_through = in_warp(load_shared(totals + size * lane, kind))
    floor = kind(cute.arch.shuffle_sync(warps_before, warp))
    return (
        combine(floor, before),
        combine(floor, through),
        kind(cute.arch.shuffle_sync(warps_through, LANES - 1)),
    )
