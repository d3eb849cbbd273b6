"""The schedulers in plain Python: each yields its tiles in order of index. Does not import the DSL.

They are written as nested loops, not as searches, so that they state what the device code must find.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from schedulers.block import UNOWNED, WHOLE, Block

Range = tuple[int, int]


class Tile(NamedTuple):
    group: int
    row: int
    row_end: int
    col: int
    col_end: int
    k: int
    k_end: int
    split: int


def raster(row_blocks: int, col_blocks: int, band: int) -> Iterator[tuple[int, int]]:
    if band < 0:
        yield from ((row, col) for col, row in raster(col_blocks, row_blocks, -band))
        return
    width = max(band, 1)
    for number, first in enumerate(range(0, row_blocks, width)):
        for col in range(col_blocks)[:: -1 if number % 2 else 1]:
            for row in range(first, min(first + width, row_blocks)):
                yield row, col


def even_parts(begin: int, end: int, step: int, splits: int) -> list[Range]:
    each, odd = divmod(_count_blocks(end - begin, step), splits)
    lengths = ((each + (split < odd)) * step for split in range(splits))
    return list(pairwise(min(edge, end) for edge in accumulate(lengths, initial=begin)))


def group_ranges(boundaries: Iterable[int], length: int, has_start: bool) -> list[Range]:
    """What each group owns, whatever the boundaries hold."""
    edges = [min(max(boundary, 0), length) for boundary in boundaries]
    return list(pairwise(accumulate(edges if has_start else [0, *edges], max)))


def persistent(block: Block, m: int, n: int, k: int, batches: int, splits: int, band: int) -> Iterator[Tile]:
    for batch in range(batches):
        yield from _product(block, batch, m, n, (0, k), splits, band)


def fitted(
    block: Block, m: int, n: int, k: int, batches: int, splits: int, band: int, pieces: int, whole: int
) -> Iterator[Tile]:
    rows, cols = _pieces(0, m, block.m), even_parts(0, n, block.n, pieces)
    places = ((batch, *place) for batch in range(batches) for place in raster(len(rows), pieces, band))
    for number, (batch, row, col) in enumerate(places):
        if number < whole or splits == 1:
            yield Tile(batch, *rows[row], *cols[col], 0, k, WHOLE)
            continue
        for split, part in enumerate(even_parts(0, k, block.k, splits)):
            yield Tile(batch, *rows[row], *cols[col], *part, split)


def triangular(
    block: Block, triangle: str, m: int, n: int, k: int, batches: int, splits: int, band: int
) -> Iterator[Tile]:
    side, width = min(m, n), max(abs(band), 1)
    if triangle == "lower":
        rows, cols = _pieces(0, m, block.m), _pieces(0, side, block.n)
        stairs = [[(*row, *col) for col in cols if col[0] < row[1]] for row in rows]
    else:
        rows, cols = _pieces(0, side, block.m), _pieces(0, n, block.n)
        stairs = [[(*row, *col) for col in cols[::-1] if row[0] < col[1]] for row in rows[::-1]]
    places: list[tuple[int, int, int, int]] = []
    for first in range(0, len(stairs), width):
        own, common = stairs[first : first + width], len(stairs[first])
        places += [row[col] for col in range(common) for row in own]
        places += [place for row in own for place in row[common:]]
    for batch in range(batches):
        for split, part in enumerate(even_parts(0, k, block.k, splits)):
            yield from (Tile(batch, *place, *part, split) for place in places)


def listed(block: Block, sizes: Iterable[tuple[int, int, int]], band: int) -> Iterator[Tile]:
    for group, (m, n, k) in enumerate(sizes):
        yield from _product(block, group, m, n, (0, k), 1, band)


def grouped(
    block: Block,
    ragged: str,
    m: int,
    n: int,
    k: int,
    splits: int,
    band: int,
    boundaries: Sequence[int],
    has_start: bool,
    balance: int = 0,
) -> Iterator[Tile]:
    length = {"m": m, "n": n, "k": k}[ragged]
    owned = group_ranges(boundaries, length, has_start)
    if ragged == "k":
        for group, terms in enumerate(owned):
            yield from _product(block, group, m, n, terms, splits, band)
        return
    segments = [(UNOWNED, (0, owned[0][0])), *enumerate(owned), (UNOWNED, (owned[-1][1], length))]
    for group, (begin, end) in segments:
        rows = _pieces(begin, end, block.m, balance) if ragged == "m" else _pieces(0, m, block.m)
        cols = _pieces(begin, end, block.n, balance) if ragged == "n" else _pieces(0, n, block.n)
        for row, col in raster(len(rows), len(cols), band):
            yield Tile(group, *rows[row], *cols[col], 0, 0 if group == UNOWNED else k, 0)


def sized(
    block: Block,
    ragged: str,
    m: int,
    n: int,
    k: int,
    band: int,
    sizes: Sequence[int],
    is_padded: bool,
    balance: int = 0,
) -> Iterator[Tile]:
    length, end = m if ragged == "m" else n, 0
    for group, size in enumerate(sizes):
        begin, room = (
            (group * (length // len(sizes)), length // len(sizes)) if is_padded else (end, length - end)
        )
        end = begin + min(max(size, 0), room)
        tiles = grouped(block, ragged, m, n, k, 1, band, [begin, end], True, balance)
        yield from (tile._replace(group=group) for tile in tiles if tile.group != UNOWNED)


def _product(
    block: Block, group: int, m: int, n: int, terms: Range, splits: int, band: int
) -> Iterator[Tile]:
    rows, cols = _pieces(0, m, block.m), _pieces(0, n, block.n)
    for split, part in enumerate(even_parts(*terms, block.k, splits)):
        for row, col in raster(len(rows), len(cols), band):
            yield Tile(group, *rows[row], *cols[col], *part, split)


def _pieces(begin: int, end: int, size: int, balance: int = 0) -> list[Range]:
    if balance and end > begin:
        even = _count_blocks(end - begin, _count_blocks(end - begin, size))
        size = _count_blocks(even, balance) * balance
    return [(first, min(first + size, end)) for first in range(begin, end, size)]


def _count_blocks(extent: int, size: int) -> int:
    return -(-extent // size)
