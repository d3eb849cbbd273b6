"""One triangle as strips, each of which starts on the diagonal and is an ordinary product. Pure.

cuBLAS's own triangular products lack most types, and take only some pairs of layouts.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Final, NamedTuple

from dsl_kernels.elements import ELEMENTS, ITEMSIZE
from planner.backends.cublas.routes import Matrix, Route
from planner.model.integers import ceil_div, round_up
from planner.model.problem import Problem

_COUNTS: Final = (1, 2, 4, 8, 16)
_STEP: Final = 256  # Strips start on whole tiles, and keep the operands' alignment.


class Part(NamedTuple):
    row: int
    col: int
    m: int
    n: int
    way: Route


def cuts(problem: Problem, way: Route) -> Iterator[list[Part]]:
    """Some ways to cover the triangle. More strips waste less arithmetic, and take more launches."""
    side = min(problem.m, problem.n)
    for width in sorted({min(round_up(ceil_div(side, count), _STEP), side) for count in _COUNTS}):
        yield list(_parts(problem, way, width))


def _parts(problem: Problem, way: Route, width: int) -> Iterator[Part]:
    """Only the epilogue's kernel can leave elements out, so squares on the diagonal go through scratch."""
    is_lower, side = problem.triangle == "lower", min(problem.m, problem.n)
    is_direct = problem.k and way.product.scratch is None
    square = _through_scratch(problem, way, width) if is_direct and not problem.may_spill else None
    for first in range(0, side, width):
        across, start = min(width, side - first), first
        if square:
            yield Part(first, first, across, across, square)
            start += across
        if along := (problem.m if is_lower else problem.n) - start:
            yield (
                Part(start, first, along, across, way) if is_lower else Part(first, start, across, along, way)
            )


def _through_scratch(problem: Problem, way: Route, width: int) -> Route:
    dtype, batches = ELEMENTS[way.dtype].accumulator, problem.batch[-1]
    product = Matrix(way.product.row_major, width, width * width * (batches > 1), way.workspace)
    size = batches * width * width * ITEMSIZE[dtype]
    return replace(way, product=product, product_dtype=dtype, workspace=way.workspace + size)
