"""Block scales on their way from global memory to a math thread's registers.

They have a ring of their own, whose slots hold a batch of stages: TMA could not convert them or follow every
layout, and one stage's would be a few bytes from each of many sectors. A *count* numbers the places for
stages around and around that ring. Each tile starts a new batch.
"""

from collections.abc import Callable
from functools import cache
from itertools import chain
from typing import Any, Final

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from dsl_kernels import ptx
from dsl_kernels.elements import ITEMSIZE
from dsl_kernels.hopper.block import ThreadBlock
from dsl_kernels.hopper.operands import GATHER_WARPS
from dsl_kernels.hopper.pipeline import Position, arrive, first_position
from dsl_kernels.hopper.scaling import BATCH, BATCHES, BLOCK, StagedScales
from dsl_kernels.quantized.device import decode
from dsl_kernels.quantized.formats import POWER_OF_TWO
from schedulers.tile import DONE, Tile

_AT_ONCE: Final = 32 * GATHER_WARPS // BATCH  # The scales of a stage that one load by every lane brings.
_IN_FLIGHT: Final = 10  # A lane's loads, as far as its few registers go.
_ALL: Final = slice(None)


def count_after(block: ThreadBlock, count: Int32, tile: Tile) -> Int32:
    return (count + block.count_stages(tile) + (BATCH - 1)) & (2 * BATCHES - 1) * BATCH


def _position(count: Int32) -> Position:
    batch = count >> (BATCH.bit_length() - 1)
    return Position(batch & (BATCHES - 1), (batch >> (BATCHES.bit_length() - 1)) & 1)


def _address(block: ThreadBlock, count: Int32) -> Int32:
    return block.scales.end + (count & (BATCHES * BATCH - 1)) * block.layout.scales_pitch


class ScaleWarp:
    """Neighbouring lanes take a line's scales for the stages of a batch. None outside the tile is read."""

    def __init__(self, block: ThreadBlock, warp: Int32) -> None:
        self.block = block
        thread = 32 * warp + cute.arch.lane_idx()
        self.stage, self.place = thread & (BATCH - 1), thread >> (BATCH.bit_length() - 1)

    @cute.jit
    def run(self) -> None:
        count = Int32(0)
        in_queue, tile = self.block.take_tile(first_position())
        ptx.wait_for_earlier_kernels()
        while tile.group != DONE:
            for number in cutlass.range(0, self.block.count_stages(tile), BATCH, unroll=1):
                self._fill(tile, number, count + number)
            count = count_after(self.block, count, tile)
            in_queue, tile = self.block.take_tile(in_queue)

    def _fill(self, tile: Tile, number: Int32, count: Int32) -> None:
        block, position = self.block, _position(count)
        target = _address(block, count + self.stage) + 4 * self.place
        loads = [
            (name, side, half, first)
            for name, side in block.layout.scales.items()
            for half in range(side.halves)
            for first in range(0, side.half, _AT_ONCE)
        ]
        block.scales.wait_empty(position, is_long=True)
        for start in range(0, len(loads), _IN_FLIGHT):
            some = loads[start : start + _IN_FLIGHT]
            fetched = [self._fetch(tile, number + self.stage, *load) for load in some]
            for (_, side, half, first), bits in zip(some, fetched, strict=True):
                scale, left = decode(side.dtype, bits, Float32), side.half - first
                exists = Boolean(left >= _AT_ONCE or self.place < left)
                offset = 4 * (side.start + half * side.half + first)
                ptx.asm(f"@$2 st.shared.f32 [$0+{offset}], $1;", inputs=[target, scale, exists])
        arrive(block.scales.full(position.slot), Boolean(True), False)

    def _fetch(self, tile: Tile, stage: Int32, name: str, side: StagedScales, half: int, first: int) -> Any:
        """Past the tile's ends it repeats the last scale, as that takes fewer instructions than a test."""
        block, operand = self.block, getattr(self.block.layout, name)
        address, steps = block.arguments.scales["ab".index(name)]
        start, end = (tile.row, tile.row_end) if name == "a" else (tile.col, tile.col_end)
        if operand.paired:
            start, end = 2 * start, 2 * end
        size = 1 if side.dtype == POWER_OF_TWO else ITEMSIZE[side.dtype]
        origin = half * block.group(tile).extent(operand.axis)
        own, last = origin + start + self.place * side.span, origin + end - 1
        line = ptx.compute("min.u32", Int32, own + first * side.span, last) >> Int32(steps.line_shift)
        term = (tile.k + cutlass.min(stage, block.count_stages(tile) - 1) * BLOCK) >> Int32(steps.term_shift)
        address += Int64(tile.group) * steps.batch * size
        for place, step in ((term, steps.term), (line, steps.line)):
            address = ptx.compute("mad.wide.s32", Int64, place, Int32(step * size), address)
        return ptx.asm(f"@$2 ld.global.u{8 * size} $0, [$1];", [Int32], [address, start < end])[0]


class Promotion:
    """How a math thread adds a stage's sums to its own: times their scales, if there are any.

    The warpgroup's blocks of 64 rows start `lines` after `first_line`, and each gives a thread `sums` sums.
    In a folded tile, its columns start at `first_column`.
    """

    def __init__(
        self, block: ThreadBlock, first_line: Any, lines: list[int], sums: int, first_column: Any = None
    ) -> None:
        self.block, self.first_line = block, Int32(first_line)
        self.a, self.b = a, b = [block.layout.scales.get(name) for name in "ab"]
        # For each sum, the places of its row's and its column's scale, less the thread's own part.
        self.places = {
            line: [
                (a and (line + at % 4 // 2 * 8) // a.span, b and (at // 4 * 8 + at % 2) // b.span)
                for at in range(sums)
            ]
            for line in lines
        }
        rows, columns = zip(*chain(*self.places.values()), strict=True)
        self.rows = sorted(set(rows)) if a else []
        # The columns' scales in one load. A fold may start at an odd one of those that are coarse.
        self.together = 1 if b and b.span > 1 and first_column is not None else 2
        self.loads = sorted({column & -self.together for column in columns}) if b else []
        self.own_row = self._own_row(a) if a else None
        self.own_column = 8 * (cute.arch.lane_idx() & 3) if b and b.span == 1 else 0
        if b and first_column is not None:
            self.own_column += 4 * (first_column >> (b.span.bit_length() - 1))

    def barriers(self, count: Int32) -> list[tuple[Int32, Int32]]:
        """Those to wait for before `read`, with their parities."""
        position = _position(count)
        return [(self.block.scales.full(position.slot), position.lap)] if self.a or self.b else []

    def read(self, count: Int32) -> list[Any]:
        """The thread's scales for a stage."""
        first = _address(self.block, count)
        rows = [
            ptx.asm(f"ld.shared.f32 $0, [$1+{4 * place}];", [Float32], [first + self.own_row])
            for place in self.rows
        ]
        load = "ld.shared.v2.f32 {$0, $1}, [$2" if self.together > 1 else "ld.shared.f32 $0, [$1"
        columns = [
            ptx.asm(f"{load}+{4 * place}];", [Float32] * self.together, [first + self.own_column])
            for place in self.loads
        ]
        return list(chain(*rows, *columns))

    def release(self, count: Int32, is_last_stage: Boolean) -> None:
        if self.a or self.b:
            ends_batch = is_last_stage | ((count & (BATCH - 1)) == BATCH - 1)
            empty = self.block.scales.empty(_position(count).slot)
            cute.arch.sync_warp()
            arrive(empty, ends_batch & (cute.arch.lane_idx() == 0), False)

    def factors(self, scales: list[Any]) -> Callable[..., Any]:
        """From a sum's places to its factor. Each is formed once."""
        rows = dict(zip(self.rows, scales, strict=False))
        places = (place + at for place in self.loads for at in range(self.together))
        columns = dict(zip(places, scales[len(rows) :], strict=True))

        @cache
        def factor(row: int | None, column: int | None) -> Any:
            both = [side[place] for side, place in ((rows, row), (columns, column)) if place is not None]
            return (
                ptx.asm("mul.rn.f32 $0, $1, $2;", [Float32], both)[0] if both[1:] else next(iter(both), None)
            )

        return factor

    def prepare(self, line: int, factor: Callable[..., Any], part: slice = _ALL) -> None:
        """Form the factors for a part of a block while its wgmmas run, unless each sum has its own."""
        if not all(side and side.span == 1 for side in (self.a, self.b)):
            for places in self.places[line][part]:
                factor(*places)

    def add(
        self, line: int, factor: Callable[..., Any], sums: list[Any], partial: list[Any], part: slice = _ALL
    ) -> list[Any]:
        """Not pure: moved below the next wgmma, these would need registers for two partial sums."""
        if not (self.a or self.b):
            pairs = zip(sums, partial, strict=True)
            return [ptx.asm("add.f32 $0, $0, $1;", inputs=[new], tied=[old])[0] for old, new in pairs]
        return [
            ptx.asm("fma.rn.f32 $0, $1, $2, $0;", inputs=[new, factor(*places)], tied=[old])[0]
            for old, new, places in zip(sums, partial, self.places[line][part], strict=True)
        ]

    def _own_row(self, a: StagedScales) -> Int32:
        """In bytes. Through a shuffle, or ptxas derives it from a special register again for every stage."""
        thread, own = cute.arch.thread_idx()[0], a.start + (self.first_line >> (a.span.bit_length() - 1))
        if a.span == 1:
            own += ((thread & 96) >> 1) + ((thread & 31) >> 2)
        return Int32(cute.arch.shuffle_sync(4 * own, thread & 31))
