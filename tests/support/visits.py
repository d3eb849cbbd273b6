"""A kernel that writes down the tiles a scheduler hands out."""

from dataclasses import dataclass

from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, Int64, cute

from dsl_kernels import ptx
from dsl_kernels.spec import Geometry
from schedulers.fitted import FittedScheduler
from schedulers.grouped import Boundaries, GroupedScheduler
from schedulers.listed import ListScheduler
from schedulers.persistent import PersistentScheduler
from schedulers.sized import SizedScheduler
from schedulers.tile import DONE, Block
from schedulers.triangle import TriangleScheduler


@dataclass(frozen=True)
class VisitSpec:
    kind: str  # "dense", "fitted", "list", a triangle, or the ragged axis
    block: Block
    wide: bool = False
    balance: int = 0
    sizes: str = ""


@cute.jit
def launch(spec: Constexpr, geometry: Geometry, table: Int64, visits: Int64, stream: CUstream):
    """`visits` gets a row of eight int32 for each tile."""
    grid = (Int32(geometry.blocks), 1, 1)
    _visit(spec, geometry, table, visits).launch(grid=grid, block=(32, 1, 1), stream=stream)


@cute.kernel
def _visit(spec: Constexpr, geometry: Geometry, table: Int64, visits: Int64):
    scheduler = _scheduler(spec, geometry, table)
    index = cute.arch.block_idx()[0]
    ptx.wait_for_earlier_kernels()
    cursor, tile = scheduler.locate(scheduler.start(), index)
    while tile.group != DONE:
        _record(visits + Int64(index) * 32, tile, cute.arch.lane_idx() == index % 32)
        index += cute.arch.grid_dim()[0]
        cursor, tile = scheduler.locate(cursor, index)


def _record(address, tile, chosen):
    """Lanes take turns, as each must hold the same tile."""
    for field, value in enumerate(tile):
        ptx.store_bits(4, address + 4 * field, value, chosen)


def _scheduler(spec, geometry, table):
    m, n, k, groups = map(Int32, geometry[:4])
    splits, band = Int32(geometry.splits), Int32(geometry.band)
    if spec.kind == "dense":
        return PersistentScheduler(spec.block, m, n, k, groups, splits, band)
    if spec.kind in ("lower", "upper"):
        return TriangleScheduler(spec.block, spec.kind, m, n, k, groups, splits, band)
    if spec.kind == "fitted":
        pieces, whole = Int32(geometry.fit.pieces), Int32(geometry.fit.whole)
        return FittedScheduler(spec.block, m, n, k, groups, splits, band, pieces, whole)
    if spec.kind == "list":
        return ListScheduler(spec.block, groups, band, table, 5)
    boundaries = Boundaries(table, spec.wide, Int32(geometry.has_start))
    fields = spec.block, spec.kind, m, n, k, groups, splits, band, boundaries, spec.balance
    return SizedScheduler(*fields, spec.sizes == "padded") if spec.sizes else GroupedScheduler(*fields)
