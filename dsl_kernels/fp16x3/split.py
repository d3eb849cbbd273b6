"""Two passes over both operands: one fills each row's record, and one cuts its values into float16 halves."""

from functools import reduce
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute

from dsl_kernels import chunks, passes, ptx
from dsl_kernels.epilogue import complexes, numbers
from dsl_kernels.epilogue.arithmetic import rounded
from dsl_kernels.fp16x3.scratch import record_address, scaled, shift_of
from dsl_kernels.fp16x3.specs import LOW_BITS, RUN, Layout, PassSpec, Side
from dsl_kernels.ozaki.tiles import count_of, unravel
from dsl_kernels.passes import Piece

THREADS = 256
LANES = 8  # Threads that share a row. Each takes every LANES-th term.
ROWS = THREADS // LANES
_MEASURED_RUN = 256
_PER_CHUNK = 8
# Where rows lie closer than terms, 2 to this power neighbouring threads take neighbouring rows.
_ABREAST_TO_MEASURE, _ABREAST_TO_SPLIT = 5, 3


@cute.jit
def launch(
    spec: cutlass.Constexpr, layout: Layout, a: Int64, b: Int64, scratch: Int64, stream: CUstream
) -> None:
    """The records must be zero."""
    _launch(_measure, _MEASURED_RUN, spec, layout, a, b, scratch, stream)
    _launch(_split, RUN, spec, layout, a, b, scratch, stream)


def _launch(body: Any, run: int, spec: PassSpec, layout: Layout, *arguments: Any) -> None:
    *addresses, stream = arguments
    pieces = count_of(layout.k, run) * _row_blocks(spec, layout) * layout.entries
    teams = 4 // spec.parts
    passes.launch(
        body,
        spec,
        layout,
        *addresses,
        pieces=pieces,
        sms=layout.sms,
        stream=stream,
        threads=THREADS,
        teams=teams,
    )


def _row_blocks(spec: PassSpec, layout: Layout) -> Int64:
    a_blocks = count_of(layout.a.rows, ROWS)
    return a_blocks if spec.is_shared else a_blocks + count_of(layout.b.rows, ROWS)


class _Thread:
    """One of a piece that takes ROWS rows of either operand, and `run` of their terms."""

    def __init__(
        self, piece: Piece, spec: PassSpec, layout: Layout, a: Int64, b: Int64, run: int, abreast: int
    ) -> None:
        number, block, self.entry = unravel(piece.index, count_of(layout.k, run), _row_blocks(spec, layout))
        a_blocks = count_of(layout.a.rows, ROWS)
        self.is_a = block < a_blocks
        self.side = side = Side(
            *(ptx.select(self.is_a, *each) for each in zip(layout.a, layout.b, strict=True))
        )
        self.abreast = ptx.select(rows_interleave(side), Int32(abreast), 0)
        thread = Int32(cute.arch.thread_idx()[0])
        self.lane = (thread >> self.abreast) & (LANES - 1)
        local_row = (thread & ((Int32(1) << self.abreast) - 1)) | (
            thread >> (self.abreast + 3) << self.abreast
        )
        self.row = ptx.select(self.is_a, block, block - a_blocks) * ROWS + Int64(local_row)
        self.inside = self.row < side.rows
        self.start = number * run

        first = self.start + Int64(self.lane)
        address = ptx.select(self.is_a, a, b) + self.entry * side.entry_step
        address += self.row * side.row_step + first * side.k_step
        left = ptx.select(self.inside, Int32(layout.k - first), 0)
        self.values: list[list[Float32]] = []  # The parts of each of its terms. Beyond the operand, zeros.
        for term in range(0, run, LANES):
            if spec.is_complex:
                self.values.append(complexes.fetch("complex64", address, left > term))
            else:
                self.values.append([numbers.load("float32", address, Float32, left > term)])
            address += side.k_step * LANES


def rows_interleave(side: Side) -> Any:
    row, term = (ptx.compute("abs.s64", Int64, step) for step in (side.row_step, side.k_step))
    return (row > 0) & (row < term)


def _larger(x: Int32, y: Int32) -> Int32:
    return ptx.compute("max.u32", Int32, x, y)


def _measure(piece: Piece, spec: PassSpec, layout: Layout, a: Int64, b: Int64, scratch: Int64) -> None:
    """In integers, where NaN is the largest and the order of the atomics cannot matter."""
    thread = _Thread(piece, spec, layout, a, b, _MEASURED_RUN, _ABREAST_TO_MEASURE)
    sizes = [reduce(_larger, [part.bitcast(Int32) & 0x7FFFFFFF for part in value]) for value in thread.values]
    address = record_address(scratch, thread.side, thread.entry, thread.row)
    # The row's threads in this warp differ in these bits of their lane.
    bits = [(Int32(1 << bit) << thread.abreast) & 31 for bit in range(3)]
    is_first = (cute.arch.lane_idx() & (bits[0] | bits[1] | bits[2])) == 0
    for field, values in enumerate((sizes, [-size for size in sizes])):
        found = reduce(_larger, values)
        for bit in bits:
            found = _larger(found, Int32(cute.arch.shuffle_sync_bfly(found, bit)))
        ptx.asm(
            "@$2 red.global.max.u32 [$0], $1;", inputs=[address + 4 * field, found, is_first & thread.inside]
        )


def _split(piece: Piece, spec: PassSpec, layout: Layout, a: Int64, b: Int64, scratch: Int64) -> None:
    thread = _Thread(piece, spec, layout, a, b, RUN, _ABREAST_TO_SPLIT)
    record = record_address(scratch, thread.side, thread.entry, thread.row)
    shift = shift_of(ptx.load_bits(4, record, thread.inside))
    parts = [[scaled(value[part], shift) for value in thread.values] for part in range(spec.parts)]
    _store(thread, parts, thread.is_a, thread.side, spec, layout, scratch)
    if spec.is_shared:
        _store(thread, parts, Boolean(False), layout.b, spec, layout, scratch)


def _store(
    thread: _Thread,
    scaled_parts: list[list[Float32]],
    is_a: Boolean,
    side: Side,
    spec: PassSpec,
    layout: Layout,
    scratch: Int64,
) -> None:
    products, half_bytes = list(scaled_parts), count_of(layout.k, RUN) * (2 * RUN)
    if spec.conjugated:
        sign = ptx.select(is_a, *(Float32(-1 if name in spec.conjugated else 1) for name in "ab"))
        products[1] = [imag * sign for imag in products[1]]
    if spec.is_complex:
        products.append([rounded("add", *parts) for parts in zip(*products, strict=True)])
    for product, values in enumerate(products):
        line = (thread.entry * spec.products + product) * side.rows + thread.row
        address = (
            scratch + side.halves_at + line * 2 * half_bytes + thread.start * 2 + Int64(thread.lane * 16)
        )
        high_at, low_at = (address + ptx.select(is_a == first, half_bytes, 0) for first in (True, False))
        for first in range(0, len(values), _PER_CHUNK):
            pairs = [_halves(values[at], values[at + 1]) for at in range(first, first + _PER_CHUNK, 2)]
            for start, words in zip((high_at, low_at), zip(*pairs, strict=True), strict=True):
                chunks.store(start + 2 * LANES * first, words, thread.inside)


def _halves(x: Float32, y: Float32) -> tuple[Int32, Int32]:
    """The highs of two values in one word, and their lows in another. Only the two conversions round."""
    highs = numbers.encode_pair("float16", x, y)
    rests = [
        rounded("sub", value, numbers.decode("float16", bits, Float32)) * float(1 << LOW_BITS)
        for value, bits in ((x, highs), (y, highs >> 16))
    ]
    return highs, numbers.encode_pair("float16", *rests)
