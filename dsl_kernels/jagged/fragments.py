"""A warp's accumulators as a grid: `grid[r][c]` is a lane's element in its r-th row and c-th column."""

from collections.abc import Callable, Iterator
from typing import Any

from cutlass import Float32, Int32, cute

from dsl_kernels import ptx
from dsl_kernels.elements import HALF
from dsl_kernels.epilogue import numbers
from dsl_kernels.jagged.work import Matrix
from dsl_kernels.portable.reader import A_ORDER, Fragment

Grid = list[list[Any]]


def lane_position() -> tuple[Int32, Int32]:
    """The lane's first row and column. Its r-th row lies 8 r further on."""
    lane = cute.arch.lane_idx()
    return lane >> 2, (lane & 3) * 2


def column_offset(c: int) -> int:
    return c // 2 * 8 + c % 2


def zeros(rows: int, columns: int, kind: Any) -> Grid:
    return [[kind(0)] * (columns // 4) for _ in range(rows // 8)]


def mapped(formula: Callable[[int, int, Any], Any], grid: Grid) -> Grid:
    return [[formula(r, c, value) for c, value in enumerate(row)] for r, row in enumerate(grid)]


def to_fragments(grid: Grid) -> list[Fragment]:
    pairs = zip(grid[::2], grid[1::2], strict=True)
    return [[*upper[c : c + 2], *lower[c : c + 2]] for upper, lower in pairs for c in range(0, len(upper), 2)]


def to_grid(fragments: list[Fragment], rows: int) -> Grid:
    across = len(fragments) * 16 // rows
    return [
        [value for four in fragments[first : first + across] for value in four[half : half + 2]]
        for first in range(0, len(fragments), across)
        for half in (0, 2)
    ]


def as_operand(dtype: str, grid: Grid, step: int) -> list[Fragment]:
    """One step's columns, rounded to `dtype`, as the left operand of an MMA."""

    def register(row: list[Any], half: int) -> Any:
        if dtype in HALF:
            return numbers.encode_pair(dtype, *row[4 * step + 2 * half :][:2])
        # Here a lane holds two neighbouring columns, and the MMA wants two that are four apart.
        lane, pair = cute.arch.lane_idx(), row[2 * step :][:2]
        if dtype == "float32":
            pair = [Float32(value).bitcast(Int32) for value in pair]
        source = (lane & 28) + ((lane >> 1) & 1) + 2 * half
        even, odd = (type(value)(cute.arch.shuffle_sync(value, source)) for value in pair)
        return ptx.select((lane & 1) != 0, odd, even)

    return [[register(grid[r + lower], half) for lower, half in A_ORDER] for r in range(0, len(grid), 2)]


def _places(matrix: Matrix, grid: Grid) -> Iterator[tuple[Any, Any, Any]]:
    """The address of each element, its value in the grid, and whether the matrix has it."""
    own = matrix.past(*lane_position())
    for r, row in enumerate(grid):
        for c, value in enumerate(row):
            yield own.at(8 * r, column_offset(c)), value, own.holds(8 * r, column_offset(c))


def add_from(dtype: str, matrix: Matrix, grid: Grid) -> Grid:
    """The grid plus the top left corner of a matrix, as far as that reaches."""
    places = _places(matrix, grid)
    addends = iter([numbers.load(dtype, address, type(value), held) for address, value, held in places])
    return mapped(lambda r, c, value: value + next(addends), grid)


def store_directly(dtype: str, matrix: Matrix, grid: Grid) -> None:
    for address, value, held in _places(matrix, grid):
        numbers.store(dtype, address, value, held)
