"""Split-K: several clusters share one block of the result, each summing a run of the terms."""

import cutlass
from cutlass import Int32, Uint32, cute

from schedulers.raster import raster
from schedulers.tile import Block, Tile, count_blocks, cut, divide


def even_part(begin: Int32, end: Int32, step: int, split: Int32, splits: Int32) -> tuple[Int32, Int32]:
    """One part of the range begin..end: whole steps, the first parts taking the odd ones."""
    each, odd = divide(count_blocks(end - begin, step), splits)

    def edge(number: Int32) -> Int32:
        terms = Uint32(number * each + cutlass.min(number, odd)) * Uint32(step)  # may pass 2^31
        return begin + Int32(cutlass.min(terms, Uint32(end - begin)))

    return edge(split), edge(split + 1)


def count_tiles(block: Block, m: Int32, n: Int32) -> Int32:
    return count_blocks(m, block.m) * count_blocks(n, block.n)


@cute.jit
def product_tile(
    block: cutlass.Constexpr[Block],
    group: Int32,
    number: Int32,
    m: Int32,
    n: Int32,
    k: Int32,
    k_end: Int32,
    splits: Int32,
    band: Int32,
) -> Tile:
    """Tile `number` of an m x n product over the terms k..k_end. The split varies slowest."""
    split = Int32(0)
    if splits > 1:
        split, number = divide(number, count_tiles(block, m, n))
        k, k_end = even_part(k, k_end, block.k, split, splits)
    row_block, col_block = raster(number, count_blocks(m, block.m), count_blocks(n, block.n), band)
    return Tile(group, *cut(0, m, block.m, row_block), *cut(0, n, block.n, col_block), k, k_end, split)
