"""The scheduler of a list of products, each with its own sizes. A lane's marks are its tile counts."""

from dataclasses import dataclass

from cutlass import Int32, Int64

from schedulers.search import RUN, Marks, Place, Window, before_first_window, search
from schedulers.split import count_tiles, product_tile
from schedulers.tile import Block, Tile
from schedulers.warp import load_or


@dataclass(frozen=True)
class ListScheduler:
    """Hands out tiles product by product.

    `sizes` is the address of a table of int64 with `stride` words a row. Row g starts with the m, n and k
    of product g, each below 2^31.
    """

    block: Block
    groups: Int32
    band: Int32
    sizes: Int64
    stride: int

    def start(self) -> Window:
        return before_first_window(marks=RUN)

    def locate(self, cursor: Window, index: Int32) -> tuple[Window, Tile]:
        return search(cursor, Int32(index), Int32(self.groups), self._read_counts, self._count, self._tile)

    def _size(self, group: Int32, axis: int) -> Int32:
        """The low half of the word, or 0 past the last product."""
        return load_or(self.sizes + (Int64(group) * self.stride + axis) * 8, group < self.groups, Int32(0))

    def _read_counts(self, first: Int32, _previous: Marks) -> Marks:
        shapes = [(self._size(first + slot, 0), self._size(first + slot, 1)) for slot in range(RUN)]
        return tuple(count_tiles(self.block, m, n) for m, n in shapes)

    def _count(self, _first: Int32, counts: Marks) -> Marks:
        return counts

    def _tile(self, place: Place, _counts: Marks) -> Tile:
        m, n, k = (self._size(place.segment, axis) for axis in range(3))
        return product_tile(self.block, *place, m, n, Int32(0), k, Int32(1), Int32(self.band))
