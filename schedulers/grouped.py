"""The scheduler of products with one ragged axis, whose boundaries are on the device.

The axis falls into `groups + 2` segments: what lies before the first group, each group, and what is left.
A lane's marks are the edges of its run of segments.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute, select_

from schedulers.raster import raster
from schedulers.search import RUN, WINDOW, Marks, Place, Window, before_first_window, search
from schedulers.split import count_tiles, product_tile
from schedulers.tile import UNOWNED, Block, Tile, count_blocks, cut
from schedulers.warp import LANES, from_lane_below, load_or, prefetch, scan


class Boundaries(NamedTuple):
    """An array of group boundaries on the GPU. They act as their running maximum, clipped to the axis."""

    address: Int64
    wide: bool
    """Whether they are int64 and not int32. A Python constant."""
    has_start: Int32
    """1 for G + 1 offsets, 0 for G ends."""


@dataclass(frozen=True)
class GroupedScheduler:
    """Hands out tiles group by group. No tile spans two groups.

    `ragged` is "m", "n" or "k", and that extent is the length of the whole axis. Only ragged sums are
    split. A `balance` other than 0, which must divide the block, cuts a group's ragged rows or columns
    into equal tiles, rounded up to that multiple, in place of full tiles and a remainder.
    """

    block: Block
    ragged: str
    m: Int32
    n: Int32
    k: Int32
    groups: Int32
    splits: Int32
    band: Int32
    boundaries: Boundaries
    balance: int = 0

    def start(self) -> Window:
        return before_first_window(marks=RUN + 1)

    def locate(self, cursor: Window, index: Int32) -> tuple[Window, Tile]:
        describe = self._sum_tile if self.ragged == "k" else self._strip_tile
        return search(cursor, Int32(index), Int32(self.groups) + 2, self._read_edges, self._count, describe)

    def _read_edges(self, first: Int32, previous: Marks) -> Marks:
        ends = list(accumulate((self._segment_end(first + slot) for slot in range(RUN)), cutlass.max))
        prefetch(*self._boundary(first + WINDOW + RUN - 1))
        floor = cute.arch.shuffle_sync(previous[-1], LANES - 1)
        begin = _highest_below(cutlass.max(ends[-1], floor), floor)
        return (begin, *(cutlass.max(end, begin) for end in ends))

    def _boundary(self, segment: Int32) -> tuple[Int64, cutlass.Boolean]:
        """The address of a segment's end, and whether one is stored."""
        address, wide, has_start = self.boundaries
        entry = segment - 1 + has_start
        return address + Int64(entry) * (8 if wide else 4), (entry >= 0) & (segment <= self.groups)

    def _segment_end(self, segment: Int32) -> Int32:
        kind = Int64 if self.boundaries.wide else Int32
        length = kind(getattr(self, self.ragged))
        end = load_or(*self._boundary(segment), kind(select_(segment == 0, kind(0), length)))
        return Int32(cutlass.max(cutlass.min(end, length), kind(0)))

    def _is_group(self, segment: Int32) -> cutlass.Boolean:
        return (segment > 0) & (segment <= self.groups)

    def _count(self, first: Int32, edges: Marks) -> Marks:
        block, m, n = self.block, Int32(self.m), Int32(self.n)
        if self.ragged == "k":
            tiles = count_tiles(block, m, n) * self.splits
            return tuple(Int32(select_(self._is_group(first + slot), tiles, Int32(0))) for slot in range(RUN))
        if self.ragged == "m":
            return tuple(count_tiles(block, end - begin, n) for begin, end in pairwise(edges))
        return tuple(count_tiles(block, m, end - begin) for begin, end in pairwise(edges))

    def _sum_tile(self, place: Place, edges: Marks) -> Tile:
        begin, end = place.fetch(edges[:-1]), place.fetch(edges[1:])
        m, n, splits, band = map(Int32, (self.m, self.n, self.splits, self.band))
        return product_tile(self.block, place.segment - 1, place.number, m, n, begin, end, splits, band)

    def _strip_tile(self, place: Place, edges: Marks) -> Tile:
        own = place.fetch(edges[:-1]), place.fetch(edges[1:])
        rows = own if self.ragged == "m" else (Int32(0), Int32(self.m))
        cols = own if self.ragged == "n" else (Int32(0), Int32(self.n))
        row_blocks, height = self._pieces("m", rows[1] - rows[0])
        col_blocks, width = self._pieces("n", cols[1] - cols[0])
        row_block, col_block = raster(place.number, row_blocks, col_blocks, self.band)
        owned = self._is_group(place.segment)
        return Tile(
            Int32(select_(owned, place.segment - 1, Int32(UNOWNED))),
            *cut(*rows, height, row_block),
            *cut(*cols, width, col_block),
            Int32(0),
            Int32(select_(owned, Int32(self.k), Int32(0))),
            Int32(0),
        )

    def _pieces(self, axis: str, extent: Int32) -> tuple[Int32, Int32 | int]:
        """How many tiles cover an extent, and their size."""
        size = getattr(self.block, axis)
        pieces = count_blocks(extent, size)
        if self.balance and axis == self.ragged:
            size = count_blocks(count_blocks(extent, pieces), self.balance) * self.balance
        return pieces, size


@cute.jit
def _highest_below(value: Int32, floor: Int32) -> Int32:
    """The maximum over the lanes below, or `floor` in lane 0. Sorted values need no scan."""
    highest = from_lane_below(value, floor)
    if cute.arch.vote_any_sync(highest > value):
        highest = scan(highest, cutlass.max)
    return highest
