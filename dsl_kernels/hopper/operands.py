"""Filling a stage with one operand: by TMA, or row by row where rows are gathered."""

from typing import Any, Final

import cutlass
from cutlass import Int32, Int64, cute

from dsl_kernels import ptx
from dsl_kernels.arguments import Group
from dsl_kernels.hopper.config import LINE_BYTES, Side
from dsl_kernels.hopper.tma import TmaView
from dsl_kernels.spec import GemmSpec
from schedulers.tile import Tile

GATHER_WARPS: Final = 2


def _span(side: Side, tile: Tile) -> tuple[Int32, Int32]:
    return (tile.row, tile.row_end) if side.axis == "m" else (tile.col, tile.col_end)


class TmaOperand:
    """This block's share of an operand's tile, which it multicasts to the blocks in `peer_mask`."""

    def __init__(
        self, side: Side, view: TmaView, group: Group, tile: Tile, peer: Int32, peer_mask: Any
    ) -> None:
        self.side = side
        self.view = view
        first, self.end = _span(side, tile)
        self.starts = [first, first + group.extent(side.axis)] if side.halves > 1 else [first]
        self.k_end = tile.k_end
        self.share = peer * side.box.outer
        self.peer_mask = peer_mask if side.peers > 1 else None

    def load(self, shared: Int32, k: Int32, barrier: Int32) -> None:
        side, half_extent = self.side, self.side.extent // self.side.halves
        for half, start in enumerate(self.starts):
            target = shared + (self.share + half * half_extent) * LINE_BYTES
            if side.k_major:
                self.view.load(target, k, start + self.share, self.end, barrier, self.peer_mask)
                continue
            for offset in range(0, half_extent, side.depth):
                corner = (start + offset, k + self.share)
                self.view.load(target + offset * LINE_BYTES, *corner, self.k_end, barrier, self.peer_mask)


class GatheredOperand:
    """Rows named by an index, which Hopper's TMA cannot follow. Eight lanes copy a line by cp.async.

    Lines past the tile's end keep stale data, which only reaches results that are not stored.
    """

    def __init__(self, spec: GemmSpec, side: Side, group: Group, tile: Tile, warp: Int32) -> None:
        self.side = side
        lane = cute.arch.lane_idx()
        matrix = group.matrix("a" if side.axis == "m" else "b", spec.a.dtype)
        self.stride = Int32((matrix.row if side.axis == "m" else matrix.col) * side.itemsize)
        self.piece, self.lane_row = lane & 7, lane >> 3
        self.address = matrix.address + Int64(self.piece * 16)
        self.k_end = tile.k_end

        self.rows = side.extent // GATHER_WARPS
        self.first_line = warp * self.rows
        first, end = _span(side, tile)
        self.rows_left = end - first - self.first_line
        index = group.arguments.index + Int64(first + self.first_line + lane) * 4
        self.sources = [
            ptx.load_bits(4, index + 4 * row, self.rows_left - lane > row) for row in range(0, self.rows, 32)
        ]

    def load(self, shared: Int32, k: Int32, barrier: Int32) -> None:
        """Every lane arrives on the barrier once its copies have landed."""
        size = self.side.itemsize
        terms_left = cutlass.min(self.k_end - k, self.side.depth)
        valid_bytes = cutlass.max(cutlass.min(terms_left * size - self.piece * 16, 16), 0)
        address = self.address + Int64(k) * size
        targets = []
        for row in (0, 4):  # The swizzle repeats every eight lines.
            line = self.first_line + self.lane_row + row
            targets.append(shared + line * LINE_BYTES + ((self.piece ^ (line & 7)) << 4))
        for row in range(0, self.rows, 4):
            source = Int32(cute.arch.shuffle_sync(self.sources[row // 32], self.lane_row + row % 32))
            ptx.asm(
                "@$3 cp.async.cg.shared.global [$0], [$1], 16, $2;",
                inputs=[
                    targets[row // 4 % 2] + row // 8 * 8 * LINE_BYTES,
                    ptx.compute("mad.wide.u32", Int64, source, self.stride, address),
                    valid_bytes,
                    self.rows_left - self.lane_row > row,
                ],
            )
        ptx.asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", inputs=[barrier])
