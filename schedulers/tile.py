"""The unit of work that every scheduler hands out.

A scheduler is an immutable object built inside a kernel. `start()` gives a cursor and reads no memory.
`locate(cursor, index)` gives the next cursor and tile number `index`. One whole converged warp calls it,
with a warp-uniform index that never decreases, and the tile is warp-uniform. Tiles number under 2^31.
"""

from typing import NamedTuple

import cutlass
from cutlass import Int32, Uint32

from schedulers.block import DONE, UNOWNED, WHOLE, Block

__all__ = ["DONE", "UNOWNED", "WHOLE", "Block", "Tile", "count_blocks", "cut", "divide", "no_tile"]


class Tile(NamedTuple):
    """What one cluster computes: half-open ranges in elements, absolute along a ragged axis.

    `group` is the batch entry or group, UNOWNED or DONE. The range of terms may be empty.
    """

    group: Int32
    row: Int32
    row_end: Int32
    col: Int32
    col_end: Int32
    k: Int32
    k_end: Int32
    split: Int32


def no_tile() -> Tile:
    return Tile(Int32(DONE), *(Int32(0) for _ in Tile._fields[1:]))


def divide(dividend: Int32, divisor: Int32) -> tuple[Int32, Int32]:
    """Quotient and remainder of non-negative numbers, without the cost of rounding negative ones."""
    quotient = Int32(Uint32(dividend) // Uint32(divisor))
    return quotient, dividend - quotient * divisor


def count_blocks(extent: Int32, size: Int32 | int) -> Int32:
    """Division rounding up. Unsigned, as the sum may pass 2^31."""
    return Int32((Uint32(extent) + Uint32(size - 1)) // Uint32(size))


def cut(begin: Int32 | int, end: Int32, size: Int32 | int, number: Int32) -> tuple[Int32, Int32]:
    """The range of piece `number` when begin..end is cut into pieces of `size`."""
    first = begin + number * size
    return first, first + cutlass.min(Int32(size), end - first)
