"""Reduce segments of rows. A thread owns one strip of one segment and adds in order, so runs repeat."""

from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, cute

from dsl_kernels.ptx import select
from dsl_kernels.rows.boundaries import count_below
from dsl_kernels.rows.memory import Strip, Value, read, read_index, report_outside
from dsl_kernels.rows.specs import CHUNK, Reduce, ReduceArguments, accumulator
from dsl_kernels.rows.threads import launch_threads, row_and_strip

_IN_FLIGHT = 4  # rows that a thread loads before it uses the first
_MAXIMA = ("max", "argmax", "max_and_rows")


@cute.jit
def launch(spec: Constexpr, arguments: ReduceArguments, stream: Any) -> None:
    if cutlass.const_expr(spec.chunked):
        if arguments.entries >= CHUNK:
            launch_threads(
                _sum_chunks(spec, arguments), arguments.entries // CHUNK * arguments.strips, stream
            )
    launch_threads(_reduce_segments(spec, arguments), arguments.segments * arguments.strips, stream)


@cute.kernel
def _reduce_segments(spec: Constexpr, arguments: ReduceArguments) -> None:
    segment, place = row_and_strip(arguments.strips)
    exists = segment < arguments.segments
    begin, end = _boundary(arguments, segment, exists), _boundary(arguments, segment + 1, exists)
    totals, marks = reduce_segment(spec, arguments, place, begin, end)
    out = Strip("int32" if cutlass.const_expr(spec.mode == "argmax") else spec.dtype, spec.strip)
    out.store(out.at(arguments.out, segment * arguments.strips + place), _result(spec, totals, marks), exists)
    if cutlass.const_expr(spec.mode == "max_and_rows"):
        rows = Strip("int32", spec.strip)
        rows.store(rows.at(arguments.winners, segment * arguments.strips + place), marks, exists)


@cute.jit
def reduce_segment(
    spec: Constexpr, arguments: ReduceArguments, place: Int64, begin: Int32, end: Int32
) -> tuple[list[Value], list[Int32]]:
    """The totals and marks of entries begin..end-1. If `chunked`, its whole chunks are already summed."""
    first_chunk, chunks = Int32(0), Int32(0)
    if cutlass.const_expr(spec.chunked):
        first_chunk = Int32((Int64(begin) + CHUNK - 1) // CHUNK)
        chunks = cutlass.max(end // CHUNK - first_chunk, Int32(0))
    totals, marks = _reduce_entries(spec, arguments, place, begin, end, first_chunk, chunks)
    if cutlass.const_expr(spec.chunked):
        for done in cutlass.range(0, chunks, _IN_FLIGHT, unroll=1):
            totals = _add_chunks(spec, arguments, place, totals, first_chunk + done, chunks - done)
    return totals, marks


@cute.kernel
def _sum_chunks(spec: Constexpr, arguments: ReduceArguments) -> None:
    chunk, place = row_and_strip(arguments.strips)
    begin = chunk * CHUNK
    following = count_below(arguments.boundaries, arguments.segments + 1, begin + 1)
    owned = (following > 0) & (following <= arguments.segments)
    if Int64(read("int32", arguments.boundaries, following, owned)) >= begin + CHUNK:
        sum_chunk(spec, arguments, chunk, place)


def sum_chunk(spec: Reduce, arguments: ReduceArguments, chunk: Int64, place: Int64) -> None:
    begin = chunk * CHUNK
    totals = _reduce_entries(spec, arguments, place, Int32(begin), Int32(begin + CHUNK), 0, 0)[0]
    sums = Strip(accumulator(spec.dtype), spec.strip)
    sums.store(sums.at(arguments.chunk_sums, chunk * arguments.strips + place), totals, Boolean(True))


def _boundary(arguments: ReduceArguments, number: Int64, wanted: Boolean) -> Int32:
    even = Int32(number) * Int32(arguments.length)
    stored = wanted & (arguments.boundaries != 0)
    return read("int32", arguments.boundaries, number, stored, select(wanted, even, 0))


@cute.jit
def _reduce_entries(
    spec: Constexpr,
    arguments: ReduceArguments,
    place: Int64,
    begin: Int32,
    end: Int32,
    first_chunk: Value,
    chunks: Value,
) -> tuple[list[Value], list[Int32]]:
    """Reduce entries begin..end-1, less a run of whole chunks.

    The marks are each element's winning entry or row for a maximum, and otherwise the number of rows taken.
    """
    zero = Strip(accumulator(spec.dtype)).value_type(0)
    totals = [zero] * spec.strip
    marks = _no_marks(spec)
    count = end - begin - chunks * CHUNK
    for done in cutlass.range(0, count, _IN_FLIGHT, unroll=1):
        entries = [_past_chunks(begin + done + step, first_chunk, chunks) for step in range(_IN_FLIGHT)]
        totals, marks = _take_batch(spec, arguments, place, entries, count - done, totals, marks)
    return totals, marks


def _no_marks(spec: Reduce) -> list[Int32]:
    return [Int32(-1)] * spec.strip if spec.mode in _MAXIMA else [Int32(0)]


def _past_chunks(entry: Int32, first_chunk: Value, chunks: Value) -> Int32:
    return select(entry >= first_chunk * CHUNK, entry + chunks * CHUNK, entry)


def _take_batch(
    spec: Reduce,
    arguments: ReduceArguments,
    place: Int64,
    entries: list[Int32],
    left: Int32,
    totals: list[Value],
    marks: list[Int32],
) -> tuple[list[Value], list[Int32]]:
    strip = Strip(spec.dtype, spec.strip)
    rows = [
        read_index(spec.index_dtype, arguments.indices, at, left > step) for step, at in enumerate(entries)
    ]
    if spec.mode == "share":
        return totals, [sum((Int32(row >= 0) for row in rows), marks[0])]
    loaded = [
        strip.load_words(strip.within(arguments.source, row, place * spec.strip), row >= 0) for row in rows
    ]
    weights = [
        spec.weight_dtype and read(spec.weight_dtype, arguments.weights, at, row >= 0)
        for at, row in zip(entries, rows, strict=True)
    ]
    for entry, row, words, weight in zip(entries, rows, loaded, weights, strict=True):
        values = strip.values(words)
        if spec.mode in _MAXIMA:
            mark = row if spec.mode == "max_and_rows" else entry
            totals, marks = _keep_highest(totals, marks, values, mark, row >= 0)
            continue
        if spec.mode == "won":
            values = _where_won(arguments, place, values, entry, row)
        if spec.weight_dtype:
            values = [value * strip.value_type(weight) for value in values]
        totals = [total + value for total, value in zip(totals, values, strict=True)]
        marks = [marks[0] + Int32(row >= 0)]
    report_outside(arguments.indices, rows)
    return totals, marks


def _keep_highest(
    best: list[Value], winners: list[Int32], values: list[Value], mark: Int32, taken: Boolean
) -> tuple[list[Value], list[Int32]]:
    """The first of equals wins, and NaN beats every number."""
    kept = []
    for old, winner, new in zip(best, winners, values, strict=True):
        wins = taken & ((winner < 0) | (select(new <= old, Int32(0), 1) != 0) & (old <= old))
        kept.append((select(wins, new, old), select(wins, mark, winner)))
    return [value for value, _ in kept], [winner for _, winner in kept]


def _where_won(
    arguments: ReduceArguments, place: Int64, values: list[Value], entry: Int32, row: Int32
) -> list[Value]:
    strip = Strip("int32", len(values))
    winners = strip.load(strip.at(arguments.winners, Int64(row) * arguments.strips + place), row >= 0)
    label = read("int32", arguments.labels, entry, row >= 0)
    return [select(winner == label, value, 0) for winner, value in zip(winners, values, strict=True)]


def _add_chunks(
    spec: Reduce, arguments: ReduceArguments, place: Int64, totals: list[Value], first: Int32, left: Int32
) -> list[Value]:
    strip = Strip(accumulator(spec.dtype), spec.strip)
    loaded = [
        strip.load(
            strip.at(arguments.chunk_sums, Int64(first + step) * arguments.strips + place), left > step
        )
        for step in range(_IN_FLIGHT)
    ]
    for values in loaded:
        totals = [total + value for total, value in zip(totals, values, strict=True)]
    return totals


def _result(spec: Reduce, totals: list[Value], marks: list[Int32]) -> list[Value]:
    if spec.mode in ("mean", "share"):
        count = type(totals[0])(cutlass.max(marks[0], Int32(1)))
        return [total / count for total in totals] if spec.mode == "mean" else [1 / count]
    return marks if spec.mode == "argmax" else totals
