"""Filling a stage with one operand: by TMA, or row by row where rows are gathered."""

from collections.abc import Iterator
from typing import Any, Final

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from dsl_kernels import ptx
from dsl_kernels.arguments import Group
from dsl_kernels.hopper.config import LINE_BYTES, Side
from dsl_kernels.hopper.tma import TmaView
from dsl_kernels.spec import GemmSpec
from schedulers.tile import Tile, count_blocks

GATHER_WARPS: Final = 2
_BATCH: Final = 16
_TURN: Final = GATHER_WARPS * _BATCH


class TmaOperand:
    """This block's share of an operand's tile, which it multicasts to the blocks in `peer_mask`."""

    def __init__(
        self, side: Side, views: list[TmaView], group: Group, tile: Tile, peer: Int32, peer_mask: Any
    ) -> None:
        self.side = side
        self.view, self.bytes = views[0], side.bytes
        first, self.end = (tile.row, tile.row_end) if side.axis == "m" else (tile.col, tile.col_end)
        first = first * 2 if side.paired else first
        self.starts = [first, first + group.extent(side.axis)] if side.halves > 1 else [first]
        self.k_end = tile.k_end
        self.share = peer * self.view.box.outer
        self.peer_mask = peer_mask if side.peers > 1 else None

    def load(self, shared: Int32, k: Int32, barrier: Int32) -> None:
        for offset, inner, outer in self._corners(k):
            end = self.end if self.side.k_major else self.k_end
            self.view.load(shared + offset * self.side.line, inner, outer, end, barrier, self.peer_mask)

    def prefetch(self, k: Int32) -> None:
        for _, inner, outer in self._corners(k):
            self.view.prefetch(inner, outer)

    def _corners(self, k: Int32) -> Iterator[tuple[Int32, Int32, Int32]]:
        """For each box: its first line in the stage, and its inner and outer position in the array."""
        side, half_extent = self.side, self.side.extent // self.side.halves
        for half, start in enumerate(self.starts):
            line = self.share + half * half_extent
            if side.k_major:
                yield line, k >> (side.packing - 1), start + self.share
                continue
            for offset in range(0, half_extent, side.depth):
                yield line + offset, start + offset, k + self.share


class OperandWithParts:
    """4-bit weights, with their scales and any zero points. `views` has each one's place in a stage."""

    def __init__(self, values: TmaOperand, views: list[tuple[int, TmaView]], group_shift: Int32) -> None:
        self.values, self.side, self.group_shift = values, values.side, group_shift
        self.boxes = [
            (offset + half * view.box.room, view, row)
            for offset, view in views
            for half, row in enumerate(values.starts)
        ]
        self.bytes = values.bytes + sum(view.box.bytes for _, view, _ in self.boxes)

    def load(self, shared: Int32, k: Int32, barrier: Int32) -> None:
        self.values.load(shared, k, barrier)
        for offset, view, row in self.boxes:
            view.load(shared + offset, row, k >> self.group_shift, row, barrier, None)

    def prefetch(self, k: Int32) -> None:
        self.values.prefetch(k)
        for _, view, row in self.boxes:
            view.prefetch(row, k >> self.group_shift)


class NarrowedOperand:
    """Like `TmaOperand`, for a b of which only the tile's own columns are loaded."""

    def __init__(
        self, side: Side, views: list[TmaView], group: Group, tile: Tile, peer: Int32, peer_mask: Any
    ) -> None:
        self.side, self.views = side, views
        steps = count_blocks(tile.col_end - tile.col, side.step)
        share = count_blocks(steps, side.peers)
        self.bytes = steps * (side.step * LINE_BYTES)
        self.first = peer * share * side.step
        self.lines = cutlass.max(cutlass.min(steps - peer * share, share), 0) * side.step
        self.col = tile.col
        self.peer_mask = peer_mask if side.peers > 1 else None

    def load(self, shared: Int32, k: Int32, barrier: Int32) -> None:
        def load_box(view: TmaView, line: Int32) -> None:
            view.load(shared + line * LINE_BYTES, k, self.col + line, self.col, barrier, self.peer_mask)

        self._for_each_box(load_box)

    def prefetch(self, k: Int32) -> None:
        self._for_each_box(lambda view, line: view.prefetch(k, self.col + line))

    @cute.jit
    def _for_each_box(self, move: cutlass.Constexpr) -> None:
        """The share's length is a sum of the boxes', the largest first."""
        for place in cutlass.range_constexpr(len(self.views)):
            size = self.views[place].box.outer
            if (self.lines & size) != 0:
                move(self.views[place], self.first + (self.lines & -2 * size))


class GatheredOperand:
    """Rows named by an index, which Hopper's TMA cannot follow. They must be whole multiples of 16 bytes.

    Eight lanes copy a line by cp.async, and the warps take batches of 16 lines in turn. Lines past the
    tile's end hold row 0 or stale data, which only reaches results that are not stored.
    """

    def __init__(self, spec: GemmSpec, side: Side, group: Group, tile: Tile, warp: Int32) -> None:
        self.side = side
        lane = cute.arch.lane_idx()
        matrix = group.matrix("b", spec.b.dtype)
        self.stride = Int32(matrix.col * side.itemsize)
        self.piece, self.lane_line = lane & 7, lane >> 3
        self.address = matrix.address + Int64(self.piece * 16)
        self.k_end = tile.k_end - self.piece * (16 // side.itemsize)

        self.first_line = warp * _BATCH
        self.lines_left = tile.col_end - tile.col - self.first_line
        # One register holds the sources of two batches.
        line = (lane >> 4) * _TURN + (lane & (_BATCH - 1))
        index = group.arguments.addresses.index + Int64(tile.col + self.first_line + line) * 4
        self.sources = [
            ptx.load_bits(4, index + 4 * start, self.lines_left - line > start)
            for start in range(0, side.extent, 2 * _TURN)
        ]

    def load(self, shared: Int32, k: Int32, barrier: Int32, panel_bytes: Int32) -> None:
        """Every lane arrives on the barrier once its copies have landed."""
        for panel in range(self.side.panels):
            self._copy_panel(shared + panel * panel_bytes, k + panel * self.side.depth)
        _arrive_when_copied(barrier)

    @cute.jit
    def _copy_panel(self, shared: Int32, k: Int32) -> None:
        address = self.address + Int64(k) * self.side.itemsize
        # The swizzle repeats every eight lines.
        target = (
            shared + (self.first_line + self.lane_line) * LINE_BYTES + ((self.piece ^ self.lane_line) << 4)
        )
        for start in cutlass.range_constexpr(0, self.side.extent, _TURN):
            if self.lines_left > start:
                self._copy_batch(start, address, target, k >= self.k_end)

    def _copy_batch(self, start: int, address: Int64, target: Int32, zeros: Boolean) -> None:
        register, batch = divmod(start // _TURN, 2)
        for line in range(0, _BATCH, 4):
            source = Int32(
                cute.arch.shuffle_sync(self.sources[register], self.lane_line + batch * _BATCH + line)
            )
            place = (target ^ (line % 8 * 16)) + (start + line) * LINE_BYTES
            origin = ptx.compute("mad.wide.u32", Int64, source, self.stride, address)
            _copy(place, origin, zeros)


class GatheredTerms:
    """Like `GatheredOperand`, where the index names the terms of a ragged sum, so each stage has other rows.

    Each warp takes 32 of a stage's terms, and a lane holds the source of one. Past the sum's end are zeros.
    """

    def __init__(self, spec: GemmSpec, side: Side, group: Group, tile: Tile, warp: Int32) -> None:
        self.side = side
        self.lane = cute.arch.lane_idx()
        matrix = group.matrix("b", spec.b.dtype)
        self.stride = Int32(matrix.row * side.itemsize)
        self.piece, self.lane_line = self.lane & 7, self.lane >> 3
        col = self.piece * (16 // side.itemsize)
        self.address = matrix.address + Int64(tile.col + col) * side.itemsize
        self.cols_left = tile.col_end - tile.col - col
        self.first_line = warp * (side.depth // GATHER_WARPS)
        self.k_end = tile.k_end - self.first_line
        self.index = group.arguments.addresses.index

    def sources_at(self, k: Int32) -> Int32:
        """Read a stage early, to hide the wait."""
        address = self.index + (Int64(k) + Int64(self.first_line + self.lane)) * 4
        return ptx.load_bits(4, address, self.k_end - k > self.lane)

    def load(self, shared: Int32, k: Int32, barrier: Int32, sources: Int32) -> None:
        depth, lines_left = self.side.depth, self.k_end - k - self.lane_line
        target = (
            shared + (self.first_line + self.lane_line) * LINE_BYTES + ((self.piece ^ self.lane_line) << 4)
        )
        for line in range(0, depth // GATHER_WARPS, 4):
            source = Int32(cute.arch.shuffle_sync(sources, self.lane_line + line))
            origin = ptx.compute("mad.wide.u32", Int64, source, self.stride, self.address)
            for col in range(0, self.side.extent, depth):
                place = (target ^ (line % 8 * 16)) + (col + line) * LINE_BYTES
                zeros = (lines_left <= line) | (self.cols_left <= col)
                _copy(place, origin + col * self.side.itemsize, zeros)
        _arrive_when_copied(barrier)


def _copy(place: Int32, origin: Int64, zeros: Boolean) -> None:
    ptx.asm("cp.async.cg.shared.global [$0], [$1], 16, $2;", inputs=[place, origin, zeros])


def _arrive_when_copied(barrier: Int32) -> None:
    ptx.asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", inputs=[barrier])
