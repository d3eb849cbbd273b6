"""The device's schedulers hand out the same tiles as their models, in the same order."""

import numpy as np
import pytest

from dsl_kernels import jit
from dsl_kernels.spec import Fit, Geometry
from schedulers import model
from schedulers.block import Block
from tests.support.arena import Arena

pytestmark = pytest.mark.gpu

BLOCK = Block(256, 192, 64)
LARGEST = 2**31 - 1
RAGGED = {"m": {}, "n": {"balance": 16}, "k": {"wide": True}}


def check(expected, kind, sizes, table=None, clusters=7, block=BLOCK, given="", **geometry):
    from tests.support.visits import VisitSpec

    expected = np.array(list(expected), np.int32).reshape(-1, 8)
    arena = Arena(1 << 25 if table is not None and table.size > 10_000 else 1 << 21)
    visits = arena.empty(expected.shape, np.int32)
    if table is not None:
        table = arena.put(table)
    spec = VisitSpec(kind, block, sizes=given, **RAGGED.get(kind, {}))
    launch = jit.load(jit.Kernel("tests.support.visits:launch", spec, arena.arch))
    geometry = Geometry(*sizes, clusters, **geometry)
    arena.run(launch, jit.constant(geometry), table, visits, writes=[visits])
    np.testing.assert_array_equal(visits, expected)


def check_ragged(axis, length, boundaries, has_start, splits=1, band=2, **options):
    sizes = [length if name == axis else 300 for name in "mnk"]
    block, balance = options.get("block", BLOCK), RAGGED[axis].get("balance", 0)
    expected = model.grouped(
        block, axis, *sizes, splits, band, list(map(int, boundaries)), has_start, balance
    )
    table = np.array(boundaries, np.int64 if RAGGED[axis].get("wide") else np.int32)
    geometry = {"splits": splits, "band": band, "has_start": int(has_start)}
    check(expected, axis, (*sizes, len(table) - has_start), table, **options, **geometry)


def test_dense():
    random = np.random.default_rng(0)
    for _ in range(20):
        m, n, k, batches, splits, band = random.integers(
            (0, 0, 0, 1, 1, -5), (1500, 900, 600, 4, 5, 6)
        ).tolist()
        expected = model.persistent(BLOCK, m, n, k, batches, splits, band)
        check(expected, "dense", (m, n, k, batches), splits=splits, band=band)


def test_fitted():
    random, block = np.random.default_rng(0), Block(128, 8, 64)
    for _ in range(20):
        sizes = random.integers(1, (900, 900, 600, 4)).tolist()
        splits, band, pieces, whole = random.integers((1, -5, 1, 0), (5, 6, 9, 30)).tolist()
        expected = model.fitted(block, *sizes, splits, band, pieces, whole)
        check(expected, "fitted", sizes, block=block, splits=splits, band=band, fit=Fit(pieces, whole))


@pytest.mark.parametrize("triangle", ["lower", "upper"])
def test_triangles(triangle):
    random, block = np.random.default_rng(0), Block(256, 128, 64)
    for _ in range(30):
        *sizes, splits, band = random.integers((1, 1, 0, 1, 1, -5), (3000, 3000, 600, 4, 4, 6)).tolist()
        expected = model.triangular(block, triangle, *sizes, splits, band)
        check(expected, triangle, sizes, block=block, splits=splits, band=band)


def test_lists():
    random = np.random.default_rng(0)
    for groups, clusters in [(1, 7), (128, 7), (129, 1), (700, 132)]:
        table = random.integers(0, 500, (groups, 5)) * (random.random((groups, 5)) < 0.8)
        expected = model.listed(BLOCK, table[:, :3].tolist(), -2)
        check(expected, "list", (0, 0, 0, groups), table, clusters, band=-2)


@pytest.mark.parametrize("axis", RAGGED)
def test_ragged(axis):
    random = np.random.default_rng(0)
    for trial, groups in enumerate([1, 2, 31, 126, 127, 128, 129, 255, 600]):
        has_start = trial % 2
        sizes = random.integers(0, 700, groups + has_start) * (random.random(groups + has_start) < 0.6)
        length, band = int(sizes.sum()) + 300 * (trial % 3), trial - 4
        check_ragged(axis, length, sizes.cumsum(), has_start, 1 + trial % 3, band)


@pytest.mark.parametrize("axis", RAGGED)
def test_bad_boundaries_act_as_their_clipped_running_maximum(axis):
    random = np.random.default_rng(1)
    noisy = np.arange(400) * 20 + random.integers(-900, 900, 400)
    huge = 2**40 + 7 if RAGGED[axis].get("wide") else LARGEST
    for boundaries in (noisy, [500, 300, 100], [-huge, 40, huge, 50], [3000, *range(300)]):
        for has_start in (False, True):
            check_ragged(axis, 8000, boundaries, has_start)


@pytest.mark.parametrize(("axis", "given"), [("m", "packed"), ("n", "padded")])
def test_sizes_good_and_bad(axis, given):
    random, balance = np.random.default_rng(0), RAGGED[axis].get("balance", 0)
    for trial, groups in enumerate([1, 2, 126, 127, 128, 300, 300]):
        table = random.integers(-50, 600, groups, np.int32) * (random.random(groups) < 0.6)
        table[groups // 2 :: 90] = LARGEST if trial % 3 == 2 else 7
        sides = [groups * (100 if trial == 6 else 500) if name == axis else 300 for name in "mnk"]
        expected = model.sized(BLOCK, axis, *sides, 2, table.tolist(), given == "padded", balance)
        check(expected, axis, (*sides, groups), table, given=given, band=2)


def test_a_million_groups_nearly_all_empty():
    sizes = np.zeros(2**20, int)
    sizes[[0, 127, 128, 70_000, 2**20 - 1]] = 300
    check_ragged("m", 1600, sizes.cumsum(), False)


def test_the_largest_extents_do_not_overflow():
    block, sizes = Block(2**28, 3 * 2**27, 64), (LARGEST, LARGEST, LARGEST, 2)
    check(model.persistent(block, *sizes, 3, LARGEST), "dense", sizes, block=block, splits=3, band=LARGEST)
    for axis in RAGGED:
        check_ragged(axis, LARGEST, [5, LARGEST - 9, LARGEST], False, splits=3, block=block)
