"""The scheduler of dense and batched products."""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Int32, cute

from schedulers.split import count_tiles, product_tile
from schedulers.tile import Block, Tile, divide, no_tile


class Entry(NamedTuple):
    """The batch entry last visited and its first tile's index. Staying inside it saves a division."""

    batch: Int32
    first: Int32


@dataclass(frozen=True)
class PersistentScheduler:
    """Hands out the tiles of `batches` products of one shape, entry by entry. Reads no memory."""

    block: Block
    m: Int32
    n: Int32
    k: Int32
    batches: Int32
    splits: Int32
    band: Int32

    def start(self) -> Entry:
        return Entry(Int32(0), Int32(0))

    @cute.jit
    def locate(self, cursor: Entry, index: Int32) -> tuple[Entry, Tile]:
        block, m, n, k = self.block, Int32(self.m), Int32(self.n), Int32(self.k)
        splits, band = Int32(self.splits), Int32(self.band)
        per_entry = count_tiles(block, m, n) * splits
        batch, number = cursor.batch, index - cursor.first
        tile = no_tile()
        if index < per_entry * self.batches:
            if number >= per_entry:
                batch, number = divide(index, per_entry)
            tile = product_tile(block, batch, number, m, n, Int32(0), k, splits, band)
        return Entry(batch, index - number), tile
