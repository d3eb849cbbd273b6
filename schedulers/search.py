"""Finds which of many segments, each with its own number of tiles, holds a tile.

A warp looks at a window of segments, each lane taking a run of consecutive ones. Windows before the tile
cost one reduction each. In the tile's window a prefix sum gives each lane's first tile, and a ballot names
the lane. The window is the cursor, so a search inside it reads no memory.
"""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cutlass
from cutlass import Int32, cute, select_

from schedulers.tile import Tile, no_tile
from schedulers.warp import LANES, scan

RUN = 4  # a window then spans about one wave of one-tile groups, for few registers
WINDOW = RUN * LANES

Marks = tuple[Int32, ...]
"""What a lane remembers of its run: enough to count each segment's tiles."""


class Window(NamedTuple):
    end: Int32
    """The first segment after the window."""
    end_tile: Int32
    """The first tile after the window."""
    lane_tile: Int32
    """The first tile of this lane's run."""
    marks: Marks


class Place(NamedTuple):
    """Where a tile is: its segment, and its number there."""

    segment: Int32
    number: Int32

    def fetch(self, values: Sequence[Int32]) -> Int32:
        """The segment's entry, given each lane's values for its run."""
        slot = self.segment & (RUN - 1)
        value = values[0]
        for other in range(1, RUN):
            value = Int32(select_(slot == other, values[other], value))
        return cute.arch.shuffle_sync(value, (self.segment & (WINDOW - 1)) // RUN)


def before_first_window(marks: int) -> Window:
    return Window(Int32(0), Int32(0), Int32(0), tuple(Int32(0) for _ in range(marks)))


@cute.jit
def search(
    window: Window,
    index: Int32,
    segments: Int32,
    read: cutlass.Constexpr[Callable[[Int32, Marks], Marks]],
    count: cutlass.Constexpr[Callable[[Int32, Marks], Marks]],
    describe: cutlass.Constexpr[Callable[[Place, Marks], Tile]],
) -> tuple[Window, Tile]:
    """Moves the window up to tile `index` and describes that tile, if there is one.

    `read` takes the lane's first segment and the last window's marks, and gives the new marks. `count`
    takes that segment and the marks, and gives the tiles of each segment of the run.
    """
    end, end_tile, lane_tile, marks = window
    lane_segment = cute.arch.lane_idx() * RUN
    if (index >= end_tile) & (end < segments):
        first_tile, tiles = end_tile, Int32(0)
        while (index >= end_tile) & (end < segments):
            marks = read(end + lane_segment, marks)
            tiles = _total(count(end + lane_segment, marks))
            first_tile = end_tile
            end_tile = end_tile + cute.arch.warp_redux_sync(tiles, "add")
            end = end + WINDOW
        lane_tile = first_tile + scan(tiles, operator.add) - tiles
    tile = no_tile()
    if index < end_tile:
        first = end - WINDOW + lane_segment
        tile = describe(_place(index - lane_tile, first, count(first, marks)), marks)
    return Window(end, end_tile, lane_tile, marks), tile


def _total(counts: Marks) -> Int32:
    return sum(counts[1:], counts[0])


def _place(number: Int32, segment: Int32, counts: Marks) -> Place:
    """Every lane walks its own run. The last lane that starts at or before the tile is the right one."""
    owner = cute.arch.popc(cute.arch.vote_ballot_sync(number >= 0)) - 1
    rest = number
    for tiles in counts[:-1]:
        rest = rest - tiles
        number = Int32(select_(rest >= 0, rest, number))
        segment = segment + Int32(rest >= 0)
    return Place(cute.arch.shuffle_sync(segment, owner), cute.arch.shuffle_sync(number, owner))
