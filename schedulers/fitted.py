"""The scheduler of dense and batched products whose tiles are cut to fit the GPU's waves."""

from dataclasses import dataclass

from cutlass import Int32, cute

from schedulers.raster import raster
from schedulers.split import even_part
from schedulers.tile import WHOLE, Block, Tile, count_blocks, cut, divide, no_tile


@dataclass(frozen=True)
class FittedScheduler:
    """Cuts the columns into `pieces` of equal width, in steps of `block.n`. Reads no memory.

    The first `whole` tiles sum all of k. Each later one is handed out as `splits` parts in a row, so that
    neighbouring clusters get them at the same time.
    """

    block: Block
    m: Int32
    n: Int32
    k: Int32
    batches: Int32
    splits: Int32
    band: Int32
    pieces: Int32
    whole: Int32

    def start(self) -> Int32:
        return Int32(0)

    @cute.jit
    def locate(self, cursor: Int32, index: Int32) -> tuple[Int32, Tile]:
        block, m, n, pieces = self.block, Int32(self.m), Int32(self.n), Int32(self.pieces)
        splits, whole, band = Int32(self.splits), Int32(self.whole), Int32(self.band)
        number, split, k, k_end = Int32(index), Int32(WHOLE), Int32(0), Int32(self.k)
        if (index >= whole) & (splits > 1):
            number, split = divide(index - whole, splits)
            number += whole
            k, k_end = even_part(k, k_end, block.k, split, splits)
        row_blocks, batch, tile = count_blocks(m, block.m), Int32(0), no_tile()
        if number < row_blocks * pieces * self.batches:
            if number >= row_blocks * pieces:
                batch, number = divide(number, row_blocks * pieces)
            row_block, piece = raster(number, row_blocks, pieces, band)
            rows, cols = cut(0, m, block.m, row_block), even_part(Int32(0), n, block.n, piece, pieces)
            tile = Tile(batch, *rows, *cols, k, k_end, split)
        return cursor, tile
