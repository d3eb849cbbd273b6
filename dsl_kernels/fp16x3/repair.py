"""The native product, in float32 FMAs, of the elements whose emulated sums cannot be trusted.

A piece is a tile of the result. It ends at once unless one of its rows or columns is wide or holds an Inf,
and soon after unless such an element is small. Which way an element goes depends on no other.
"""

from collections.abc import Callable
from itertools import product
from operator import and_
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute
from cutlass.memory import SmemAllocator

from dsl_kernels import passes, ptx
from dsl_kernels.epilogue.arithmetic import fma
from dsl_kernels.epilogue.complexes import Complex, add_product
from dsl_kernels.fp16x3.scratch import RowOfSums, record_address, scaled, shift_of
from dsl_kernels.fp16x3.specs import LEAST_NORMAL, Layout, PassSpec, Side
from dsl_kernels.fp16x3.split import rows_interleave
from dsl_kernels.ozaki.tiles import count_of, unravel
from dsl_kernels.passes import Piece
from schedulers.stairs import is_within

SIDE = THREADS = 64
DEPTH = 8  # Terms in a stage.
PLACES = (0, 1, 2, 3, 32, 33, 34, 35)  # A thread's rows, and its columns, from its first.
_LINE_BYTES = 4 * (
    SIDE + 4
)  # One part of one term of every row. The spare words spread terms over the banks.
_PART_BYTES = DEPTH * _LINE_BYTES
_INFINITY = 0x7F800000

Sum = list[Float32]  # A number, or a complex one's two parts.


@cute.jit
def launch(
    spec: Constexpr, layout: Layout, trusted: Float32, a: Int64, b: Int64, scratch: Int64, stream: CUstream
) -> None:
    """`trusted` is `specs.least_trusted`."""
    pieces = count_of(layout.a.rows, SIDE) * count_of(layout.b.rows, SIDE) * layout.entries
    arguments = spec, layout, trusted, a, b, scratch
    passes.launch(
        _repair,
        *arguments,
        pieces=pieces,
        sms=layout.sms,
        stream=stream,
        threads=THREADS,
        teams=4 // spec.parts,
    )


def _repair(piece: Piece, spec: PassSpec, layout: Layout, trusted: Float32, *addresses: Int64) -> None:
    tile = _Tile(piece, spec, layout, trusted, *addresses)
    _in_steps(tile.anywhere, tile.has_doubts(), tile.untrusted_in, tile.multiply)


@cute.jit
def _in_steps(anywhere: Constexpr, has_doubts: Boolean, untrusted_in: Constexpr, multiply: Constexpr) -> None:
    if anywhere(has_doubts):
        untrusted = Int64(0)  # A bit for each of the thread's elements, row by row.
        for row in cutlass.range(len(PLACES), unroll=1):
            untrusted |= Int64(untrusted_in(row)) << Int64(row * len(PLACES))
        if anywhere(untrusted != 0):
            multiply(untrusted)


@cute.jit
def _sum(add_stage: Constexpr, sums: Any, stages: Int32) -> Any:
    for number in cutlass.range(stages, unroll=1):
        sums = add_stage(sums, number)
    return sums


class _Tile:
    """One thread's view of it."""

    def __init__(
        self,
        piece: Piece,
        spec: PassSpec,
        layout: Layout,
        trusted: Float32,
        a: Int64,
        b: Int64,
        scratch: Int64,
    ) -> None:
        self.piece, self.spec, self.layout, self.trusted = piece, spec, layout, trusted
        self.addresses, self.scratch, self.sides = (a, b), scratch, (layout.a, layout.b)
        across, down, self.entry = unravel(
            piece.index, *(count_of(side.rows, SIDE) for side in self.sides[::-1])
        )
        self.corner = (down * SIDE, across * SIDE)
        self.thread = Int32(cute.arch.thread_idx()[0])
        self.inner = ((self.thread >> 3) * 4, (self.thread & 7) * 4)  # Its first row and column in the tile.
        self.row, self.column = (start + Int64(at) for start, at in zip(self.corner, self.inner, strict=True))
        self.stage_bytes = 2 * spec.parts * _PART_BYTES
        self.shared = Int32(SmemAllocator().allocate(piece.teams * 2 * self.stage_bytes, 16).toint())
        self.shared += piece.team * 2 * self.stage_bytes

    def anywhere(self, condition: Boolean) -> Boolean:
        """In the whole tile."""
        inputs = [self.piece.team + 1, condition]
        return ptx.asm(f"bar.red.or.pred $0, $1, {THREADS}, $2;", [Boolean], inputs)[0]

    def has_doubts(self) -> Boolean:
        row, column = (
            self._doubt(side, start + Int64(self.thread))
            for side, start in zip(self.sides, self.corner, strict=True)
        )
        return (row > 0) | (column > 0)

    def _doubt(self, side: Side, row: Int64) -> Int32:
        """An element is in doubt if the values for its row and its column add up to more than 0.

        Emulation is right about all that a row of zeros or a NaN decides. What lies outside reads as zeros.
        """
        address = record_address(self.scratch, side, self.entry, row)
        largest, least = (ptx.load_bits(4, address + at, row < side.rows) for at in (0, 4))
        is_wide = scaled((-least).bitcast(Float32), shift_of(largest)) < LEAST_NORMAL
        is_decided = (largest == 0) | (largest > _INFINITY)
        return ptx.select(is_decided, Int32(-1), Int32(is_wide | (largest == _INFINITY)))

    def untrusted_in(self, number: Int32) -> Int32:
        """A bit for each column in the thread's row of this number. An Inf has made its sums NaN."""
        row = self.row + Int64((number & 3) + (number >> 2) * PLACES[4])
        doubt, sums = self._doubt(self.layout.a, row), self._sums(row)
        doubted = [doubt + self._doubt(self.layout.b, self.column + place) > 0 for place in PLACES]
        if triangle := self.spec.triangle:
            within = (is_within(triangle, row, self.column + place) for place in PLACES)
            doubted = list(map(and_, doubted, within))
        bits = Int32(0)
        for bit, loaded in enumerate(list(map(sums.load, PLACES, doubted))):
            is_untrusted = doubted[bit]
            for part in loaded.combined():
                is_large = ptx.compute("abs.f32", Float32, part) >= self.trusted
                is_untrusted = ptx.select(is_large, Boolean(False), is_untrusted)
            bits |= ptx.select(is_untrusted, Int32(1 << bit), 0)
        return bits

    def _sums(self, row: Int64) -> RowOfSums:
        return RowOfSums(self.spec, self.layout, self.scratch, self.entry, row, self.column)

    def multiply(self, untrusted: Int64) -> None:
        """One stage is copied while the other is multiplied."""
        copies = [self._copier(which) for which in range(2)]

        def fill(number: Int32) -> None:
            for copy in copies:
                copy(number * DEPTH, self.shared + (number & 1) * self.stage_bytes)

        def add_stage(sums: list[Sum], number: Int32) -> list[Sum]:
            ptx.asm("cp.async.wait_all;")
            self.piece.sync()  # Nobody reads the other stage any more.
            fill(number + 1)
            stage = self.shared + (number & 1) * self.stage_bytes
            for term in range(DEPTH):
                pairs = product(*(self._read(stage + term * _LINE_BYTES, which) for which in range(2)))
                sums = [_add_product(total, *pair) for total, pair in zip(sums, pairs, strict=True)]
            return sums

        fill(Int32(0))
        zeros = [[Float32(0) for _ in range(self.spec.parts)] for _ in range(len(PLACES) ** 2)]
        sums = iter(enumerate(_sum(add_stage, zeros, Int32(count_of(self.layout.k, DEPTH)))))
        ptx.asm("cp.async.wait_all;")
        for row in PLACES:
            target = self._sums(self.row + row)
            for column, (bit, parts) in zip(PLACES, sums, strict=False):
                target.store_native(column, parts, ((untrusted >> bit) & 1) != 0)

    def _copier(self, which: int) -> Callable[[Int32, Int32], None]:
        """Neighbouring threads copy neighbours: each takes a row's DEPTH terms, or a term of DEPTH rows."""
        side, by_row = self.sides[which], rows_interleave(self.sides[which])
        row, term = (
            ptx.select(by_row, self.thread, self.thread >> 3),
            ptx.select(by_row, Int32(0), self.thread & 7),
        )
        first = self.corner[which] + Int64(row)
        start = self.addresses[which] + self.entry * side.entry_step + first * side.row_step
        step = ptx.select(by_row, side.k_step, side.row_step * 8)
        offset = which * self.spec.parts * _PART_BYTES + term * _LINE_BYTES + row * 4
        shared_step = ptx.select(by_row, Int32(_LINE_BYTES), 4 * 8)
        rows = Int32(count_of(side.rows - first, 8))

        def copy(k: Int32, stage: Int32) -> None:
            terms = Int32(self.layout.k) - k - term
            count = ptx.select((rows > 0) & (terms > 0), ptx.select(by_row, terms, rows), 0)
            source, target = start + Int64(k + term) * side.k_step, stage + offset
            for at in range(DEPTH):
                for part in range(self.spec.parts):  # Beyond the operand it reads nothing, and writes zeros.
                    text = f"cp.async.ca.shared.global [$0+{part * _PART_BYTES}], [$1+{4 * part}], 4, $2;"
                    ptx.asm(text, inputs=[target, source, count <= at])
                source, target = source + step, target + shared_step

        return copy

    def _read(self, line: Int32, which: int) -> list[Sum]:
        """One term of the thread's rows, or of its columns."""
        address = line + which * self.spec.parts * _PART_BYTES + self.inner[which] * 4
        text = "ld.shared.v4.f32 {{$0, $1, $2, $3}}, [$4+{}];"
        parts = [
            [
                value
                for place in PLACES[::4]
                for value in ptx.asm(text.format(part * _PART_BYTES + 4 * place), [Float32] * 4, [address])
            ]
            for part in range(self.spec.parts)
        ]
        if "ab"[which] in self.spec.conjugated:
            parts[1] = [-imag for imag in parts[1]]
        return [list(value) for value in zip(*parts, strict=True)]


def _add_product(total: Sum, x: Sum, y: Sum) -> Sum:
    return [fma(x[0], y[0], total[0])] if len(total) == 1 else add_product(total, Complex(*x), Complex(*y))
