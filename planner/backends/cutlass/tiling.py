"""The tiles that a choice can be expected to cut a problem into. Offsets are not known when planning."""

from __future__ import annotations

from functools import lru_cache
from math import ceil, exp, expm1, log, log1p, sqrt
from typing import Final, NamedTuple

from dsl_kernels.hopper.config import LINE_BYTES
from planner.backends.cost import positive
from planner.backends.cutlass.routes import Choice, Route, count_tiles
from planner.model.devices import Device
from planner.model.integers import ceil_div
from planner.model.problem import Form, Problem

_SAVED_BY_A_FOLD: Final = 1 / 3  # Of a tile's time, as timed: it still loads all of its weights.


class Tiling(NamedTuple):
    """Means over the clusters' tiles, in the kernel's orientation."""

    tiles: float
    rows: float  # Inside the result.
    columns: float
    width: float  # The columns that are multiplied.
    stages: float
    depth: float  # The share of those stages' terms that exist.
    operand_bytes: float  # Of the whole problem, as are the next two.
    c_bytes: int
    out_bytes: int
    doubt: float = 0  # The standard deviation of `tiles`.
    spread: float = 0  # That of a tile's time, over its mean.
    longest: float = 1  # The longest tile's time, over the mean.

    def rounded_up(self, waves: float) -> float:
        """Where offsets make the number of tiles uncertain, by as much as can be expected."""
        doubt = min(1, 3 * waves * self.doubt / self.tiles)
        return max(1, (1 - doubt) * ceil(waves) + doubt * (waves + 1 / 2))


def stage_time(elements: float, itemsize: int, peak_of_an_sm: float) -> float:
    """The microseconds of a stage's arithmetic on this many accumulators."""
    return 2e6 * elements * LINE_BYTES / itemsize / peak_of_an_sm


def memory_times(device: Device, route: Route, tiling: Tiling) -> tuple[float, float]:
    """The microseconds of the product's reads and of its writes, at the memory's peak rate."""
    read, written = tiling.operand_bytes + tiling.c_bytes, float(tiling.out_bytes)
    if route.finish:  # Its parts stay in L2, as far as they fit.
        read, written = tiling.operand_bytes, max(route.finish.parts_bytes - device.l2_bytes / 4, 0)
    return read * 1e6 / device.bandwidth, written * 1e6 / device.bandwidth


def tiling_of(problem: Problem, choice: Choice) -> Tiling:
    if problem.form is Form.LIST:
        return _of_list(problem, choice)
    tile, sides, groups = choice.tile(), (problem.m, problem.n), problem.groups
    blocks: list[float] = [ceil_div(side, size) for side, size in zip(sides, tile, strict=True)]
    terms, stage = problem.k / choice.splits, LINE_BYTES // problem.a.itemsize
    stages, width = max(1.0, -(-terms // stage)), float(tile[not choice.swapped])
    a_bytes, b_bytes, c_bytes, out_bytes = operand_bytes_of(problem)
    operand_bytes, stack, doubt, spread, longest = float(a_bytes + b_bytes), problem.batch[-1], 0.0, 0.0, 1.0

    if problem.form is Form.RAGGED_SUM:
        total, stack, terms = problem.k / choice.splits, groups, terms / groups
        stages = max(1, _pieces(total, groups, stage) / groups)
        if groups > 1:
            spread = sqrt(terms**2 / 2 + terms) / stage / stages
            longest = 1 + spread * 0.8 * log(groups)
    elif problem.form is not Form.DENSE:
        axis = int(problem.form is Form.RAGGED_COLUMNS)
        total, size = sides[axis], tile[axis]
        blocks[axis] = _pieces(total, groups, size)
        doubt = blocks[1 - axis] * sqrt(groups - 1) * min(0.4, sqrt(total / groups / size))
        weights = (b_bytes, a_bytes)[axis]
        operand_bytes -= weights * (1 - _pieces(total, groups, total) / groups)  # Empty groups' go unread.
        config = choice.config
        if config.narrowing:
            step = config.narrowing * config.cluster_n
            along = int(not choice.swapped)  # The caller's axis that is the kernel's n.
            steps = _pieces(total, groups, step) if along == axis else ceil_div(sides[along], step)
            width = min(width, step * steps / blocks[along])
            if along != axis:
                folded = 2 - _pieces(total, groups, size // 2) / blocks[axis]
                width *= 1 - _SAVED_BY_A_FOLD * folded
        spread = sqrt(positive(size * blocks[axis] / max(total, 1) - 1)) / 2 if groups > 1 else 0
        spread = min(spread, 0.5)

    rows, columns = sides[0] / blocks[0], sides[1] / blocks[1]
    if choice.swapped:
        rows, columns = columns, rows
    tiles, depth = stack * blocks[0] * blocks[1] * choice.splits, terms / stage / stages
    if problem.triangle:
        tiles = count_tiles(problem, choice) * choice.splits
        c_bytes, out_bytes = (int(size * problem.wanted_share) for size in (c_bytes, out_bytes))
    return Tiling(
        tiles, rows, columns, width, stages, depth, operand_bytes, c_bytes, out_bytes, doubt, spread, longest
    )


def _of_list(problem: Problem, choice: Choice) -> Tiling:
    """The deepest members go first, so depths that differ matter little."""
    (height, width), stage = choice.tile(), LINE_BYTES // problem.a.itemsize
    tiles = steps = squares = rows = columns = terms = 0.0
    for member in problem.members:
        down, across, stages = (
            ceil_div(member.m, height),
            ceil_div(member.n, width),
            max(1, ceil_div(member.k, stage)),
        )
        tiles += down * across
        steps += down * across * stages
        squares += down * across * stages**2
        terms += down * across * member.k
        rows += member.m * across * stages
        columns += member.n * down * stages
    stages_each = steps / tiles
    a_bytes, b_bytes, c_bytes, out_bytes = operand_bytes_of(problem)
    return Tiling(
        tiles,
        rows / steps,
        columns / steps,
        width,
        stages_each,
        terms / stage / steps,
        a_bytes + b_bytes,
        c_bytes,
        out_bytes,
        doubt=tiles,
        spread=sqrt(max(squares / tiles / stages_each**2 - 1, 0)) / 2,
        longest=max(1, problem.k / stage / stages_each),
    )


@lru_cache(maxsize=4)
def operand_bytes_of(problem: Problem) -> tuple[int, ...]:
    """Those of a, b, c and the result."""
    kinds = ("a",), ("b",), ("c", "kept"), ("out", "wide_out")
    return tuple(sum(map(problem.bytes_of, names)) for names in kinds)


def _pieces(total: float, groups: int, size: float) -> float:
    """The expected sum over groups of ceil(length / size).

    Lengths are taken to be negative binomial of order 2, which is what routing gives when the groups'
    popularities are Dirichlet(2): P(length > x) = q^(x + 1) (1 + (x + 1) p). This sums that over the
    multiples of `size`.
    """
    if groups == 1 or not total:
        return -(-total // size)
    p = 2 / (2 + total / groups)
    log_step = size * log1p(-p)
    rest = -expm1(log_step)
    expected = groups * (1 - p) * ((1 + p) / rest + size * p * exp(log_step) / rest**2)
    return max(1, min(expected, total))
