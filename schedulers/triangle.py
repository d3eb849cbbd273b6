"""The scheduler of dense and batched products of which one triangle is wanted."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Uint32, cute, select_

from schedulers.split import even_part
from schedulers.stairs import Stairs
from schedulers.tile import Block, Tile, cut, divide, no_tile


@dataclass(frozen=True)
class TriangleScheduler:
    """Hands out only the tiles that meet the triangle, entry by entry. Reads no memory.

    It takes the rows of its `Stairs` in bands. The columns that all of a band's rows have are swept with the
    rows varying fastest, as in `raster`. What the longer rows have besides follows, row by row.
    """

    block: Block
    triangle: str
    m: Int32
    n: Int32
    k: Int32
    batches: Int32
    splits: Int32
    band: Int32

    def start(self) -> Int32:
        return Int32(0)

    @cute.jit
    def locate(self, cursor: Int32, index: Int32) -> tuple[Int32, Tile]:
        stairs = Stairs(self.triangle, self.block, Uint32(self.m), Uint32(self.n), _least)
        tiles, describe, tile = Int32(stairs.tiles), self._describer(stairs), no_tile()
        if index < tiles * self.splits * self.batches:
            tile = describe(*divide(index, tiles))
        return cursor, tile

    def _describer(self, stairs: Stairs) -> Any:
        """A function, since the DSL would carry an object through the branch that calls its method."""

        def describe(part: Int32, number: Int32) -> Tile:
            block, splits = self.block, Int32(self.splits)
            batch, split = divide(part, splits)
            row, col = _place(stairs, Uint32(number), Int32(self.band))
            if self.triangle == "upper":
                row, col = stairs.rows - 1 - row, stairs.columns - 1 - col
            rows = cut(0, Int32(stairs.m), block.m, Int32(row))
            cols = cut(0, Int32(stairs.n), block.n, Int32(col))
            return Tile(
                batch, *rows, *cols, *even_part(Int32(0), Int32(self.k), block.k, split, splits), split
            )

        return describe


def _least(one: Any, other: Any) -> Uint32:
    return _either(Uint32(one) < Uint32(other), one, other)


def _either(condition: Any, if_true: Any, if_false: Any) -> Uint32:
    return Uint32(select_(condition, Uint32(if_true), Uint32(if_false)))


def _place(stairs: Stairs, number: Uint32, band: Int32) -> tuple[Uint32, Uint32]:
    """The row of the stairs that holds a tile, and its place there."""
    width = _least(cutlass.max(cutlass.max(band, -band), Int32(1)), stairs.rows)
    bands = (stairs.rows - 1) // width + 1
    first = _last_up_to(lambda band: stairs.before(band * width), number, bands) * width
    height, common = _least(width, stairs.rows - first), stairs.length(first)
    number = number - stairs.before(first)

    def extra_before(row: Uint32) -> Uint32:
        return stairs.before(first + row) - stairs.before(first) - row * common

    is_common, extra = number < height * common, number - height * common
    row = _last_up_to(extra_before, extra, _either(is_common, 1, height))
    return (
        first + _either(is_common, number % height, row),
        _either(is_common, number // height, common + extra - extra_before(row)),
    )


@cute.jit
def _last_up_to(function: cutlass.Constexpr, value: Uint32, count: Uint32) -> Uint32:
    """By bisection, the last of 0..count - 1 at which a rising function is at most `value`."""
    low, high = Uint32(0), Uint32(count)
    while high - low > 1:
        middle = (low + high) // 2
        is_reached = function(middle) <= value
        low, high = _either(is_reached, middle, low), _either(is_reached, high, middle)
    return low
