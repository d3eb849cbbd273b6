"""The scheduler of ragged rows or columns whose groups' sizes are on the device, in place of boundaries.

A prefix sum turns a window's sizes into the edges that the groups would have if they lay end to end.
"""

from dataclasses import dataclass
from itertools import accumulate

import cutlass
from cutlass import Int32, Int64, cute

from schedulers.grouped import GroupedScheduler
from schedulers.search import RUN, Marks, Place
from schedulers.tile import Tile, divide
from schedulers.warp import LANES, from_lane_below, load_or, scan


@dataclass(frozen=True)
class SizedScheduler(GroupedScheduler):
    """`boundaries` holds a size for each group, and has no start. What no group owns gets no tile.

    If `is_padded`, each group starts its own equal share of the axis. Sizes are clipped to what fits.
    """

    is_padded: bool = False

    def _room(self) -> Int32:
        length = Int32(getattr(self, self.ragged))
        return divide(length, Int32(self.groups))[0] if self.is_padded else length

    def _read_edges(self, first: Int32, previous: Marks) -> Marks:
        length, room = Int32(getattr(self, self.ragged)), self._room()
        kind = Int64 if self.boundaries.wide else Int32

        def add(one: Int32, other: Int32) -> Int32:
            return one + cutlass.min(other, length - one)

        sizes = [load_or(*self._boundary(first + slot), kind(0)) for slot in range(RUN)]
        ends = list(accumulate((Int32(cutlass.max(cutlass.min(x, kind(room)), kind(0))) for x in sizes), add))
        floor = cute.arch.shuffle_sync(previous[-1], LANES - 1)
        begin = add(floor, from_lane_below(scan(ends[-1], add), Int32(0)))
        return (begin, *(add(begin, end) for end in ends))

    def _strip_tile(self, place: Place, edges: Marks) -> Tile:
        tile = super()._strip_tile(place, edges)
        if not self.is_padded:
            return tile
        shift = tile.group * self._room() - place.fetch(edges[:-1])
        if self.ragged == "m":
            return tile._replace(row=tile.row + shift, row_end=tile.row_end + shift)
        return tile._replace(col=tile.col + shift, col_end=tile.col_end + shift)
