"""The scheduler models visit every term of every element exactly once."""

import subprocess
import sys
from collections import Counter
from itertools import accumulate

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from schedulers import model
from schedulers.block import UNOWNED, WHOLE, Block
from schedulers.stairs import Stairs

blocks = st.builds(Block, st.sampled_from([2, 4, 8]), st.sampled_from([2, 6, 8]), st.integers(1, 4))
extents = st.integers(0, 24)
bands = st.integers(-5, 5)
splits = st.integers(1, 5)
boundaries = st.lists(st.integers(-4, 30), min_size=2, max_size=9)
any_boundaries = st.one_of(boundaries, boundaries.map(sorted))


def visits(tiles, block, shape):
    """How often each (group, row, column, term) is summed."""
    counts = np.zeros(shape, int)
    for tile in tiles:
        assert 0 < tile.row_end - tile.row <= block.m
        assert 0 < tile.col_end - tile.col <= block.n
        assert np.less_equal((tile.row_end, tile.col_end, tile.k_end), shape[1:]).all()
        counts[tile.group, tile.row : tile.row_end, tile.col : tile.col_end, tile.k : tile.k_end] += 1
    return counts


def writes(tiles, block, shape):
    """How often each (group, row, column) is written."""
    return visits((tile._replace(k=0, k_end=1) for tile in tiles), block, (*shape, 1))[..., 0]


def ownership(bounds, length, has_start):
    """Whether each group owns each position: no earlier boundary is past it, and the group's own end is."""
    bounds = bounds if has_start else [0, *bounds]
    owns = [[max(bounds[:end]) <= at < bounds[end] for at in range(length)] for end in range(1, len(bounds))]
    return np.array(owns, bool).reshape(len(bounds) - 1, length)


@given(blocks, extents, extents, extents, st.integers(1, 3), splits, bands)
def test_persistent_covers_every_entry(block, m, n, k, batches, splits, band):
    tiles = list(model.persistent(block, m, n, k, batches, splits, band))
    assert (visits(tiles, block, (batches, m, n, k)) == 1).all()
    for split in range(splits):
        assert (writes([tile for tile in tiles if tile.split == split], block, (batches, m, n)) == 1).all()


@given(blocks, extents, extents, st.integers(1, 24), st.integers(1, 3), splits, bands, splits, extents)
def test_fitted_tiles_cover_every_entry_and_split_only_the_last(
    block, m, n, k, batches, splits, band, pieces, whole
):
    tiles = list(model.fitted(block, m, n, k, batches, splits, band, pieces, whole))
    widths = [-((tile.col - tile.col_end) // block.n) for tile in tiles]
    assert max(widths, default=0) - min(widths, default=0) <= 1
    widest = block._replace(n=block.n * max(widths, default=0))
    assert (
        visits([tile for tile in tiles if tile.col < tile.col_end], widest, (batches, m, n, k)) == 1
    ).all()
    parts = [tile for tile in tiles if tile.split != WHOLE]
    assert parts == (tiles[whole:] if splits > 1 else [])
    for place, part in enumerate(parts):  # A part finds the others by their distance from it.
        first = parts[place - part.split]
        assert (first.split, first[:5]) == (0, part[:5])


@given(
    st.sampled_from([Block(4, 4, 2), Block(6, 2, 3), Block(8, 4, 1)]),
    st.sampled_from(["lower", "upper"]),
    *[st.integers(1, 40)] * 2,
    extents,
    st.integers(1, 2),
    splits,
    bands,
)
def test_a_triangle_gets_its_own_tiles_and_no_others(block, triangle, m, n, k, batches, splits, band):
    tiles = list(model.triangular(block, triangle, m, n, k, batches, splits, band))
    wanted = (np.tril if triangle == "lower" else np.triu)(np.ones((m, n), bool))
    counts = visits(tiles, block, (batches, m, n, k))
    assert (counts[:, wanted] == 1).all() and (counts <= 1).all()
    assert all(wanted[tile.row : tile.row_end, tile.col : tile.col_end].any() for tile in tiles)

    stairs = Stairs(triangle, block, m, n)
    assert len(tiles) == stairs.tiles * batches * splits
    lengths = sorted(Counter(tile.row for tile in tiles[: stairs.tiles]).values())
    assert lengths == list(map(stairs.length, range(stairs.rows)))
    assert list(accumulate(lengths, initial=0)) == list(map(stairs.before, range(stairs.rows + 1)))


@given(blocks, st.sampled_from("mn"), extents, extents, bands, any_boundaries, st.booleans(), st.booleans())
def test_ragged_rows_and_columns_go_to_their_owners(block, ragged, m, n, band, bounds, has_start, balanced):
    tiles = list(model.grouped(block, ragged, m, n, 7, 1, band, bounds, has_start, 2 * balanced))
    owns = ownership(bounds, m if ragged == "m" else n, has_start)
    owns = np.vstack([owns, ~owns.any(axis=0)])  # UNOWNED indexes this last row
    expected = owns[:, :, None] if ragged == "m" else owns[:, None, :]
    assert (writes(tiles, block, (len(owns), m, n)) == expected).all()
    assert all((tile.k, tile.k_end) == (0, 0 if tile.group == UNOWNED else 7) for tile in tiles)


@given(blocks, extents, extents, extents, splits, bands, any_boundaries, st.booleans())
def test_ragged_sums_write_every_group(block, m, n, k, splits, band, bounds, has_start):
    tiles = list(model.grouped(block, "k", m, n, k, splits, band, bounds, has_start))
    owns = ownership(bounds, k, has_start)
    assert (visits(tiles, block, (len(owns), m, n, k)) == owns[:, None, None, :]).all()
    assert (writes(tiles, block, (len(owns), m, n)) == splits).all()


@given(blocks, st.integers(0, 9), extents, bands, st.lists(st.integers(-2, 12), min_size=1), st.booleans())
def test_sizes_give_each_group_its_rows_and_leave_the_others(block, each, n, band, sizes, is_padded):
    m = each * len(sizes)
    tiles = list(model.sized(block, "m", m, n, 7, band, sizes, is_padded))
    owns = ownership(np.cumsum(np.maximum(sizes, 0)).tolist(), m, False)
    if is_padded:
        owns = np.array(
            [[0 <= row - g * each < min(size, each) for row in range(m)] for g, size in enumerate(sizes)]
        )
    assert (writes(tiles, block, (len(sizes), m, n)) == owns.reshape(len(sizes), m, 1)).all()


@given(blocks, st.lists(st.tuples(extents, extents, extents), max_size=5), bands)
def test_lists_cover_every_product(block, sizes, band):
    tiles = list(model.listed(block, sizes, band))
    for group, size in enumerate(sizes):
        own = [tile._replace(group=0) for tile in tiles if tile.group == group]
        assert (visits(own, block, (1, *size)) == 1).all()


@given(st.integers(0, 50), st.integers(0, 500), st.integers(1, 16), st.integers(1, 20))
def test_splits_are_whole_steps_spread_evenly(begin, length, step, splits):
    parts = model.even_parts(begin, begin + length, step, splits)
    steps = [-((first - last) // step) for first, last in parts]
    assert max(steps) - min(steps) <= 1
    assert sum(steps) == -(-length // step)


def test_odd_bands_sweep_backwards():
    assert list(model.raster(3, 2, 2)) == [(0, 0), (1, 0), (0, 1), (1, 1), (2, 1), (2, 0)]
    assert list(model.raster(2, 3, -2)) == [(0, 0), (0, 1), (1, 0), (1, 1), (1, 2), (0, 2)]


def test_balance_evens_out_a_groups_tiles():
    tiles = model.grouped(Block(256, 128, 64), "m", 300, 128, 64, 1, 8, [300], False, balance=16)
    assert [(tile.row, tile.row_end) for tile in tiles] == [(0, 160), (160, 300)]


def test_models_need_no_dsl():
    check = "import sys, schedulers.model; sys.exit('cutlass' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
