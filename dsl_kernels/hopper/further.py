"""An epilogue's further results, which go out box by box beside `out`. The caller's columns lie along m."""

from typing import Any

import cutlass
from cutlass import Float32, Int32, cute

from dsl_kernels import ptx
from dsl_kernels.epilogue import numbers
from dsl_kernels.hopper.block import ThreadBlock
from dsl_kernels.hopper.boxes import SharedBox, start_of_half
from dsl_kernels.hopper.config import DOT_BYTES, MMA_ROWS
from dsl_kernels.hopper.tma import TensorMap, TmaView
from dsl_kernels.operands import DOT_COLUMNS
from schedulers.tile import Tile


class FurtherResults:
    """One warpgroup's, made before a tile's mainloop. A box has 16 columns, and all of its rows or none.

    A dot is summed over a lane's rows, then its warp's and then the four warps', in one order for any tile.
    The warps' sums pass through shared memory in turns, as the boxes do, and behind the same barrier.
    """

    def __init__(
        self, block: ThreadBlock, tensor_map: TensorMap, box: SharedBox, group: Int32, tile: Tile
    ) -> None:
        self.spec, self.layout = block.spec, block.layout
        self.box, self.arrays = box, block.group(tile)
        self.view = TmaView(block.spec, tensor_map, box.box, "wide_out", self.arrays)
        self.has_dots = "dots" in block.spec.epilogue.written
        self.dots = block.shared + self.layout.dots_start + group * self.layout.dot_room
        self.scales = self.dots + 2 * DOT_BYTES
        self.totals = self.scales + 4 * self.layout.columns
        self.tile = tile
        self.loaded = ("row_scale",) * self.has_dots  # Beside dots, registers have no room to hold it.
        if self.loaded:
            self._stage_scales(tile)
            if not block.config.pingpong:  # There the wait for its turn is a barrier too.
                block.sync_group(group)

    def _stage_scales(self, tile: Tile) -> None:
        """The last tile's were read before its last box's barrier."""
        scales = self.arrays.matrix("row_scale", dict(self.spec.epilogue.terms)["row_scale"])
        # Read afresh, or what follows from it would take registers from tile to tile.
        thread = ptx.asm("mov.u32 $0, %tid.x;", [Int32])[0] & 127
        places = [thread + start for start in range(0, self.layout.columns, 128)]
        read = [
            numbers.fetch(scales.dtype, scales.at(0, tile.col + place), tile.col_end - tile.col > place)
            for place in places
        ]
        for place, bits in zip(places, read, strict=True):
            inputs = [self.scales + place * 4, bits, place < self.layout.columns]
            ptx.asm("@$2 st.shared.b32 [$0], $1;", inputs=inputs)

    def take(self, col: Any) -> dict[Any, Any]:
        """As `StagedTerms.take`, for the terms that are `loaded` here."""
        first = self.scales + (col + (cute.arch.lane_idx() & 3) * 2) * 4
        text, blocks = "ld.shared.v2.b32 {$0, $1}, [$2];", range(0, self.box.columns, 8)
        return {
            (name, 0): [ptx.asm(text, [Int32] * 2, [first + j * 4]) * 2 for j in blocks]
            for name in self.loaded
        }

    def write(self, shared: Int32, turn: Int32, fours: list[list[Any]]) -> list[list[Any]]:
        """Fill the buffers after the one at `shared`, and return the values for that one."""
        out, *halves = ([[each[at] for each in four] for four in fours] for at in range(len(fours[0][0])))
        if self.has_dots:
            self._write_dots(turn, halves.pop())
        if self.spec.epilogue.is_in_pairs("wide_out"):
            self.box.write_pairs(self._buffer(shared, 0), self.spec.out.dtype, *halves)
        else:
            for half, values in enumerate(halves):
                self.box.write(self._buffer(shared, half), self.spec.out.dtype, values)
        return out

    @cute.jit
    def send(
        self, shared: Int32, turn: Int32, block: int, row: Int32, row_end: Int32, col: Int32, col_end: Int32
    ) -> None:
        """After the barrier. Each result has its own warp, as the next barrier waits for the slowest."""
        if row < row_end:  # Past its end, a first half would run into the second.
            if (self.box.warp > 0) & (self.box.warp < len(self.layout.results)):
                self._store(shared, self.box.warp - 1, row, col, col_end)
            if cutlass.const_expr(self.has_dots):
                if self.box.warp == 0:
                    self._add_dots(turn, block, col - self.tile.col)
        if self.box.warp > 0:
            ptx.asm("cp.async.bulk.commit_group;")

    def _buffer(self, shared: Int32, half: Any) -> Int32:
        return shared + (1 + half) * self.layout.buffer_bytes

    def _store(self, shared: Int32, half: Int32, row: Int32, col: Int32, col_end: Int32) -> None:
        start = start_of_half(self.spec.epilogue, "wide_out", half, row, self.arrays.extent("m"))
        self.view.store(self._buffer(shared, half), start, col, col_end)

    def _write_dots(self, turn: Int32, fours: list[list[Any]]) -> None:
        """Eight lanes have the same four columns. Two exchanges each halve the columns that a lane sums."""
        lane = cute.arch.lane_idx()
        sums = [_added(four[across], four[across + 2]) for four in fours for across in (0, 1)]
        for distance in (16, 8):
            is_late, count = (lane & distance) != 0, len(sums) // 2
            sums = [
                _added(ptx.select(is_late, late, early), _from(distance, ptx.select(is_late, early, late)))
                for early, late in zip(sums[:count], sums[count:], strict=True)
            ]
        (total,) = sums
        column = (lane >> 4) * 8 + (lane & 3) * 2 + ((lane >> 3) & 1)
        place = self.dots + turn * DOT_BYTES + column * 16 + self.box.warp * 4
        total = _added(total, _from(4, total))
        ptx.asm("@$2 st.shared.f32 [$0], $1;", inputs=[place, total, (lane & 4) == 0])

    def _add_dots(self, turn: Int32, block: int, col: Int32) -> None:
        lane = cute.arch.lane_idx()
        place = self.dots + turn * DOT_BYTES + (lane & 15) * 16
        parts = ptx.asm("ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];", [Float32] * 4, [place])
        total = _added(_added(*parts[:2]), _added(*parts[2:]))
        target = self.totals + 4 * (block * self.layout.columns + col + lane)
        ptx.asm("@$2 st.shared.f32 [$0], $1;", inputs=[target, total, lane < self.box.columns])

    @cute.jit
    def finish(self, row: Int32, blocks: int) -> None:
        """Dots go out last, as each box's fence would wait for a store to global memory."""
        if cutlass.const_expr(self.has_dots):
            if self.box.warp == 0:
                cute.arch.sync_warp()
                store_dots, width = self._store_dots, self.tile.col_end - self.tile.col
                for col in cutlass.range(cute.arch.lane_idx(), width, 32, unroll=1):
                    store_dots(row, blocks, col)
                cute.arch.sync_warp()

    def _store_dots(self, row: Int32, blocks: int, col: Int32) -> None:
        dots = self.arrays.matrix("dots", "float32")
        first = dots.at(row >> (DOT_COLUMNS.bit_length() - 1), self.tile.col + col)
        for block in range(blocks):
            bits = ptx.load_shared_bits(4, self.totals + 4 * (block * self.layout.columns + col))
            ptx.store_bits(
                4, first + dots.distance(block, 0), bits, self.tile.row_end - row > block * MMA_ROWS
            )


def _added(first: Float32, second: Float32) -> Float32:
    """Never fused with a product, which the compilers would do in some tiles and not in others."""
    return ptx.compute("add.rn.f32", Float32, first, second)


def _from(distance: int, value: Float32) -> Float32:
    return Float32(cute.arch.shuffle_sync_bfly(value, distance))
