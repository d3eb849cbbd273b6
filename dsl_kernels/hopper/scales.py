"""Block scales on their way from global memory to a math thread's registers.

They have a ring of their own, whose slots hold a batch of stages: TMA could not convert them or follow every
layout, and one stage's would be a few bytes from each of many sectors. A *count* numbers the places for
stages around and around that ring. Each tile starts a new batch.
"""

from functools import cache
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
        block.scales.wait_empty(position)
        for start in range(0, len(loads), _IN_FLIGHT):
            some = loads[start : start + _IN_FLIGHT]
            fetched = [self._fetch(tile, number + self.stage, *load) for load in some]
            for (_, side, half, first), bits in zip(some, fetched, strict=True):
                scale, exists = decode(side.dtype, bits, Float32), self.place < side.half - first
                offset = 4 * (side.start + half * side.half + first)
                ptx.asm(f"@$2 st.shared.f32 [$0+{offset}], $1;", inputs=[target, scale, exists])
        arrive(block.scales.full(position.slot), Boolean(True), False)

    def _fetch(self, tile: Tile, stage: Int32, name: str, side: StagedScales, half: int, first: int) -> Any:
        block, operand = self.block, getattr(self.block.layout, name)
        address, steps = block.arguments.scales["ab".index(name)]
        start, end = (tile.row, tile.row_end) if name == "a" else (tile.col, tile.col_end)
        if operand.paired:
            start, end = 2 * start, 2 * end
        offset, size = (
            (first + self.place) * side.span,
            1 if side.dtype == POWER_OF_TWO else ITEMSIZE[side.dtype],
        )
        line = (start + half * block.group(tile).extent(operand.axis) + offset) >> Int32(steps.line_shift)
        term = (tile.k + stage * BLOCK) >> Int32(steps.term_shift)
        address += Int64(tile.group) * steps.batch * size
        for place, step in ((term, steps.term), (line, steps.line)):
            address = ptx.compute("mad.wide.s32", Int64, place, Int32(step * size), address)
        return ptx.load_bits(size, address, (offset < end - start) & (stage < block.count_stages(tile)))


class Promotion:
    """A math thread's scales for one stage. Each is read once, and each product of two is formed once.

    The warpgroup's blocks of 64 rows start `lines` after `first_line`, and each gives a thread `sums` sums.
    """

    def __init__(
        self, block: ThreadBlock, count: Int32, first_line: Any, lines: list[int], sums: int
    ) -> None:
        self.ring, self.count, self.lines, self.sums = block.scales, count, lines, sums
        self.a, self.b = (block.layout.scales.get(name) for name in "ab")
        self.first_line = Int32(first_line)
        self.address = _address(block, count)
        self._row, self._pair = cache(self._read_row), cache(self._read_pair)
        self._product = cache(self._multiply)

    def read(self, line: int, is_last_stage: Boolean) -> None:
        """For each block in turn, while its wgmmas run."""
        position = _position(self.count)
        if line == self.lines[0]:
            self.ring.wait_full(position)
        for row, column in self._keys(line):
            self._row(row)
            self._column(column)
        if line == self.lines[-1]:
            ends_batch = is_last_stage | ((self.count & (BATCH - 1)) == BATCH - 1)
            cute.arch.sync_warp()
            arrive(self.ring.empty(position.slot), ends_batch & (cute.arch.lane_idx() == 0), False)

    def add(self, line: int, sums: list[Any], partial: list[Any]) -> list[Any]:
        return [
            ptx.asm("fma.rn.f32 $0, $1, $2, $0;", inputs=[new, self._product(*key)], tied=[old])[0]
            for old, new, key in zip(sums, partial, self._keys(line), strict=True)
        ]

    def _keys(self, line: int) -> list[tuple[int | None, int | None]]:
        """For each sum, the places of its row's and its column's scale, less the thread's own part."""
        return [
            (
                self.a and (line + at % 4 // 2 * 8) // self.a.span,
                self.b and (at // 4 * 8 + at % 2) // self.b.span,
            )
            for at in range(self.sums)
        ]

    def _read_row(self, key: int | None) -> Any:
        if key is None or self.a is None:
            return None
        own = self.first_line >> (self.a.span.bit_length() - 1)
        if self.a.span == 1:
            thread = cute.arch.thread_idx()[0]
            own += ((thread & 96) >> 1) + ((thread & 31) >> 2)
        text = f"ld.shared.f32 $0, [$1+{4 * (self.a.start + key)}];"
        return ptx.asm(text, [Float32], [self.address + 4 * own])[0]

    def _column(self, key: int | None) -> Any:
        return None if key is None else self._pair(key & -2)[key & 1]

    def _read_pair(self, key: int) -> list[Any]:
        own = 8 * (cute.arch.lane_idx() & 3) if self.b and self.b.span == 1 else 0
        return ptx.asm(f"ld.shared.v2.f32 {{$0, $1}}, [$2+{4 * key}];", [Float32] * 2, [self.address + own])

    def _multiply(self, row: int | None, column: int | None) -> Any:
        if row is None or column is None:
            return self._column(column) if row is None else self._row(row)
        return ptx.asm("mul.rn.f32 $0, $1, $2;", [Float32], [self._row(row), self._column(column)])[0]
